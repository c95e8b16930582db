//! This process's limits, which its children inherit. `None` is no limit.

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};

pub use rustix::process::Rlimit as Limit;

pub fn descriptors() -> Limit {
    getrlimit(Resource::Nofile)
}

pub fn set_descriptors(limit: Limit) -> io::Result<()> {
    Ok(setrlimit(Resource::Nofile, limit)?)
}

pub fn locked_memory() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}
