//! A window while it is open.

use std::panic::Location;

use bytemuck::Pod;
use derive_more::Debug;
use futures_util::TryFutureExt;
use rankwire_collectives::Operation;
use rankwire_core::activity::Name;

use super::{
    HostMemory, Recovered, Window,
    member::Access,
    storage::{Fold, Update},
};
use crate::{
    Avg, Data, DataMut, Numeric, Op, Result, Sum,
    comm::run,
    data::{source, target},
    op::sealed::Reduces,
};

/// An open [`Window`]. Each rank can reach any rank's elements, its own too, whatever that rank's
/// program is doing.
///
/// # Accesses
///
/// These rules hold for [`put`](Self::put), [`get`](Self::get), [`accumulate`](Self::accumulate) and the
/// two atomics that fetch.
/// Offsets count elements. Any number of accesses may be in flight.
///
/// **Order.** An access sees what this rank's finished ones did. Other ranks are sure to see it only
/// after a [`fence`](Self::fence). If two ranks reach one element between fences, and either
/// writes it, the values are unspecified, unless both do so by `accumulate`, `fetch_add` or `compare_exchange`.
///
/// **Errors.** `InvalidArgument` if the rank or the range is out of bounds, and then nothing is
/// touched. `PeerLost` if the target has died, and `Closed` if it has dropped its epoch. These may
/// show only at the next fence, which they fail on every rank.
///
/// **Cancel safety.** A dropped access may take effect for some of its elements, until the next
/// fence. The epoch stays usable. One that is forgotten halfway may hold up the later accesses to
/// its target, and fail the next fence with `Cancelled`.
///
/// Dropping an epoch without [`close`](Self::close) drops the window, and is `Closed` for the others.
/// So an access is sure to have taken effect only once a fence has given `Ok`.
#[derive(Debug)]
#[must_use = "close it to get the window back"]
#[debug("Epoch({:?})", self.0)]
pub struct Epoch<T, S = HostMemory>(pub(super) Window<T, S>);

#[track_caller]
fn access(name: Name, rank: usize, offset: usize) -> Access {
    Access { name, site: Location::caller(), rank, offset }
}

impl<T: Pod + Send + Sync, S: Send + Sync> Epoch<T, S> {
    /// Writes `src` to the window of `rank`, from `offset` on.
    ///
    /// The [rules for accesses](Self#accesses) give its errors and cancel safety.
    #[track_caller]
    pub fn put<'a>(
        &'a self,
        rank: usize,
        offset: usize,
        src: &'a (impl Data<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        self.0.member.put(access(&"put", rank, offset), source(src), None)
    }

    /// Fills `dst` from the window of `rank`, from `offset` on. It is filled when this returns.
    ///
    /// The [rules for accesses](Self#accesses) give its errors and cancel safety.
    #[track_caller]
    pub fn get<'a>(
        &'a self,
        rank: usize,
        offset: usize,
        dst: &'a mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        self.0.member.get(access(&"get", rank, offset), target(dst))
    }

    /// Combines `src` into the window of `rank`, from `offset` on.
    ///
    /// That is atomic per element, and ranks take their turns in no fixed order. So a sum of floats
    /// may round differently from run to run. Integers wrap, as those of Rust's atomics do.
    ///
    /// # Errors
    /// `InvalidArgument` for `Avg`, or an operator that does not apply to `T`. The
    /// [rules for accesses](Self#accesses) give its other errors and cancel safety.
    #[track_caller]
    pub fn accumulate<'a>(
        &'a self,
        rank: usize,
        offset: usize,
        src: &'a (impl Data<Element = T> + ?Sized),
        op: Op,
    ) -> impl Future<Output = Result<()>> + Send
    where
        T: Numeric,
    {
        let (access, src) = (access(&"accumulate", rank, offset), source(src));
        async move {
            if op == Avg {
                let reason = "Avg needs the number of terms. Accumulate with Sum, and divide";
                return Err(access.refuse(reason));
            }
            <Op as Reduces<T>>::reduction(&op).map_err(|reason| access.refuse(&reason))?;
            let element = T::RANKWIRE_ELEMENT;
            let fold = Fold { operator: op.0.wrapping(element), element };
            self.0.member.put(access, src, Some(fold)).await
        }
    }

    /// Adds `value` to the element at `offset` of `rank`, and returns what that was before. Integers wrap.
    ///
    /// It is atomic, also with [`accumulate`](Self::accumulate), and needs no fence to be seen by other atomics.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let counter = world.window::<usize>(1).await?.open().await?;
    /// let task = counter.fetch_add(0, 0, 1).await?; // no two ranks get the same
    /// # assert_eq!(world.allreduce_value(1 << task, Sum).await?, 7);
    /// # counter.close().await.map(drop) })).unwrap();
    /// ```
    ///
    /// The [rules for accesses](Self#accesses) give its errors and cancel safety.
    #[track_caller]
    pub fn fetch_add(
        &self,
        rank: usize,
        offset: usize,
        value: T,
    ) -> impl Future<Output = Result<T>> + Send
    where
        T: Numeric,
    {
        let (access, element) = (access(&"fetch_add", rank, offset), T::RANKWIRE_ELEMENT);
        let update = Update::Fold(Fold { operator: Sum.0.wrapping(element), element });
        async move { self.0.member.update(access, bytemuck::bytes_of(&value), update).await }
    }

    /// Writes `new` to the element at `offset` of `rank` if that has the bits of `expected`. Returns what it was
    /// before, either way.
    ///
    /// It is atomic as [`fetch_add`](Self::fetch_add) is. The [rules for accesses](Self#accesses) give its errors
    /// and cancel safety.
    #[track_caller]
    pub fn compare_exchange(
        &self,
        rank: usize,
        offset: usize,
        expected: T,
        new: T,
    ) -> impl Future<Output = Result<T>> + Send {
        let (access, both) = (access(&"compare_exchange", rank, offset), [expected, new]);
        async move {
            self.0.member.update(access, bytemuck::cast_slice(&both), Update::CompareExchange).await
        }
    }

    /// Waits until every rank has called it, and all their earlier accesses have taken effect.
    ///
    /// # Errors
    /// `Closed` if a rank has dropped its epoch. This follows the
    /// [rules for collectives](crate::Comm#collectives) on the window's own group, which give its
    /// other errors and cancel safety.
    #[track_caller]
    pub fn fence(&mut self) -> impl Future<Output = Result<()>> + Send {
        let member = &self.0.member;
        let begun = member.comm.begin_on::<T>(Operation::Fence, false, Ok(()));
        run!(begun, |collective| member.synchronize(collective).await)
    }

    /// Ends the epoch with a [`fence`](Self::fence), and gives local access back.
    ///
    /// # Errors
    /// As for `fence`. If it fails, the window is gone, since a rank that was given up might still
    /// write to it. To keep its elements, use [`close_or_recover`](Self::close_or_recover).
    ///
    /// # Cancel safety
    /// If it is dropped, the window is gone too, and its group breaks as for any collective.
    #[track_caller]
    pub fn close(self) -> impl Future<Output = Result<Window<T, S>>> + Send {
        self.0.try_turn(Operation::Close).map_err(|(_, error)| error)
    }

    /// Like [`close`](Self::close), but its error holds this rank's elements.
    #[track_caller]
    pub fn close_or_recover(
        self,
    ) -> impl Future<Output = Result<Window<T, S>, Recovered<T>>> + Send {
        self.0
            .try_turn(Operation::Close)
            .or_else(async |(window, error)| Err(window.recover(error).await))
    }
}
