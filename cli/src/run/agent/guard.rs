//! The agent's parent cleans up if the agent is killed. On the launcher's own host, that is the launcher.

use std::collections::HashSet;
use std::io;
use std::process::{Child, Command, ExitCode};

use anyhow::{Context, Result, bail};

use crate::os::{self, Pid, process_tree};
use crate::run::link::Streams;

pub struct Guard {
    process: Child,
    /// Descendants from before the job, such as the `tee` of `rankwire run ... > >(tee log)`, or what the
    /// shell's start-up files have left.
    bystanders: HashSet<Pid>,
}

/// On another host.
pub fn run_agent() -> Result<ExitCode> {
    let (guard, ()) = Guard::start(|mut command| Ok((command.spawn()?, ())))?;
    guard.wait("").map(|()| ExitCode::SUCCESS)
}

impl Guard {
    /// The agent has the launcher's standard input, for a rank.
    pub fn start_local() -> Result<(Self, Streams)> {
        Self::start(|mut command| {
            command.arg("--local");
            let (process, events, requests) = os::child::spawn_local_agent(command)?;
            Ok((process, Streams { events: Box::new(events), requests: Box::new(requests) }))
        })
    }

    fn start<T>(spawn: impl FnOnce(Command) -> io::Result<(Child, T)>) -> Result<(Self, T)> {
        process_tree::adopt_orphans().context("cannot keep track of the job's processes")?;
        let bystanders = process_tree::descendant_ids();
        let mut command = os::this_program();
        command.arg(super::SUBCOMMAND);
        // The agent has to outlive a SIGKILL of its parent's whole process group.
        os::child::start_own_session(&mut command);
        let (process, streams) = spawn(command).context("cannot start the agent process")?;
        process_tree::adopt_session(process.id());
        Ok((Self { process, bystanders }, streams))
    }

    /// Waits for the agent to exit. Afterwards no process of the job is left. `remark` ends the error.
    pub fn wait(mut self, remark: &str) -> Result<()> {
        let status = self.process.wait().context("cannot wait for the agent process")?;
        if status.success() {
            return Ok(());
        }
        process_tree::kill_children(&self.bystanders)?;
        bail!("the agent process that watches the ranks ended with {status}{remark}")
    }
}
