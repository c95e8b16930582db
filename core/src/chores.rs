//! How work reaches the progress thread.

use std::{
    future::poll_fn,
    mem,
    sync::{Arc, mpsc},
    task::{Poll, Wake, Waker},
};

use rankwire_base::fork::Owner;
use rankwire_transport_api::BoxFuture;
use smallvec::SmallVec;

use crate::sync::Lock;

pub(crate) enum Chore {
    /// The armed link to this peer has something for us.
    Serve(usize),
    Dial(usize),
    /// The link to this peer needs a new connection.
    Redial(usize),
    /// A task for the thread's runtime.
    Run(BoxFuture<'static, ()>),
    /// A tick is wanted, and none may be due.
    Tick,
    /// The started calls are handed over.
    Adopt,
    /// The last group is closed.
    Leave,
    /// The rank has left.
    End,
    /// The process is exiting. It waits until the sender is dropped.
    Exit(mpsc::Sender<()>),
    /// Likewise, and the started sends have ended.
    FinishExit(mpsc::Sender<()>),
}

/// A wake-up brings few, and should not allocate.
type Batch = SmallVec<[Chore; 4]>;

/// The progress thread's queue, and its waker while that is empty. `None` once the thread has ended.
pub(crate) struct Chores(Lock<Option<(Batch, Option<Waker>)>>);

impl Chores {
    pub fn new(owner: Owner) -> Arc<Self> {
        Arc::new(Self(Lock::new(Some(Default::default()), owner)))
    }

    pub fn push(&self, chore: Chore) {
        let mut queue = self.0.lock();
        let Some((chores, waker)) = &mut *queue else { return drop(queue) };
        chores.push(chore);
        let waker = waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Waits for chores. Cancel safe.
    pub fn next(&self) -> impl Future<Output = Batch> {
        poll_fn(|context| {
            let Some((chores, waker)) = &mut *self.0.lock() else { return Poll::Pending };
            if chores.is_empty() {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(mem::take(chores))
        })
    }

    /// Drops the chores that are queued, and all later ones.
    pub fn close(&self) {
        let _queued = self.0.lock().take();
    }

    /// A waker that has the link to `peer` served.
    pub fn waker_for(self: &Arc<Self>, peer: usize) -> Waker {
        Arc::new(LinkWaker { chores: self.clone(), peer }).into()
    }
}

struct LinkWaker {
    chores: Arc<Chores>,
    peer: usize,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        self.chores.push(Chore::Serve(self.peer));
    }
}
