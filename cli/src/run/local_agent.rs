//! Starts the agent for the launcher's own host, and cleans up after it if it is killed.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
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

/// Ends the agent's input when it is dropped, though the socket is still being read.
struct WriteHalf(UnixStream);

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl LocalAgent {
    /// The agent has the launcher's standard input, for a rank, and speaks both ways on its output.
    pub fn start() -> Result<(Self, Streams)> {
        process_tree::adopt_orphans().context("cannot become a child subreaper")?;
        let bystanders = process_tree::descendant_ids();
        let (ours, theirs) = UnixStream::pair()?;
        let streams =
            Streams { events: Box::new(ours.try_clone()?), requests: Box::new(WriteHalf(ours)) };
        let mut command = os::child::this_program();
        command.args([agent::SUBCOMMAND, "--local"]).stdout(OwnedFd::from(theirs));
        // The agent has to outlive a SIGKILL of the launcher's whole process group.
        os::child::start_own_session(&mut command);
        let process = command.spawn().context("cannot start the agent process")?;
        Ok((Self { process, bystanders }, streams))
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
