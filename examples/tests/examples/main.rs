//! Runs each example as real processes, and checks it against an answer computed here.

mod fft;
#[cfg(target_os = "linux")]
mod gpu;
mod harness;
mod heat;
mod hello;
mod histogram;
mod poisson;
mod progress;
mod sort;
mod sparse;
mod train;
mod workers;
