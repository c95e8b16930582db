//! One started call, which any thread may advance.

use std::{
    future::poll_fn,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    thread,
};

use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use rankwire_base::error::{ErrorKind, Result, error};
use rankwire_transport_api::BoxFuture;
use tokio::runtime::Handle;

use super::StartedCalls;
use crate::attempt::{self, Hurry};

/// What a call has returned, or its panic.
pub type Ending = thread::Result<Result<()>>;

/// A call that owns its buffers.
pub struct Started {
    slot: Mutex<Slot>,
    /// Whether it has ended, or a runtime has it.
    is_settled: AtomicBool,
    pub(super) is_long_collective: AtomicBool,
}

#[derive(Default)]
struct Slot {
    /// Whoever polls it takes it out, so no lock is held meanwhile.
    future: Option<BoxFuture<'static, Result<()>>>,
    ending: Option<Ending>,
    has_ended: bool,
    /// Whether the program has been told so.
    is_end_known: bool,
    awaiter: Option<Waker>,
}

impl Started {
    /// A call that nothing has polled yet.
    pub fn new(future: BoxFuture<'static, Result<()>>) -> Arc<Self> {
        Arc::new(Self {
            slot: Mutex::new(Slot { future: Some(future), ..Slot::default() }),
            is_settled: false.into(),
            is_long_collective: false.into(),
        })
    }

    /// Whether it has ended. If so, the next poll returns at once.
    pub fn has_ended(&self) -> bool {
        let slot = &mut *self.slot.lock();
        slot.is_end_known = slot.has_ended;
        slot.has_ended
    }

    pub(super) fn is_settled(&self) -> bool {
        self.is_settled.load(Relaxed)
    }

    /// Polls the future, unless another thread has it.
    fn advance<'a>(
        &'a self,
        mut slot: MutexGuard<'a, Slot>,
        context: &mut Context<'_>,
    ) -> MutexGuard<'a, Slot> {
        let Some(mut future) = slot.future.take() else { return slot };
        drop(slot);
        let ending = match panic::catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context))) {
            Ok(Poll::Ready(outcome)) => Ok(outcome),
            Err(panic) => Err(panic),
            Ok(Poll::Pending) => {
                slot = self.slot.lock();
                slot.future = Some(future);
                return slot;
            }
        };
        drop(future);
        self.end(ending)
    }

    fn end(&self, ending: Ending) -> MutexGuard<'_, Slot> {
        self.is_settled.store(true, Relaxed);
        let mut slot = self.slot.lock();
        (slot.ending, slot.has_ended) = (Some(ending), true);
        slot
    }

    pub(super) fn poll(&self, context: &mut Context<'_>) -> Poll<Ending> {
        let slot = self.slot.lock();
        // A task whose calls all end as they begin must still let others run.
        attempt::count_work(0);
        if attempt::is_due_to_yield() && !slot.is_end_known {
            drop(slot);
            attempt::note_yield();
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut slot = self.advance(slot, context);
        if let Some(ending) = slot.ending.take() {
            return Poll::Ready(ending);
        }
        slot.awaiter = Some(context.waker().clone());
        Poll::Pending
    }

    /// Does what can be done without waiting, unless a task awaits it.
    pub fn nudge(&self) {
        let slot = self.slot.lock();
        if slot.awaiter.is_none() {
            wake(attempt::without_waiting(Hurry::Nudging, || {
                self.advance(slot, &mut Context::from_waker(Waker::noop()))
            }));
        }
    }

    /// Has `runtime` see it through, unless it is being polled or is settled.
    pub fn run_on(self: &Arc<Self>, runtime: &Handle) {
        self.run_counted(runtime, None);
    }

    /// Likewise. If the runtime gets the call, that counts among the long collectives that `calls` has adopted.
    pub(super) fn run_counted(
        self: &Arc<Self>,
        runtime: &Handle,
        calls: Option<Arc<StartedCalls>>,
    ) {
        let Some(future) = self.slot.lock().future.take() else { return };
        self.is_settled.store(true, Relaxed);
        // The runtime may drop it.
        let running = scopeguard::guard(self.clone(), |call| {
            if !call.slot.lock().has_ended {
                wake(call.end(Ok(Err(error(ErrorKind::Closed, "this rank has left the job")))));
            }
        });
        let mut future = Some(AssertUnwindSafe(future).catch_unwind());
        if let Some(calls) = &calls {
            calls.adopted.fetch_add(1, Relaxed);
            calls.is_working.store(true, Relaxed);
        }
        runtime.spawn(poll_fn(move |context| {
            calls.iter().for_each(|calls| calls.is_working.store(true, Relaxed));
            let ending =
                std::task::ready!(future.as_mut().expect("it ends once").poll_unpin(context));
            future = None;
            let is_awaited = running.end(ending).awaiter.is_some();
            // A task that has waited for this one drives the next itself.
            if let Some(calls) = &calls
                && calls.adopted.fetch_sub(1, Relaxed) == 1
                && !is_awaited
            {
                calls.hand_over();
            }
            wake(running.slot.lock());
            Poll::Ready(())
        }));
    }
}

fn wake(mut slot: MutexGuard<'_, Slot>) {
    let awaiter = slot.awaiter.take();
    drop(slot);
    awaiter.into_iter().for_each(Waker::wake);
}
