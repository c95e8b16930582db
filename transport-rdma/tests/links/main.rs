//! Both ends of a link in one process, on real verbs. See `docs/rdma.md` for how to run these.

#![cfg(any(feature = "rdma", feature = "rdma-linked"))]

mod costs;
mod ends;
mod faults;
#[cfg(feature = "rdma")]
mod loader;
mod windows;

use rankwire_testkit::guest;
