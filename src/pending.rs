//! Operations that run on the progress thread.

use std::{
    fmt,
    future::poll_fn,
    ops::{Deref, DerefMut},
    panic,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use rankwire_base::{
    error::{error, invalid},
    fork::{self, Owner},
};
use rankwire_core::group::{Group, Unseen, Work};
use tokio::{runtime::Handle, task::JoinHandle};

use crate::{ErrorKind, Result};

/// An operation that advances while the caller computes. Awaiting it gives its buffers back.
///
/// # Errors
/// Those of the call that it stands for. To have the buffers back after an error too, use
/// [`recover`](Self::recover). If an operator panics, awaiting it does.
///
/// # Cancel safety
/// It runs on when it is dropped, and [`close`](crate::Comm::close) waits for it. If a send fails
/// and has not been awaited, `close` returns its error. A collective that fails breaks its group, as ever.
#[must_use = "await it to learn whether the operation succeeded"]
pub struct Pending<T> {
    /// `None` if it was started in a forked child.
    task: Option<JoinHandle<Result<()>>>,
    returned: Arc<Returned<T>>,
    owner: Owner,
}

/// Where an operation leaves its buffers.
pub(crate) struct Returned<T> {
    buffers: Mutex<Option<T>>,
    /// The failure of a send, until the program has seen it.
    unseen: Mutex<Option<Unseen>>,
}

/// Buffers that an operation holds. They go back however it ends.
pub(crate) struct Lent<T>(Option<T>, Arc<Returned<T>>);

pub(crate) fn lend<T>(buffers: T) -> (Lent<T>, Arc<Returned<T>>) {
    let returned = Arc::new(Returned { buffers: Mutex::new(None), unseen: Mutex::new(None) });
    (Lent(Some(buffers), returned.clone()), returned)
}

impl<T: Send + 'static> Pending<T> {
    /// Runs an `operation` that holds the [`Lent`] half of `returned`.
    pub(crate) fn start(
        group: &Arc<Group>,
        work: Work,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        Self::start_on(group.engine().runtime(), group, work, returned, operation)
    }

    /// Like [`start`](Self::start), for a reduction. An operator of the program's may be slow, or end the
    /// process, so it runs on a thread that the rank's health does not depend on.
    pub(crate) fn reduce(
        group: &Arc<Group>,
        is_built_in: bool,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let engine = group.engine();
        if is_built_in || engine.is_simulated() || group.check_process().is_err() {
            return Self::start(group, Work::Other, returned, operation);
        }
        match engine.operators.runtime() {
            Ok(runtime) => Self::start_on(&runtime, group, Work::Other, returned, operation),
            Err(error) => {
                drop(operation);
                Self::start(group, Work::Other, returned, async { Err(error.into()) })
            }
        }
    }

    fn start_on(
        runtime: &Handle,
        group: &Arc<Group>,
        work: Work,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let (working, engine) = (group.begin_work(work), group.engine());
        let task = async move {
            let _working = working;
            operation.await
        };
        let task = group.check_process().is_ok().then(|| runtime.spawn(task));
        Self { task, returned, owner: engine.owner() }
    }

    /// Like [`start`](Self::start), for an operation whose failure nothing else would show.
    pub(crate) fn send(
        group: &Arc<Group>,
        returned: Arc<Returned<T>>,
        sending: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let (shared, backlog) = (returned.clone(), group.backlog().clone());
        Self::start(group, Work::Delivery, returned, async move {
            sending.await.inspect_err(|error| {
                *shared.unseen.lock() = Some(backlog.report_loss(error.clone()))
            })
        })
    }
}

impl<T> Pending<T> {
    /// Whether awaiting it would return at once.
    pub fn is_done(&self) -> bool {
        self.owner.in_forked_child() || self.task.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the operation, and gives its buffers back whether it succeeded or not.
    ///
    /// After an error, a buffer that it only reads is as it was. So is one that it writes, if the
    /// arguments were refused or the group was broken before the call. Otherwise that is unspecified.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(1, |world| async move {
    /// let (gradient, outcome) = world.start_broadcast(vec![1.0f32; 3], 7).recover().await;
    /// assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidArgument);
    /// assert_eq!(gradient, [1.0; 3]);
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Panics
    /// If the operator did, or in a child that was forked while the operation ran.
    ///
    /// # Cancel safety
    /// Dropping the future is dropping the `Pending`.
    pub async fn recover(mut self) -> (T, Result<()>) {
        let outcome = poll_fn(|context| self.poll_outcome(context)).await;
        (self.take_buffers(), outcome)
    }

    fn poll_outcome(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(task) = self.task.as_mut().filter(|_| !self.owner.in_forked_child()) else {
            return Poll::Ready(Err(invalid(fork::REFUSAL)));
        };
        let joined = ready!(Pin::new(task).poll(context));
        if let Some(unseen) = self.returned.unseen.lock().take() {
            unseen.see();
        }
        Poll::Ready(match joined.map_err(|ended| ended.try_into_panic()) {
            Ok(outcome) => outcome,
            Err(Ok(panic_in_operator)) => panic::resume_unwind(panic_in_operator),
            Err(Err(_)) => Err(error(ErrorKind::Closed, "this rank has left the job")),
        })
    }

    fn take_buffers(&self) -> T {
        let buffers = self.returned.buffers.lock().take();
        buffers.expect("the buffers are with the process that started the operation")
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.poll_outcome(context).map_ok(|()| self.take_buffers())
    }
}

impl<T> Deref for Lent<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes them")
    }
}

impl<T> DerefMut for Lent<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only the drop takes them")
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        *self.1.buffers.lock() = self.0.take();
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").field("done", &self.is_done()).finish()
    }
}
