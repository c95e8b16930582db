//! Starts the agent for the launcher's own host, and cleans up after it if it is killed.

use std::collections::HashSet;
use std::process::Child;

use anyhow::{Context, Result, bail};

use super::agent;
use super::link::Streams;
use crate::os::{self, Pid, process_tree};

pub struct LocalAgent {
    process: Child,
    /// Descendants from before the job, such as the `tee` of `rankwire run ... > >(tee log)`.
    bystanders: HashSet<Pid>,
}

impl LocalAgent {
    /// The agent has the launcher's standard input, for a rank.
    pub fn start() -> Result<(Self, Streams)> {
        process_tree::adopt_orphans().context("cannot keep track of the job's processes")?;
        let bystanders = process_tree::descendant_ids();

        let mut command = os::this_program();
        command.args([agent::SUBCOMMAND, "--local"]);
        // The agent has to outlive a SIGKILL of the launcher's whole process group.
        os::child::start_own_session(&mut command);
        let (process, events, requests) =
            os::child::spawn_local_agent(command).context("cannot start the agent process")?;
        process_tree::adopt_session(process.id());
        Ok((
            Self { process, bystanders },
            Streams { events: Box::new(events), requests: Box::new(requests) },
        ))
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
