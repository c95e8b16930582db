//! Counting the bytes that the process has allocated.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicIsize, Ordering::Relaxed},
};

use rankwire::{Comm, Result};

struct Counting;

static LIVE: AtomicIsize = AtomicIsize::new(0);

static CALLS: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        LIVE.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes in use while every rank is here.
pub async fn live_bytes(world: &Comm) -> Result<isize> {
    world.barrier().await?;
    let live = LIVE.load(Relaxed);
    world.barrier().await?;
    Ok(live)
}

/// How often any thread has allocated.
pub fn allocations() -> isize {
    CALLS.load(Relaxed)
}
