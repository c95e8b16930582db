//! Closing a group only after the work that it has accepted.

use std::{pin::pin, sync::Arc};

use futures_util::future::select;
use parking_lot::Mutex;
use tokio::{sync::Notify, time};

use super::Group;
use crate::{
    error::{Error, Result, invalid},
    fork, log,
};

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
    loss: Option<Error>,
}

impl Backlog {
    /// Has `close` return `error`, unless it has an earlier one.
    pub fn report_loss(&self, error: Error) {
        log!(warn, "{error}");
        self.state.lock().loss.get_or_insert(error);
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
            group.engine.close_group(group.route);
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
        if self.engine.owner().is_parent() {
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
        if self.engine.owner().is_parent() { Err(invalid(fork::REFUSAL)) } else { Ok(()) }
    }

    /// Ends the receives now, and closes the group once its work is done.
    pub fn begin_closing(&self) {
        if self.engine.owner().is_parent() {
            return;
        }
        let mut counts = self.backlog.state.lock();
        counts.is_closing = true;
        match counts.unfinished {
            0 => self.engine.close_group(self.route),
            _ => self.engine.lock().stop_receiving(Some(self.route)),
        }
    }

    /// Closes the group, and ends when its work is done and completed sends have arrived.
    pub async fn close(&self) -> Result<()> {
        self.check_process()?;
        self.begin_closing();
        if self.backlog.state.lock().unfinished > 0 {
            self.warn_of_long_close();
            self.backlog.finished().await;
        }
        self.engine.closed().await;
        self.backlog.state.lock().loss.take().map_or(Ok(()), Err)
    }

    fn warn_of_long_close(&self) {
        let (backlog, after) = (self.backlog.clone(), self.engine.stall_warning);
        let who = self.describe(self.rank);
        self.engine.runtime().spawn(async move {
            select(pin!(backlog.finished()), pin!(time::sleep(after))).await;
            let count = backlog.state.lock().unfinished;
            if count > 0 {
                log!(
                    warn,
                    "`close` on {who} still waits for {count} of its started calls and actors. \
                     To stop an actor in the middle of a message, drop its `Running`"
                );
            }
        });
    }
}
