//! What a rank's links have cost.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Something that is counted.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    /// Payload bytes that the processor copied into registered memory.
    BytesCopied,
    /// Work requests on a send queue.
    Posts,
    /// Those whose bytes travelled in the request.
    InlinePosts,
    /// Calls that posted one or more.
    Doorbells,
    /// Completions of this rank's work.
    SendCompletions,
    /// Completions that told of the peer's work.
    ReceiveCompletions,
    /// Registrations of a `Buffer` or a window with a device.
    Registrations,
}

#[derive(Default)]
pub struct Counters([AtomicU64; Count::Registrations as usize + 1]);

impl Counters {
    #[inline]
    pub fn add(&self, count: Count, amount: usize) {
        self.0[count as usize].fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self, count: Count) -> u64 {
        self.0[count as usize].load(Relaxed)
    }
}
