//! This process's limits, which its children inherit.

use std::io;

use rankwire_base::os::MOST_DESCRIPTORS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::os::Limit;

pub fn descriptors() -> Limit {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    Limit {
        current,
        maximum: maximum.or(MOST_DESCRIPTORS.map(|most| most.max(current.unwrap_or(0)))),
    }
}

pub fn set_descriptors(Limit { current, maximum }: Limit) -> io::Result<()> {
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

pub fn locked_memory() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}
