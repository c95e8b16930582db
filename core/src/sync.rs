//! The locks and atomics of the wake-up protocol. In unit tests they are loom's.

use std::sync::OnceLock;

use rankwire_base::fork::Owner;

#[cfg(not(test))]
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

#[cfg(test)]
use loom::sync::Mutex;
#[cfg(test)]
pub(crate) use loom::sync::{
    MutexGuard as Guard,
    atomic::{AtomicBool, AtomicU64, AtomicUsize},
};
#[cfg(not(test))]
use parking_lot::Mutex;
#[cfg(not(test))]
pub(crate) use parking_lot::MutexGuard as Guard;

/// A mutex that is safe in a forked child, where another thread may hold it for good.
///
/// The child gets the default value instead, which must be a state in which every call fails.
pub(crate) struct ForkSafe<M> {
    value: M,
    owner: Owner,
    in_child: OnceLock<Box<M>>,
}

impl<M: Default> ForkSafe<M> {
    #[inline(always)]
    fn mutex(&self) -> &M {
        if self.owner.in_forked_child() { self.in_child() } else { &self.value }
    }

    #[cold]
    fn in_child(&self) -> &M {
        self.in_child.get_or_init(Box::default)
    }
}

pub(crate) type Lock<T> = ForkSafe<Mutex<T>>;

impl<T: Default> Lock<T> {
    pub fn new(value: T, owner: Owner) -> Self {
        Self { value: Mutex::new(value), owner, in_child: OnceLock::new() }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let guard = self.mutex().lock();
        #[cfg(test)]
        let guard = guard.unwrap();
        guard
    }

    #[cfg(test)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.mutex().try_lock().ok()
    }
}

#[cfg(test)]
pub(crate) use self::{Guard as BriefGuard, Lock as BriefLock};
#[cfg(not(test))]
pub(crate) use spin::mutex::SpinMutexGuard as BriefGuard;

/// A [`Lock`] that a plain store releases. An atomic exchange would wait until the frame that was just
/// written has reached the peer's core, which doubles the time of a small send.
#[cfg(not(test))]
pub(crate) type BriefLock<T> = ForkSafe<spin::mutex::SpinMutex<T, spin::Yield>>;

#[cfg(not(test))]
impl<T: Default> BriefLock<T> {
    pub fn new(value: T, owner: Owner) -> Self {
        Self { value: value.into(), owner, in_child: OnceLock::new() }
    }

    #[inline(always)]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.mutex().lock()
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<BriefGuard<'_, T>> {
        self.mutex().try_lock()
    }
}
