//! What each signal means to a job. Catches them.

use std::future::poll_fn;
use std::task::Poll;

use anyhow::{Context, Result};

use crate::os;
use crate::os::signals::{Catcher, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, forwarded};

/// These end the job.
pub const TERMINATION: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Signals that no longer have their default effect on this process.
pub struct Signals(Vec<(i32, Catcher)>);

impl Signals {
    pub fn catch_termination() -> Result<Self> {
        Self::catch(TERMINATION.into_iter())
    }

    pub fn catch_all() -> Result<Self> {
        // A warning that comes along with the end gets to the ranks first.
        Self::catch(forwarded().chain(TERMINATION).chain([SIGTSTP]))
    }

    fn catch(signals: impl Iterator<Item = i32>) -> Result<Self> {
        signals
            .filter_map(|signal| {
                Catcher::of(signal).map(|catcher| Some((signal, catcher?))).transpose()
            })
            .collect::<Result<_, _>>()
            .map(Self)
            .context("cannot catch signals")
    }

    /// The next signal to arrive. Cancel safe.
    pub async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let mut caught = self.0.iter_mut();
            let arrived =
                caught.find_map(|(signal, stream)| stream.has_caught(context).then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// For example `signal 9 (SIGKILL)`.
pub fn describe(number: i32) -> String {
    match os::signals::names().find(|(signal, _)| *signal == number) {
        Some((_, name)) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    }
}
