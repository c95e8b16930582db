//! The programming model, checked against serial references with ranks as threads.

mod actors;
mod background;
mod deadlines;
mod engine;
mod failures;
mod grids;
mod groups;
mod halos;
mod handles;
mod harness;
mod heap;
mod hosts;
mod late_frames;
mod local;
mod moving;
mod numerics;
mod overflow;
mod recovering;
mod reducing;
mod refusals;
mod supervision;
mod sweep;
mod uneven;
mod unreadable_memory;
mod windows;
