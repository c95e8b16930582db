//! The collectives that reduce one value from each rank.

use std::cmp::Ordering;

use bytemuck::Pod;
use futures_util::TryFutureExt;
use rankwire_collectives::{Buffers, Custom, Flow, Operation, Reduction};

use super::{Comm, buffers::accepted, run};
use crate::{Max, Min, Number, Operator, Result};

/// The bytes of a number of any type, and a rank.
type Located = [u128; 2];

fn number_in<T: Number>(located: &Located) -> T {
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(located)[..size_of::<T>()])
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety, and the [numeric promises](crate::op).
impl Comm {
    /// The reduction of one value over all ranks.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    #[inline(always)]
    pub fn allreduce_value<T: Pod + Send + Sync>(
        &self,
        value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        self.reduce_one(Operation::Allreduce, value, op)
    }

    #[track_caller]
    #[inline(always)]
    fn reduce_one<T: Pod + Send + Sync>(
        &self,
        operation: Operation,
        mut value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        run!(self.begin_reduction(operation, Some(&op), false, Ok(())), |collective| {
            let buffers = Buffers { input: None, output: bytemuck::bytes_of_mut(&mut value) };
            collective.allreduce(buffers, accepted(&op)).await.map(|()| value)
        })
    }

    /// The reduction of one value over the ranks up to and including this one.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scan_value<T: Pod + Send + Sync>(
        &self,
        value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        self.scan_one(Operation::Scan, value, op)
    }

    /// The same over the ranks before this one. Rank 0 gets what it does of [`exclusive_scan`](Self::exclusive_scan).
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let first_row = world.exclusive_scan_value([4, 2, 5][world.rank()], Sum).await?;
    /// assert_eq!(first_row, [0, 4, 6][world.rank()]);
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn exclusive_scan_value<T: Pod + Send + Sync>(
        &self,
        value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        self.scan_one(Operation::ExclusiveScan, value, op)
    }

    #[track_caller]
    fn scan_one<T: Pod + Send + Sync>(
        &self,
        operation: Operation,
        mut value: T,
        op: impl Operator<T>,
    ) -> impl Future<Output = Result<T>> + Send {
        run!(self.begin_reduction(operation, Some(&op), false, Ok(())), |collective| {
            let flow =
                Flow::Scan { reduction: accepted(&op), inclusive: operation == Operation::Scan };
            collective.on_host(flow, None, bytemuck::bytes_of_mut(&mut value)).await.map(|()| value)
        })
    }

    /// The least of the ranks' values, and the lowest rank that has it. A NaN wins over every number.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn min_loc<T: Number>(&self, value: T) -> impl Future<Output = Result<(T, usize)>> + Send {
        self.locate(Operation::MinLoc, value, Ordering::Less)
    }

    /// Like [`min_loc`](Self::min_loc), for the greatest.
    #[track_caller]
    pub fn max_loc<T: Number>(&self, value: T) -> impl Future<Output = Result<(T, usize)>> + Send {
        self.locate(Operation::MaxLoc, value, Ordering::Greater)
    }

    #[track_caller]
    fn locate<T: Number>(
        &self,
        operation: Operation,
        value: T,
        wins: Ordering,
    ) -> impl Future<Output = Result<(T, usize)>> + Send {
        let mut located: Located = [0, self.rank() as u128];
        bytemuck::bytes_of_mut(&mut located)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&value));
        let choose = Custom::new(move |lower: Located, higher: Located| {
            let [first, second] = [&lower, &higher].map(number_in::<T>);
            let is_number = first.partial_cmp(&first).is_some();
            if is_number && second.partial_cmp(&first).is_none_or(|it| it == wins) {
                higher
            } else {
                lower
            }
        });
        run!(self.begin_on::<T>(operation, false, Ok(())), |collective| {
            let buffers = Buffers { input: None, output: bytemuck::bytes_of_mut(&mut located) };
            let outcome = collective.allreduce(buffers, Reduction::Custom(&choose)).await;
            outcome.map(|()| (number_in(&located), located[1] as usize))
        })
    }

    /// Whether `holds` is true on every rank.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn all(&self, holds: bool) -> impl Future<Output = Result<bool>> + Send {
        self.reduce_one(Operation::All, u8::from(holds), Min).map_ok(|byte| byte == 1)
    }

    /// Whether `holds` is true on some rank.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn any(&self, holds: bool) -> impl Future<Output = Result<bool>> + Send {
        self.reduce_one(Operation::Any, u8::from(holds), Max).map_ok(|byte| byte == 1)
    }
}
