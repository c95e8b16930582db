//! Part of Rankwire.

pub mod kernel;
