//! Windows has none of these limits.

use std::io;

use crate::os::Limit;

pub fn descriptors() -> Limit {
    Limit::default()
}

pub fn set_descriptors(_: Limit) -> io::Result<()> {
    Ok(())
}

pub fn locked_memory() -> Option<u64> {
    None
}
