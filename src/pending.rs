//! Operations that advance while the caller computes.

use std::{
    future::poll_fn,
    mem,
    ops::{Deref, DerefMut},
    panic,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use derive_more::Debug;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rankwire_base::{error::invalid, fork};
use rankwire_core::{
    engine::Engine,
    group::{Group, Unseen, Work},
    started::Started,
};

use crate::Result;

/// An operation that advances while the caller computes. Awaiting it gives its buffers back.
///
/// # Errors
/// Those of the call that it stands for. To have the buffers back after an error too, use
/// [`recover`](Self::recover). If an operator panics, awaiting it does.
///
/// # Cancel safety
/// It runs on when it is dropped, and [`close`](crate::Comm::close) waits for it. If a send fails
/// and has not been awaited, `close` returns its error. A collective that fails breaks its group, as ever.
/// Only a [receive](crate::Receiver::start_recv) is taken back.
#[derive(Debug)]
#[must_use = "await it to learn whether the operation succeeded"]
#[debug("Pending {{ done: {} }}", self.is_done())]
pub struct Pending<T> {
    /// `None` if it was started in a forked child, or has been awaited.
    call: Option<Arc<Started>>,
    returned: Arc<Returned<T>>,
    engine: Arc<Engine>,
    receive: Option<Arc<Mutex<Receive>>>,
}

/// A receive that is gone by the time its [`Pending`] is, whichever thread polls it.
struct Receive {
    future: Option<BoxFuture<'static, Result<()>>>,
    waker: Waker,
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
    /// Begins an `operation` on so many `bytes`, which holds the [`Lent`] half of `returned`.
    pub(crate) fn start(
        group: &Arc<Group>,
        work: Work,
        bytes: usize,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let pending = Self::new(group, work, returned, operation);
        pending
            .call
            .iter()
            .for_each(|call| pending.engine.started.begin(call, bytes, work == Work::Other));
        pending
    }

    /// Like [`start`](Self::start), for a reduction. An operator of the program's may be slow, or end the
    /// process, so it runs on a thread that neither the caller nor the rank's health depends on.
    pub(crate) fn reduce(
        group: &Arc<Group>,
        is_built_in: bool,
        bytes: usize,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let engine = group.engine();
        if is_built_in || engine.is_simulated() || group.check_process().is_err() {
            return Self::start(group, Work::Other, bytes, returned, operation);
        }
        match engine.operators.runtime() {
            Ok(runtime) => {
                let pending = Self::new(group, Work::Other, returned, operation);
                pending.call.iter().for_each(|call| call.run_on(&runtime));
                pending
            }
            Err(error) => {
                drop(operation);
                Self::start(group, Work::Other, 0, returned, async { Err(error.into()) })
            }
        }
    }

    fn new(
        group: &Arc<Group>,
        work: Work,
        returned: Arc<Returned<T>>,
        operation: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let working = group.begin_work(work);
        let call = group
            .check_process()
            .is_ok()
            .then(|| Started::new(Box::pin(operation.inspect(|_| drop(working)))));
        Self { call, returned, engine: group.engine().clone(), receive: None }
    }

    /// Like [`start`](Self::start), for a receive. If that ran on unseen, it would swallow a later message.
    pub(crate) fn receive(
        group: &Arc<Group>,
        returned: Arc<Returned<T>>,
        receiving: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let receive = Arc::new(Mutex::new(Receive {
            future: Some(Box::pin(receiving)),
            waker: Waker::noop().clone(),
        }));
        let shared = receive.clone();
        let operation = poll_fn(move |context| {
            let Receive { future, waker } = &mut *shared.lock();
            waker.clone_from(context.waker());
            let outcome =
                ready!(future.as_mut().map_or(Poll::Ready(Ok(())), |it| it.poll_unpin(context)));
            *future = None;
            Poll::Ready(outcome)
        });
        let mut pending = Self::start(group, Work::Other, 0, returned, operation);
        pending.receive = Some(receive);
        if pending.call.is_none() {
            pending.take_receive_back();
        }
        pending
    }

    /// Like [`start`](Self::start), for an operation whose failure nothing else would show.
    pub(crate) fn send(
        group: &Arc<Group>,
        bytes: usize,
        returned: Arc<Returned<T>>,
        sending: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let (shared, backlog) = (returned.clone(), group.backlog().clone());
        Self::start(group, Work::Delivery, bytes, returned, async move {
            sending.await.inspect_err(|error| {
                *shared.unseen.lock() = Some(backlog.report_loss(error.clone()))
            })
        })
    }
}

impl<T> Pending<T> {
    /// Whether awaiting it would return at once.
    pub fn is_done(&self) -> bool {
        self.call().is_none_or(|call| {
            call.nudge();
            call.has_ended()
        })
    }

    /// Leaves it to the progress thread.
    pub(crate) fn leave(&self) {
        self.call().into_iter().for_each(|call| self.engine.started.adopt(call));
    }

    fn take_receive_back(&mut self) {
        if let Some(receive) = self.receive.take() {
            let Receive { future, waker } = &mut *receive.lock();
            future.take().inspect(|_| waker.wake_by_ref());
        }
    }

    fn call(&self) -> Option<&Arc<Started>> {
        self.call.as_ref().filter(|_| !self.engine.owner().in_forked_child())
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
        // One that its runtime has dropped still holds the buffer.
        self.take_receive_back();
        (self.take_buffers(), outcome)
    }

    fn poll_outcome(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(call) = self.call() else {
            return Poll::Ready(Err(invalid(fork::REFUSAL)));
        };
        let ending = ready!(self.engine.started.poll(call, context));
        self.call = None;
        if let Some(unseen) = self.returned.unseen.lock().take() {
            unseen.see();
        }
        Poll::Ready(
            ending.unwrap_or_else(|panic_in_operator| panic::resume_unwind(panic_in_operator)),
        )
    }

    fn take_buffers(&self) -> T {
        let buffers = self.returned.buffers.lock().take();
        buffers.expect("the buffers are with the process that started the operation")
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if self.engine.owner().in_forked_child() {
            // The future is the parent's, with its buffers.
            return mem::forget((self.call.take(), self.receive.take()));
        }
        if self.call.is_some() {
            self.take_receive_back();
        }
        self.leave();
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
