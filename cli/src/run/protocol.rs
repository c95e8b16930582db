//! What the launcher and an agent tell each other.
//!
//! Input and output move only against acknowledgements, so both sides can always read on: a rank
//! that ignores its input, or a reader that ignores the job's output, holds up no other message.
//! The end of the stream, at any time, tells the agent to kill its ranks and exit.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long ranks have between the signal of [`Request::Stop`] and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(2);

/// From the launcher to an agent.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first message.
    Start(Assignment),
    /// Bytes for rank 0. More follow only after [`Event::InputTaken`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    EndOfInput,
    /// An [`Output`] of this length has left the launcher's memory.
    Printed {
        length: usize,
    },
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
    Output(Output),
    InputTaken,
    Paused,
    Exited(Exit),
    /// The agent cannot go on, for this reason, and is ending its ranks.
    Failed(String),
}

/// An agent's part of a job.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    /// The ranks to start on the agent's host.
    pub ranks: Vec<usize>,
    /// The number of ranks in the whole job.
    pub size: usize,
    pub program: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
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
        }
    }
}
