//! How work reaches the library's thread.

use std::{
    mem,
    sync::{Arc, mpsc},
    task::{Wake, Waker},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) enum Chore {
    /// An armed link has something for us.
    Serve(usize),
    Dial(usize),
    /// A tick is wanted, and none may be due.
    Tick,
    /// A pair has fallen back, which the job says once.
    Warn(String),
    /// The last group is closed.
    Leave,
    /// The process is exiting. It waits until the sender is dropped.
    Exit(mpsc::Sender<()>),
    /// Likewise, and the started sends have ended.
    FinishExit(mpsc::Sender<()>),
}

/// A queue of chores. It has a lock of its own, so that links can wake it under the engine's.
#[derive(Default)]
pub(crate) struct Signal {
    chores: Mutex<Vec<Chore>>,
    notify: Notify,
}

impl Signal {
    pub fn push(&self, chore: Chore) {
        self.chores.lock().push(chore);
        self.notify.notify_one();
    }

    /// Waits for chores. Cancel safe.
    pub async fn next(&self) -> Vec<Chore> {
        self.notify.notified().await;
        self.take()
    }

    pub fn take(&self) -> Vec<Chore> {
        mem::take(&mut self.chores.lock())
    }

    /// A waker that has the link to `peer` served.
    pub fn waker_for(self: &Arc<Self>, peer: usize) -> Waker {
        Arc::new(LinkWaker { signal: self.clone(), peer }).into()
    }
}

struct LinkWaker {
    signal: Arc<Signal>,
    peer: usize,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        self.signal.push(Chore::Serve(self.peer));
    }
}
