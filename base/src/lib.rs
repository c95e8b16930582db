//! What every part of Rankwire rests on: errors, settings, logging and system calls.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod block_on;
pub mod clock;
pub mod error;
pub mod fork;
pub mod log;
pub mod os;
pub mod settings;
pub mod sockets;
pub mod text;

pub use block_on::block_on;
pub use tracing::Level;

/// CRC-64, which the processor's carry-less multiplication computes at the speed of memory.
pub fn checksum(bytes: &[u8]) -> u64 {
    let mut sum = crc64fast::Digest::new();
    sum.write(bytes);
    sum.sum64()
}
