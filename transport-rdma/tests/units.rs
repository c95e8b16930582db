//! The library's unit tests under a name of their own. `cargo test --workspace --features rdma`
//! can select a name, while `--lib` would build every crate's unit tests again.

#![cfg(any(feature = "rdma", feature = "rdma-linked"))]
#![allow(dead_code, unused_imports, reason = "the rest of the library is not here")]

#[path = "../src/bell.rs"]
mod bell;
#[path = "../src/limits.rs"]
mod limits;
#[path = "../src/pairing.rs"]
mod pairing;
#[path = "../src/pool.rs"]
mod pool;
#[path = "../src/ports.rs"]
mod ports;
#[path = "../src/ring.rs"]
mod ring;
#[path = "../src/verbs/mod.rs"]
mod verbs;
