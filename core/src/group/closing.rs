//! Closing a group only after the work that it has accepted.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use futures_util::future::select;
use parking_lot::Mutex;
use rankwire_base::{
    error::{Error, Result, invalid},
    fork::{self, Owner},
    log,
};
use tokio::{sync::Notify, time};

use super::Group;

/// What runs with nobody polling it. [`Group::close`] waits for both kinds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// It needs no more of this rank's program, so the process waits for it as it exits.
    Delivery,
    /// A collective, or an actor.
    Other,
}

/// A group's unfinished work, and what was lost with nobody left to tell.
#[derive(Default)]
pub struct Backlog {
    state: Mutex<Counts>,
    finished: Notify,
}

#[derive(Default)]
struct Counts {
    unfinished: usize,
    is_closing: bool,
    /// The earliest that nobody can be told of any more.
    loss: Option<Error>,
    unseen: BTreeMap<u64, Error>,
    last_id: u64,
}

/// A loss that `close` returns, unless the program has [seen](Self::see) it before.
pub struct Unseen {
    backlog: Arc<Backlog>,
    id: u64,
    owner: Owner,
}

impl Unseen {
    /// Says that the program has been given the error.
    pub fn see(self) {
        if !self.owner.in_forked_child() {
            self.backlog.state.lock().unseen.remove(&self.id);
        }
    }
}

impl Drop for Unseen {
    fn drop(&mut self) {
        if self.owner.in_forked_child() {
            return;
        }
        let mut counts = self.backlog.state.lock();
        if let Some(error) = counts.unseen.remove(&self.id) {
            counts.loss.get_or_insert_with(|| error.clone());
            drop(counts);
            log!(WARN, "{error}");
        }
    }
}

impl Backlog {
    /// Has `close` return `error`, unless it has an earlier one.
    pub fn report_loss(self: &Arc<Self>, error: Error) -> Unseen {
        let counts = &mut *self.state.lock();
        counts.last_id += 1;
        counts.unseen.insert(counts.last_id, error);
        Unseen { backlog: self.clone(), id: counts.last_id, owner: Owner::current() }
    }

    fn take_loss(&self) -> Option<Error> {
        let counts = &mut *self.state.lock();
        let unseen = std::mem::take(&mut counts.unseen);
        counts.loss.take().or(unseen.into_values().next())
    }

    async fn finished(&self) {
        loop {
            let finished = self.finished.notified();
            if self.state.lock().unfinished == 0 {
                return;
            }
            finished.await;
        }
    }
}

/// Stands for one piece of work until it is dropped.
pub struct Working {
    group: Option<Arc<Group>>,
    work: Work,
}

impl Drop for Working {
    fn drop(&mut self) {
        let Some(group) = self.group.take() else { return };
        let mut counts = group.backlog.state.lock();
        if counts.unfinished == 1 && counts.is_closing {
            group.engine.close_group(&group.communicator);
        }
        counts.unfinished -= 1;
        if counts.unfinished == 0 {
            group.backlog.finished.notify_waiters();
        }
        drop(counts);
        if self.work == Work::Delivery {
            // The exit must find the group closed, if this was its last handle.
            let engine = group.engine.clone();
            drop(group);
            engine.deliveries.send_modify(|count| *count -= 1);
        }
    }
}

impl Group {
    /// Holds the group open for `work`.
    pub fn begin_work(self: &Arc<Self>, work: Work) -> Working {
        if self.engine.owner().in_forked_child() {
            return Working { group: None, work };
        }
        self.backlog.state.lock().unfinished += 1;
        if work == Work::Delivery {
            self.engine.deliveries.send_modify(|count| *count += 1);
        }
        Working { group: Some(self.clone()), work }
    }

    /// Where to report a loss. It does not hold the group open.
    pub fn backlog(&self) -> &Arc<Backlog> {
        &self.backlog
    }

    /// Fails in a process that was forked from the rank.
    pub fn check_process(&self) -> Result<()> {
        if self.engine.owner().in_forked_child() { Err(invalid(fork::REFUSAL)) } else { Ok(()) }
    }

    /// The first step of closing: from now on, only actors that are running get new callers.
    pub fn refuse_new_callers(&self) {
        self.communicator.with(|state| state.is_closing = true);
    }

    /// Fails once the group has begun to close.
    pub fn check_open(&self) -> Result<()> {
        match self.communicator.with(|state| !state.is_closing) {
            true => Ok(()),
            false => Err(self.error(self.engine.peers.closed_here())),
        }
    }

    /// Ends the receives now, and closes the group once its work is done.
    pub fn begin_closing(&self) {
        if self.engine.owner().in_forked_child() {
            return;
        }
        let mut counts = self.backlog.state.lock();
        counts.is_closing = true;
        match counts.unfinished {
            0 => self.engine.close_group(&self.communicator),
            _ => self.communicator.stop_receiving(),
        }
    }

    /// Closes the group, and ends when its work is done and completed sends have arrived.
    pub async fn close(&self) -> Result<()> {
        self.check_process()?;
        self.begin_closing();
        if self.backlog.state.lock().unfinished > 0 {
            self.engine.started.hand_over();
            self.warn_of_long_close();
            self.backlog.finished().await;
        }
        self.engine.closed().await;
        self.backlog.take_loss().map_or(Ok(()), Err)
    }

    fn warn_of_long_close(&self) {
        let (backlog, after) = (self.backlog.clone(), self.engine.stall_warning);
        let who = self.describe(self.rank);
        self.engine.spawn(async move {
            select(pin!(backlog.finished()), pin!(time::sleep(after))).await;
            let count = backlog.state.lock().unfinished;
            if count > 0 {
                log!(
                    WARN,
                    "`close` on {who} still waits for {count} of its started calls and actors. \
                     To stop an actor in the middle of a message, drop its `Running`"
                );
            }
        });
    }
}
