//! One-sided access to the memory of other ranks.
//!
//! A [`Window`] exists only while nothing else can reach its memory. That rests on ownership, and
//! never on `Drop`:
//! - `open` consumes the `Window`, and gives an [`Epoch`] only once every rank has called it.
//! - `close` consumes the `Epoch`, so no access of this rank is polled again. It waits until those
//!   that were begun, even if dropped or forgotten, can no longer land. Only then does it join the
//!   barrier that gives the `Window` back.
//! - If either fails or is abandoned, the memory is never shown again, only copied. A rank that was given up may
//!   go on writing to it, which harms nobody.

mod client;
#[cfg(feature = "cuda")]
pub(crate) mod device;
mod epoch;
mod host;
mod member;
mod recovery;
mod remote;
mod request;
mod server;
mod staging;
mod storage;

use std::{marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use derive_more::Debug;
pub use epoch::Epoch;
use futures_util::TryFutureExt;
pub use host::HostMemory;
use rankwire_collectives::Operation;
pub use recovery::Recovered;

use self::{member::Member, storage::Storage};
use crate::{Comm, Error, Result, comm::groups::compare};

/// An array on each rank that the others can read and write while it is [open](Self::open).
///
/// It has a group of its own, which stays open when the `Comm` that made it is closed. Dropping it
/// is not collective.
#[derive(Debug)]
#[debug("Window {{ len: {}, .. }}", member.len())]
pub struct Window<T, S = HostMemory> {
    member: Member,
    storage: Arc<S>,
    element: PhantomData<fn(T) -> T>,
}

impl Comm {
    /// Makes a window with `len` zeroed elements on this rank. Each rank may have another length.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let window: Window<u64> = world.window(2).await?;
    /// let epoch = window.open().await?;
    /// epoch.accumulate(0, 1, &[10], Sum).await?;
    /// let mut window = epoch.close().await?;
    /// assert_eq!(window.local(), [0, if world.rank() == 0 { 30 } else { 0 }]);
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if there is not that much memory, and `Mismatch` if the ranks differ in `T`.
    /// This follows the [rules for collectives](Comm#collectives), which give its other errors and
    /// cancel safety.
    #[track_caller]
    pub fn window<T: Pod + Send + Sync>(
        &self,
        len: usize,
    ) -> impl Future<Output = Result<Window<T>>> + Send {
        self.window_in(HostMemory::zeroed::<T>(len), len)
    }

    /// Makes a window of `storage`, which holds `len` elements, or says why there is none.
    #[track_caller]
    fn window_in<T: Pod + Send + Sync, S: Storage>(
        &self,
        storage: Result<S, String>,
        len: usize,
    ) -> impl Future<Output = Result<Window<T, S>>> + Send {
        let checked = storage.as_ref().map(drop).map_err(String::clone);
        let begun = self.begin_group::<T>(Operation::Window, 0, checked);
        let begun = begun.map(|begun| (begun, Arc::new(storage.expect("it was checked"))));
        async move {
            let ((mut collective, pending), storage) = begun?;
            let lens = compare(&mut collective, &[len], |_, _| Ok(())).await?;
            let member = Member::new(self.copy(pending), storage.clone(), size_of::<T>(), lens)?;
            Ok(Window { member, storage, element: PhantomData })
        }
    }
}

impl<T: Pod + Send + Sync> Window<T> {
    /// This rank's elements.
    pub fn local(&mut self) -> &mut [T] {
        // SAFETY: the bytes are initialised, and live as long as `self`. The program holds a
        // `Window` only while neither a peer nor the progress thread can reach them.
        bytemuck::cast_slice_mut(unsafe { self.storage.bytes().as_mut() })
    }
}

impl<T: Pod + Send + Sync, S: Send + Sync> Window<T, S> {
    /// Gives up local access, and starts an epoch in which every rank may reach every window.
    ///
    /// # Errors
    /// `Closed` if a rank has dropped its window. This follows the
    /// [rules for collectives](Comm#collectives) on the window's own group, which give its other
    /// errors and cancel safety. If it fails or is dropped, the window is gone. To keep its elements,
    /// use [`open_or_recover`](Self::open_or_recover).
    #[track_caller]
    pub fn open(self) -> impl Future<Output = Result<Epoch<T, S>>> + Send {
        self.try_turn(Operation::Open).map_ok(Epoch).map_err(|(_, error)| error)
    }

    /// Like [`open`](Self::open), but its error holds this rank's elements.
    #[track_caller]
    pub fn open_or_recover(self) -> impl Future<Output = Result<Epoch<T, S>, Recovered<T>>> + Send {
        self.try_turn(Operation::Open)
            .map_ok(Epoch)
            .or_else(async |(window, error)| Err(window.recover(error).await))
    }

    /// Opens or closes it, as `operation` says.
    #[track_caller]
    fn try_turn(
        self,
        operation: Operation,
    ) -> impl Future<Output = Result<Self, (Self, Error)>> + Send {
        // A dropped call has to break the group before the window closes it.
        let mut parts = (self.member.comm.begin_on::<T>(operation, false, Ok(())), self);
        async move {
            let (begun, Window { member, .. }) = &mut parts;
            let turning = async {
                let collective = begun.as_mut().map_err(|error| error.clone())?;
                let steps = async {
                    if operation == Operation::Open {
                        member.set_open(true).await?;
                        collective.barrier().await
                    } else {
                        member.synchronize(collective).await?;
                        member.set_open(false).await
                    }
                };
                let outcome = steps.await;
                collective.end(outcome)
            };
            match turning.await {
                Ok(()) => Ok(parts.1),
                Err(error) => Err((parts.1, error)),
            }
        }
    }
}
