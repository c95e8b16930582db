//! What the launcher and an agent tell each other.
//!
//! Input and output move only against acknowledgements, so both sides can always read on: a rank
//! that ignores its input, or a reader that ignores the job's output, holds up no other message.
//! The end of the stream, at any time, tells the agent to kill its ranks and exit.

use std::time::Duration;

use rankwire_core::launchers::Scope;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::wire::Text;
use crate::os::Stream;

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
    Prepare(Box<Assignment>),
    /// The second, once every host is ready.
    Start {
        root: String,
        /// The ranks of all agents on that machine, in rising order.
        neighbours: Vec<usize>,
    },
    /// Bytes for the rank that reads. More follow only after [`Event::InputTaken`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// There are no more.
    EndOfInput,
    /// An [`Output`] of this length has left the launcher's memory.
    Printed { length: usize },
    /// The last [`Event::Trace`] has been written.
    TraceTaken,
    /// Freeze the ranks, and answer with [`Event::Paused`].
    Pause,
    /// Let them go on.
    Resume,
    /// Pass this signal on to the ranks.
    Signal {
        #[serde(with = "super::wire::signal")]
        signal: i32,
    },
    /// Send SIGINT to this rank's debugger alone.
    Interrupt { rank: usize },
    /// This rank has ended, having joined that many jobs. Nobody can join another.
    Absent { rank: usize, joins: usize },
    /// As in [`Event::Held`], from any host.
    Held { rank: usize, is_held: bool },
    /// Start a newcomer in the place of this rank. `root` names live members.
    Replace { rank: usize, root: String },
    /// Kill what runs in the place of this rank.
    Kill { rank: usize },
    /// Every rank has ended, so what they have left running has the grace period from now.
    Conclude,
    /// End the ranks, starting with this signal.
    Stop {
        #[serde(with = "super::wire::signal")]
        signal: i32,
    },
}

/// From an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Rank 0's host tells the value of `RANKWIRE_ROOT`.
    Ready {
        root: Option<String>,
        /// The same for agents on one machine.
        machine: Option<String>,
    },
    /// All of this host's ranks run.
    Started,
    /// A line for the user.
    Notice(String),
    /// What a rank has written.
    Output(Output),
    /// The rank has read this much of the last [`Request::Input`].
    InputTaken { length: usize, wants_more: bool },
    /// This host's ranks are frozen.
    Paused,
    /// A debugger has stopped this rank, or has let it go on.
    Held { rank: usize, is_held: bool },
    /// The process in the place of `rank` has joined the job as `world_rank`, and takes newcomers at `address`.
    Listens { rank: usize, world_rank: usize, address: String },
    /// The job goes on without this world rank.
    Dropped { world_rank: usize },
    /// No process is left on this host, only output.
    Draining,
    /// A rank has ended.
    Exited(Exit),
    /// The agent cannot go on, for this reason, and is ending its ranks.
    Failed(String),
    /// Whole events for the trace. More follow only after [`Request::TraceTaken`].
    Trace(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The last message.
    Finished,
}

impl Event {
    /// The rank that it is about, which lies within the job's size. The world ranks that it names need not.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Output(Output { rank, .. })
            | Self::Listens { rank, .. }
            | Self::Held { rank, .. }
            | Self::Exited(Exit { rank, .. }) => Some(*rank),
            _ => None,
        }
    }
}

/// An agent's part of a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// The ranks to start on the agent's host, in rising order.
    pub ranks: Vec<usize>,
    /// With the variables for that host.
    pub job: Job,
    pub scope: Scope,
    /// The hostfile's name for the interface to use.
    pub interface: Option<String>,
    /// Whether the launcher's input is the agent's own, and so needs no [`Request::Input`].
    pub inherits_input: bool,
    /// Where the ranks run, if not in the agent's own working directory.
    pub directory: Option<Text>,
    /// The first line of the trace, if the agent is to collect its host's part.
    pub trace_header: Option<String>,
    /// Those of the launcher's streams that lead to a terminal.
    pub terminals: Vec<Stream>,
    /// Whether both streams lead to the same terminal. A rank then writes both to one pipe, since
    /// nothing tells in which order two pipes were written.
    pub one_terminal: bool,
}

/// Whole lines from a rank, or the part of a line that could not wait for its end. Never empty.
#[derive(Serialize, Deserialize)]
pub struct Output {
    pub rank: usize,
    pub stream: Stream,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// The end of a rank.
#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub rank: usize,
    pub status: Status,
    /// The ranks that made its calls fail, earliest first.
    pub blames: Vec<usize>,
    /// How many times its `init` has succeeded.
    pub joins: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Status {
    Code(u32),
    Signal(#[serde(with = "super::wire::signal")] i32),
    /// The connection to its host has ended.
    Lost,
}

impl Status {
    pub fn is_failure(self) -> bool {
        self != Self::Code(0)
    }

    /// The number that a shell would report.
    pub fn exit_code(self) -> u32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal as u32,
            Self::Lost => 1,
        }
    }
}
