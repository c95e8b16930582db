//! What is known of a pending call, for stall warnings and `rankwire status`.

use std::{
    panic::Location,
    ptr,
    sync::atomic::{
        AtomicPtr,
        Ordering::{Acquire, Release},
    },
};

/// Where in the program a call was made.
pub type Site = &'static Location<'static>;
/// The name of a call, as in `&"send"`. The pointer is thin, so that it fits in an atomic.
pub type Name = &'static &'static str;

/// How many beats each call of a handle may take. By default there is no limit.
#[derive(Clone, Copy, Default)]
pub struct Deadline(pub(crate) u32);

/// A pending call. The beat ages it, so making one reads no clock.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub operation: Name,
    pub site: Site,
    /// Beats since it began, or last moved.
    pub idle_beats: u32,
    /// The beat at which its deadline passes, or 0. Beats wrap.
    pub expires: u32,
}

impl Activity {
    /// How many beats before `now` its deadline has passed, if it has.
    #[inline]
    pub fn overdue_by(&self, now: u32) -> Option<u32> {
        Some(now.wrapping_sub(self.expires)).filter(|by| self.expires != 0 && by.cast_signed() >= 0)
    }
}

/// Whom a pending call waits for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Rank(usize),
    AnyRank,
    /// Its future has not been polled since it could last go on.
    ItsOwnTask,
}

/// Sees a pending call, what it is about, and whom it waits for.
pub(crate) type Inspector<'a> = dyn FnMut(&mut Activity, &dyn Fn() -> String, Awaited) + 'a;

/// A rank's latest call. Two threads that call at once may leave one's name with the other's site.
#[derive(Default)]
pub(crate) struct LastCall {
    operation: AtomicPtr<&'static str>,
    site: AtomicPtr<Location<'static>>,
}

impl LastCall {
    #[inline]
    pub fn set(&self, activity: Activity) {
        self.operation.store(ptr::from_ref(activity.operation).cast_mut(), Release);
        self.site.store(ptr::from_ref(activity.site).cast_mut(), Release);
    }

    pub fn describe(&self) -> Option<String> {
        // SAFETY: each is null, or was made from a `&'static` by `set`.
        let (operation, site) =
            unsafe { (self.operation.load(Acquire).as_ref()?, self.site.load(Acquire).as_ref()?) };
        Some(format!("{operation} at {site}"))
    }
}
