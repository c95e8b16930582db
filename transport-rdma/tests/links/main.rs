//! Both ends of a link in one process, on real verbs. See `docs/fabrics.md` for how to run these.

#![cfg(target_os = "linux")]

mod costs;
mod ends;
mod faults;
mod loader;
mod windows;

use rankwire_testkit::guest;
