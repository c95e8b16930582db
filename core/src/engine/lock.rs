//! The engine's lock, which one thread takes several times per message and others seldom.
//!
//! It is released by a plain store, so it costs one atomic exchange where a mutex costs two. The
//! price is that a release may miss a thread that has only just begun to wait. That thread spins for
//! longer than a store takes to show, and then sleeps with a time limit.

use std::{
    hint,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex, lock_api};

const SPINS: u32 = 100;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub(super) type Lock<T> = lock_api::Mutex<RawLock, T>;
pub(super) type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

pub(crate) struct RawLock {
    is_held: AtomicBool,
    /// Set by the first thread in line. Others then queue behind it, so a spinning task starves nobody.
    is_wanted: AtomicBool,
    line: Mutex<()>,
    bed: Mutex<()>,
    released: Condvar,
}

impl RawLock {
    #[inline]
    fn take(&self) -> bool {
        !self.is_held.swap(true, Acquire)
    }

    #[cold]
    fn wait_in_line(&self) {
        let _first = self.line.lock();
        self.is_wanted.store(true, SeqCst);
        let has_taken = (0..SPINS).any(|_| {
            hint::spin_loop();
            !self.is_held.load(Relaxed) && self.take()
        });
        if !has_taken {
            let mut bed = self.bed.lock();
            while !self.take() {
                self.released.wait_for(&mut bed, LONGEST_SLEEP);
            }
        }
        self.is_wanted.store(false, Relaxed);
    }

    #[cold]
    fn wake_first(&self) {
        drop(self.bed.lock());
        self.released.notify_one();
    }
}

// SAFETY: a thread holds the lock only after it has swapped `is_held` from false, which acquires
// what the last holder released.
unsafe impl lock_api::RawMutex for RawLock {
    const INIT: Self = Self {
        is_held: AtomicBool::new(false),
        is_wanted: AtomicBool::new(false),
        line: Mutex::new(()),
        bed: Mutex::new(()),
        released: Condvar::new(),
    };

    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait_in_line();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.is_wanted.load(Relaxed) && self.take()
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.is_held.store(false, Release);
        if self.is_wanted.load(Relaxed) {
            self.wake_first();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, sync::mpsc, thread};

    use super::*;

    #[test]
    fn it_excludes_and_a_thread_that_never_lets_go_for_long_starves_nobody() {
        const TURNS: u64 = 300;
        let (counts, (done, finished)) = (Arc::new(Lock::new([0u64; 2])), mpsc::channel());
        let take_turn = |counts: &Lock<[u64; 2]>, index: usize| {
            let mut counts = counts.lock();
            let before = *counts;
            thread::yield_now();
            *counts = hint::black_box(before);
            counts[index] += 1;
            counts[1]
        };
        for _ in 0..3 {
            let counts = counts.clone();
            thread::spawn(move || (0..TURNS).for_each(|_| _ = take_turn(&counts, 1)));
        }
        let greedy = counts.clone();
        thread::spawn(move || done.send((1..).find(|_| take_turn(&greedy, 0) == 3 * TURNS)));
        let turns = finished.recv_timeout(Duration::from_secs(60)).unwrap().unwrap();
        assert_eq!(*counts.lock(), [turns, 3 * TURNS]);
    }
}
