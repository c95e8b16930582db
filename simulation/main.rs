//! The real engine on a simulated network, in virtual time, with everything drawn from one seed.
//!
//! A failure prints its seed. `SIMULATION_SEED` then has a test run that seed alone, or a range
//! such as `0..10000`.

mod cluster;
mod costs;
mod garbler;
mod heap;
mod hostile_frames;
mod job;
mod joining;
mod journal;
mod judge;
mod link;
mod neighbours;
mod network;
mod newcomer;
mod program;
mod recovery;
mod scenario;
mod seeds;
mod step;
mod venue;
