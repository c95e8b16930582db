//! The GPU transport over real processes, on the stand-in driver.

#![cfg(target_os = "linux")]

mod costs;
mod drivers;
mod faults;
mod job;
mod nics;
mod paths;
mod streams;
mod suite;

use rankwire_cli::gpu_checks as checks;
