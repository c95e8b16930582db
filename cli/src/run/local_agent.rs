//! Starts the agent for the launcher's own host, and cleans up after it if it is killed.

use std::collections::HashSet;
use std::io::{self, PipeReader, PipeWriter};
use std::process::Child;

use anyhow::{Context, Result, bail};
use rustix::process::Pid;

use super::agent;
use crate::os::{self, process_tree};

pub struct LocalAgent {
    process: Child,
    /// Descendants from before the job, such as the `tee` of `rankwire run ... > >(tee log)`.
    bystanders: HashSet<Pid>,
}

impl LocalAgent {
    /// Returns the agent with its output and input.
    pub fn start() -> Result<(Self, PipeReader, PipeWriter)> {
        process_tree::adopt_orphans().context("cannot become a child subreaper")?;
        let bystanders = process_tree::descendant_ids();
        let (agent_stdin, requests) = io::pipe()?;
        let (events, agent_stdout) = io::pipe()?;
        let mut command = os::child::this_program();
        command.arg(agent::SUBCOMMAND).stdin(agent_stdin).stdout(agent_stdout);
        // The agent has to outlive a SIGKILL of the launcher's whole process group.
        os::child::start_own_session(&mut command);
        let process = command.spawn().context("cannot start the agent process")?;
        Ok((Self { process, bystanders }, events, requests))
    }

    /// Waits for the agent to exit. Afterwards no process of the job is left.
    pub fn wait(mut self) -> Result<()> {
        let status = self.process.wait().context("cannot wait for the agent process")?;
        if status.success() {
            return Ok(());
        }
        process_tree::kill_children(&self.bystanders)?;
        bail!("the agent process that watches the ranks ended with {status}, so the job was killed")
    }
}
