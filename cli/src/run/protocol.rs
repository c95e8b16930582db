//! What the launcher and an agent tell each other.
//!
//! Input and output move only against acknowledgements, so both sides can always read on: a rank
//! that ignores its input, or a reader that ignores the job's output, holds up no other message.
//! The end of the stream, at any time, tells the agent to kill its ranks and exit.

use std::ffi::OsString;
use std::time::Duration;

use rankwire_core::scheduler::Scope;
use serde::{Deserialize, Serialize};

/// How long ranks have between the signal of [`Request::Stop`] and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(2);
/// An unfinished line is held up to this length, and then sent in pieces.
pub const LONG_LINE: usize = 1 << 20;
/// How long other output waits for the next piece of a long line.
pub const FLOOR_PATIENCE: Duration = Duration::from_secs(2);

/// An agent first writes a line of this and its [`VERSION`], since a shell may have printed before.
pub const GREETING: &str = "rankwire agent ";
/// The messages may change with every release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// From the launcher to an agent.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first message, which is answered with [`Event::Ready`].
    Prepare(Assignment),
    /// The second, once every host is ready.
    Start {
        root: String,
    },
    /// Bytes for rank 0. More follow only after [`Event::InputTaken`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    EndOfInput,
    /// An [`Output`] of this length has left the launcher's memory.
    Printed {
        length: usize,
    },
    TraceTaken,
    /// Freeze the ranks, and answer with [`Event::Paused`].
    Pause,
    Resume,
    /// End the ranks, starting with this signal.
    Stop {
        signal: i32,
    },
}

/// From an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Rank 0's host tells the value of `RANKWIRE_ROOT`.
    Ready {
        root: Option<String>,
    },
    Output(Output),
    InputTaken,
    Paused,
    Exited(Exit),
    /// The agent cannot go on, for this reason, and is ending its ranks.
    Failed(String),
    /// Whole events for the trace. More follow only after [`Request::TraceTaken`].
    Trace(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The last message: no process of the job is left on this host.
    Finished,
}

impl Event {
    /// The ranks that it names.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        let (rank, blames) = match self {
            Self::Output(output) => (Some(output.rank), &[][..]),
            Self::Exited(exit) => (Some(exit.rank), &exit.blames[..]),
            _ => (None, &[][..]),
        };
        rank.into_iter().chain(blames.iter().copied())
    }
}

/// An agent's part of a job.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    /// The ranks to start on the agent's host, in rising order.
    pub ranks: Vec<usize>,
    /// The number of ranks in the whole job.
    pub size: usize,
    pub scope: Scope,
    pub program: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Where the ranks run, if not in the agent's own working directory.
    pub directory: Option<OsString>,
    /// The first line of the trace, if the agent is to collect its host's part.
    pub trace_header: Option<String>,
    pub bind: Bind,
    pub stdout_is_terminal: bool,
    pub stderr_is_terminal: bool,
    /// Whether both streams lead to the same terminal. A rank then writes both to one pipe, since
    /// nothing tells in which order two pipes were written.
    pub one_terminal: bool,
}

/// Which cores each rank may use.
#[derive(Clone, Copy, Default, Serialize, Deserialize, clap::ValueEnum)]
pub enum Bind {
    /// An equal share each, if there are at least as many cores as ranks
    #[default]
    Cores,
    /// All that the launcher may use
    None,
}

/// Whole lines from a rank, or the part of a line that could not wait for its end. Never empty.
#[derive(Serialize, Deserialize)]
pub struct Output {
    pub rank: usize,
    pub stream: Stream,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// The end of a rank.
#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub rank: usize,
    pub status: Status,
    /// The ranks that made its calls fail, earliest first.
    pub blames: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Status {
    Code(u8),
    Signal(i32),
    /// The connection to its host has ended.
    Lost,
}

impl Status {
    pub fn is_failure(self) -> bool {
        self != Self::Code(0)
    }

    /// The number that a shell would report.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal as u8,
            Self::Lost => 1,
        }
    }
}
