//! The GPU transport over real processes, on the stand-in driver.

#[path = "../../../cli/src/gpu/checks/mod.rs"]
#[allow(dead_code, reason = "only `rankwire doctor` needs the list of checks")]
mod checks;
mod drivers;
mod faults;
mod job;
mod paths;
mod suite;
