//! A whole job inside one process.

use std::{
    panic::{self, AssertUnwindSafe},
    pin::pin,
    thread,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{select, try_join_all},
    stream::FuturesUnordered,
};
use rankwire_base::error::invalid;
use rankwire_core::bootstrap::{Listener, fresh_secret};
use tokio::sync::{oneshot, watch};

use crate::{Builder, Comm, Error, ErrorKind, Result};

/// Each takes two threads and a few descriptors.
const MOST_RANKS: usize = 1024;
/// After one rank has failed, the others get this long to end by themselves.
const GRACE: Duration = Duration::from_secs(2);

/// Runs `size` ranks inside this process, and returns their results in rank order.
///
/// ```
/// use rankwire::prelude::*;
///
/// # rankwire::block_on(async {
/// let sums = rankwire::local(4, |world| async move { world.allreduce_value(1u32, Sum).await }).await?;
/// assert_eq!(sums, [4; 4]);
/// # Ok::<_, rankwire::Error>(()) }).unwrap();
/// ```
///
/// See [`Builder::local`] for the details, errors and cancel safety.
pub async fn local<T, F>(size: usize, rank: impl FnMut(Comm) -> F) -> Result<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    crate::builder().local(size, rank).await
}

impl Builder {
    /// Runs `size` ranks with these settings inside this process, over the real transports.
    ///
    /// Each rank has a thread and a tokio runtime of its own, so one may block as a process would.
    /// A rank's panic is passed on to the caller.
    ///
    /// # Errors
    /// If ranks fail, the error that the others follow from. The rest are stopped soon after.
    /// `InvalidArgument` unless `size` is from 1 to 1,024.
    ///
    /// # Cancel safety
    /// Dropping the future stops each rank at its next `.await`.
    pub async fn local<T, F>(self, size: usize, mut rank: impl FnMut(Comm) -> F) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if !(1..=MOST_RANKS).contains(&size) {
            return Err(invalid(format!("`local` runs 1 to {MOST_RANKS} ranks, not {size}")));
        }
        rankwire_base::os::allow_descriptors(1024 + (size * (size + 16)) as u64);
        let listener = Listener::on_loopback()?;
        let common =
            self.without_launcher().size(size).root(listener.address()?).secret(fresh_secret()?);
        let mut listener = Some(listener);
        let joins: Vec<_> =
            (0..size).map(|index| common.clone().rank(index).join(listener.take())).collect();
        let worlds = try_join_all(joins).await?;

        let (failed, failure) = watch::channel(false);
        let mut running = FuturesUnordered::new();
        for (index, world) in worlds.into_iter().enumerate() {
            running.push(
                run_on_thread(index, rank(world), failure.clone())?
                    .map(move |outcome| (index, outcome)),
            );
        }
        let (mut results, mut errors) = (Vec::new(), Vec::new());
        while let Some((index, outcome)) = running.next().await {
            match outcome {
                Ok(Ok(Ok(result))) => results.push((index, result)),
                Ok(Ok(Err(error))) => errors.push((index, error)),
                Ok(Err(panic)) => panic::resume_unwind(panic),
                Err(_) => {}
            }
            failed.send_replace(!errors.is_empty());
        }
        results.sort_by_key(|(index, _)| *index);
        first_cause(errors)
            .map_or_else(|| Ok(results.into_iter().map(|(_, result)| result).collect()), Err)
    }
}

/// A failing rank drops its `Comm` before it returns, so the ranks that notice may return sooner.
fn first_cause(errors: Vec<(usize, Error)>) -> Option<Error> {
    let has_failed = |rank| errors.iter().any(|(index, _)| *index == rank);
    let follows = |(index, error): &(usize, Error)| match error.world_rank() {
        Some(origin) => origin != *index && has_failed(origin),
        None => error.kind() == ErrorKind::Closed,
    };
    errors
        .iter()
        .find(|failure| !follows(failure))
        .or(errors.first())
        .map(|(_, error)| error.clone())
}

fn run_on_thread<F>(
    index: usize,
    rank: F,
    mut failure: watch::Receiver<bool>,
) -> Result<oneshot::Receiver<thread::Result<F::Output>>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (report, outcome) = oneshot::channel();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let (ready, started) = std::sync::mpsc::channel();
    let main = move || {
        let runtime = match runtime.enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return drop(ready.send(error)),
        };
        drop(ready);
        runtime.block_on(async {
            let stopped = pin!(async {
                if failure.wait_for(|failed| *failed).await.is_ok() {
                    tokio::time::sleep(GRACE).await;
                }
            });
            let running = Box::pin(AssertUnwindSafe(rank).catch_unwind());
            if let futures_util::future::Either::Left((outcome, _)) = select(running, stopped).await
            {
                let _ = report.send(outcome);
            }
        });
    };
    // As large as a main thread's, since a rank's code is written as a `main`.
    thread::Builder::new().name(format!("rank {index}")).stack_size(8 << 20).spawn(main)?;
    started.recv().map_or(Ok(outcome), |error| Err(error.into()))
}
