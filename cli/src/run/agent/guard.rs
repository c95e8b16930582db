//! The agent's parent cleans up if the agent is killed. On the launcher's own host, that is the launcher.

use std::collections::HashSet;
use std::io::{self, PipeReader, PipeWriter};
use std::process::{Child, Command, ExitCode};

use anyhow::{Context, Result, bail};

use super::SUBCOMMAND;
use crate::os::{self, Pid, process_tree};

const NO_AGENT: &str = "cannot start the agent process";

pub struct Guard {
    process: Child,
    /// Descendants from before the job, such as the `tee` of `rankwire run ... > >(tee log)`, or what the
    /// shell's start-up files have left.
    bystanders: HashSet<Pid>,
}

/// On another host.
pub fn run_agent() -> Result<ExitCode> {
    Guard::start(os::this_program().arg(SUBCOMMAND))?.wait("").map(|()| ExitCode::SUCCESS)
}

impl Guard {
    /// The agent has the launcher's standard input, for a rank, so it hears requests on another pipe.
    pub fn start_local() -> Result<(Self, (PipeReader, PipeWriter))> {
        let (events, output) = os::pipes::wide().context(NO_AGENT)?;
        let (heard, requests) = io::pipe().context(NO_AGENT)?;
        let number = os::child::hand_down(&heard).context(NO_AGENT)?;
        let mut command = os::this_program();
        command.args([SUBCOMMAND, "--local", &number.to_string()]).stdout(output);
        Ok((Self::start(&mut command)?, (events, requests)))
    }

    fn start(command: &mut Command) -> Result<Self> {
        process_tree::adopt_orphans().context("cannot keep track of the job's processes")?;
        let bystanders = process_tree::descendant_ids();
        // The agent has to outlive a SIGKILL of its parent's whole process group.
        os::child::start_own_session(command);
        let process = command.spawn().context(NO_AGENT)?;
        process_tree::adopt_session(process.id());
        Ok(Self { process, bystanders })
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
