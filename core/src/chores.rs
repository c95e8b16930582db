//! How work reaches the progress thread.

use std::{
    future::poll_fn,
    mem,
    sync::{Arc, mpsc},
    task::{Poll, Wake, Waker},
};

use rankwire_base::{error::Cause, fork::Owner};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::{protocol::CallId, sync::Lock};

pub(crate) enum Chore {
    /// The armed link to this peer has something for us.
    Serve(usize),
    Dial(usize),
    /// The link to this peer needs a new connection.
    Redial(usize),
    /// A collective or a round has passed its deadline.
    Expire(CallId),
    /// This rank is to find out who is late for it.
    FindLate(CallId),
    /// The origin of the cause has been left out, and is to be told so. The sender is dropped then.
    Dismiss(Cause, oneshot::Sender<()>),
    /// A tick is wanted, and none may be due.
    Tick,
    /// The started calls are handed over.
    Adopt,
    /// A pair has fallen back, which the job says once.
    Warn(String),
    /// The last group is closed.
    Leave,
    /// The process is exiting. It waits until the sender is dropped.
    Exit(mpsc::Sender<()>),
    /// Likewise, and the started sends have ended.
    FinishExit(mpsc::Sender<()>),
}

/// A wake-up brings few, and should not allocate.
type Batch = SmallVec<[Chore; 4]>;

/// The progress thread's queue, and its waker while that is empty.
pub(crate) struct Chores(Lock<(Batch, Option<Waker>)>);

impl Chores {
    pub fn new(owner: Owner) -> Arc<Self> {
        Arc::new(Self(Lock::new(Default::default(), owner)))
    }

    pub fn push(&self, chore: Chore) {
        let mut queue = self.0.lock();
        queue.0.push(chore);
        let waker = queue.1.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Waits for chores. Cancel safe.
    pub fn next(&self) -> impl Future<Output = Batch> {
        poll_fn(|context| {
            let (chores, waker) = &mut *self.0.lock();
            if chores.is_empty() {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(mem::take(chores))
        })
    }

    pub fn clear(&self) {
        *self.0.lock() = Default::default();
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
