//! Giving a future up after some number of polls.

use std::{
    mem,
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use rankwire::{Comm, Max, Result};

/// What a buffer is overwritten with once its future is gone.
pub const SCRIBBLE: u8 = 0xEE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Dropped,
    Forgotten,
}

/// Polls `future` at most `polls` times, and returns its output if that was enough.
pub fn abandon<F: Future>(future: F, polls: usize, fate: Fate) -> Option<F::Output> {
    let mut future = Box::pin(future);
    for _ in 0..polls {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return Some(output);
        }
        // The peer gets to take its next step.
        thread::sleep(Duration::from_micros(200));
    }
    if fate == Fate::Forgotten {
        mem::forget(future);
    }
    None
}

/// Runs `round` with ever more polls, until it tells on some rank that they were enough.
///
/// Every number up to `distinct` is tried. Later polls differ only in how many bytes have moved, or
/// wait for a slow peer.
pub async fn with_ever_more_polls(
    world: &Comm,
    distinct: usize,
    mut round: impl AsyncFnMut(usize) -> Result<bool>,
) -> Result<()> {
    let mut polls = 0;
    while world.allreduce_value(u8::from(round(polls).await?), Max).await? == 0 {
        polls += if polls < distinct { 1 } else { polls };
    }
    Ok(())
}
