//! What each signal means to a job. Catches signals, and names them.

use std::future::poll_fn;
use std::task::Poll;

use anyhow::{Context, Result};
use libc::*;
use tokio::signal::unix::{self, SignalKind};

use crate::os;

/// These end the job.
pub const TERMINATION: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// The ranks get these, and what becomes of the job is up to them.
///
/// That leaves those which cannot be caught, or tell of the launcher's own faults, children and files.
pub fn forwarded() -> impl Iterator<Item = i32> {
    let named = [
        SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGABRT, SIGPWR, SIGIO, SIGURG,
        SIGSTKFLT, SIGWINCH, SIGCONT,
    ];
    named.into_iter().chain(SIGRTMIN()..=SIGRTMAX())
}

macro_rules! with_names {
    ($($signal:ident)*) => { &[$(($signal, stringify!($signal))),*] };
}

const NAMES: &[(i32, &str)] = with_names!(
    SIGABRT SIGALRM SIGBUS SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGKILL SIGPIPE SIGPROF SIGPWR SIGQUIT SIGSEGV
    SIGSTKFLT SIGSYS SIGTERM SIGTRAP SIGUSR1 SIGUSR2 SIGVTALRM SIGXCPU SIGXFSZ
);

/// Signals that no longer have their default effect on this process.
pub struct Signals(Vec<(i32, unix::Signal)>);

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
            .filter(|&signal| !os::signals::is_ignored(signal))
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal))?)))
            .collect::<Result<_>>()
            .map(Self)
            .context("cannot catch signals")
    }

    /// The next signal to arrive. Cancel safe.
    pub async fn next(&mut self) -> i32 {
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
    match NAMES.iter().find(|(signal, _)| *signal == number) {
        Some((_, name)) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    }
}
