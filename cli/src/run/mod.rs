//! `rankwire run`: starts the ranks of a job and sees them to their end.
//!
//! The launcher owns the user's terminal and makes the decisions. An [`agent`], a second process,
//! owns the ranks of a host. The two share only the byte stream of [`protocol`], and each cleans up
//! when the other is killed.

pub mod agent;
mod args;
mod cargo;
mod input;
mod limits;
mod link;
mod local_agent;
mod page;
mod printer;
mod protocol;
mod root_port;
mod signals;
mod supervisor;
mod token;
mod trace;
mod verdict;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

pub use self::args::{Args, EXAMPLES, parse_ranks};
use self::local_agent::LocalAgent;
pub use self::protocol::Bind;
use self::protocol::{Assignment, Request};
use self::root_port::RootPort;
use self::signals::Signals;
use self::supervisor::Supervisor;
use self::trace::Trace;
use self::verdict::Verdict;

/// What to run, and how.
pub struct Job {
    /// The number of processes.
    pub ranks: usize,
    /// A path, or a name to look up in `PATH`.
    pub program: OsString,
    /// The arguments of every rank.
    pub args: Vec<OsString>,
    /// Which cores each rank may use.
    pub bind: Bind,
    /// Whether the other ranks run on after one fails.
    pub keep_going: bool,
    /// Whether lines carry their rank even where they do not go to a terminal.
    pub labels: bool,
    /// Where the ranks write their timeline.
    pub trace: Option<PathBuf>,
}

/// Runs `job` to its end, and returns the status to exit with. A rank's failure is reported on
/// stderr and is a status; `Err` means that the launcher itself could not go on.
///
/// Call it from outside any async runtime, as the last thing a subcommand does: it takes over
/// standard input and the termination signals for the rest of the process's life.
pub fn launch(job: Job) -> Result<ExitCode> {
    limits::prepare_launcher(job.ranks)?;
    let root = RootPort::reserve()?;
    let trace = job.trace.as_deref().map(Trace::start).transpose()?;
    let mut env: Vec<(OsString, OsString)> =
        trace.iter().map(|trace| ("RANKWIRE_TRACE".into(), trace.path().into())).collect();
    env.extend([
        ("RANKWIRE_ROOT".into(), root.address().to_string().into()),
        ("RANKWIRE_SECRET".into(), token::random_hex::<32>()?.into()),
        ("RANKWIRE_JOB".into(), token::random_hex::<8>()?.into()),
    ]);
    let assignment = Assignment {
        ranks: (0..job.ranks).collect(),
        size: job.ranks,
        program: job.program,
        args: job.args,
        env,
        bind: job.bind,
        stdout_is_terminal: io::stdout().is_terminal(),
        stderr_is_terminal: io::stderr().is_terminal(),
        one_terminal: io::stdout().is_terminal() && page::streams_are_merged(),
    };
    let status = runtime()?.block_on(async {
        let signals = Signals::catch_termination_and_suspension()?;
        let (agent, link) = LocalAgent::start()?;
        link.sender.send(Request::Start(assignment));
        let verdict = Verdict::new(job.ranks, job.keep_going);
        Supervisor::new(link, signals, verdict, job.labels)?.run(agent).await.map(ExitCode::from)
    });
    trace.map(Trace::finish).transpose()?;
    status
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the event loop")
}

/// Never completes without a deadline.
async fn sleep_until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
