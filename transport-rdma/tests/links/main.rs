//! Both ends of a link in one process, on real verbs. See `docs/rdma.md` for how to run these.

#![cfg(any(feature = "rdma", feature = "rdma-linked"))]

mod costs;
mod ends;
mod faults;
mod guest;
#[cfg(feature = "rdma")]
mod loader;
mod windows;
