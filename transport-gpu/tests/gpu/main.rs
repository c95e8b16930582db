//! The GPU transport over real processes, on the stand-in driver.

mod drivers;
mod faults;
mod job;
mod paths;
mod suite;

use rankwire_cli::gpu_checks as checks;
