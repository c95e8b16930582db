//! How much memory a rank pins, and what to say when it may not.

use std::io;

use crate::{os, pool::POOL, ring::Shape};

/// A rank's further peers use the next transport, so that its registered memory has a bound.
pub const MOST_LINKS: usize = 1024;
/// What a rank needs beyond the pool, for each rail: the queues, which the driver pins.
const QUEUES: usize = 96 << 10;

/// The most that a rank pins on `devices` devices if it talks to all others. Each device counts
/// the same pages again.
pub fn need(ranks: usize, devices: usize) -> usize {
    let links = ranks.saturating_sub(1).clamp(1, MOST_LINKS);
    devices * (POOL + links * (Shape::for_job(ranks).memory() + QUEUES))
}

pub const REMEDY: &str = "Raise it with `ulimit -l unlimited`, with LimitMEMLOCK=infinity for a \
                          service such as slurmd, or with `--ulimit memlock=-1` for a container";

/// Adds the limit and the `need` in bytes to an error that the limit may have caused.
pub fn explain(error: io::Error, need: usize) -> io::Error {
    use io::ErrorKind::{OutOfMemory, PermissionDenied};
    match os::limit() {
        Some(limit) if matches!(error.kind(), OutOfMemory | PermissionDenied) => {
            let (limit, need) = (limit >> 10, need.div_ceil(1024));
            let text = format!(
                "{error}. The locked-memory limit is {limit} KiB, and this needs {need} KiB. {REMEDY}"
            );
            io::Error::new(error.kind(), text)
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rings_of_a_rank_are_bounded_in_any_job() {
        let rings = |ranks: usize| (ranks - 1).min(MOST_LINKS) * Shape::for_job(ranks).memory();
        assert!((2..=256).all(|ranks| rings(ranks) <= 16 << 20));
        assert!(
            (2..=rankwire_transport_api::settings::MOST_RANKS)
                .all(|ranks| rings(ranks) <= 56 << 20)
        );
    }
}
