//! Catches signals, and names them.

use std::future::poll_fn;
use std::task::Poll;

use anyhow::{Context, Result};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::os;

const TERMINATION: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

const NAMES: [(Signal, &str); 16] = [
    (Signal::ABORT, "SIGABRT"),
    (Signal::ALARM, "SIGALRM"),
    (Signal::BUS, "SIGBUS"),
    (Signal::FPE, "SIGFPE"),
    (Signal::HUP, "SIGHUP"),
    (Signal::ILL, "SIGILL"),
    (Signal::INT, "SIGINT"),
    (Signal::KILL, "SIGKILL"),
    (Signal::PIPE, "SIGPIPE"),
    (Signal::QUIT, "SIGQUIT"),
    (Signal::SEGV, "SIGSEGV"),
    (Signal::SYS, "SIGSYS"),
    (Signal::TERM, "SIGTERM"),
    (Signal::TRAP, "SIGTRAP"),
    (Signal::XCPU, "SIGXCPU"),
    (Signal::XFSZ, "SIGXFSZ"),
];

/// Signals that no longer have their default effect on this process.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch_termination() -> Result<Self> {
        Self::catch(TERMINATION.into_iter())
    }

    pub fn catch_termination_and_suspension() -> Result<Self> {
        Self::catch(TERMINATION.into_iter().chain([Signal::TSTP]))
    }

    fn catch(signals: impl Iterator<Item = Signal>) -> Result<Self> {
        let under_nohup = os::signals::is_ignored(Signal::HUP);
        signals
            .filter(|&signal| !(under_nohup && signal == Signal::HUP))
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?)))
            .collect::<Result<_>>()
            .map(Self)
            .context("cannot catch signals")
    }

    /// The next signal to arrive. Cancel safe.
    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut caught = self.0.iter_mut();
            let arrived = caught.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// For example `signal 9 (SIGKILL)`.
pub fn describe(number: i32) -> String {
    match NAMES.iter().find(|(signal, _)| signal.as_raw() == number) {
        Some((_, name)) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    }
}
