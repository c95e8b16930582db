//! On another host, the agent's parent does what the launcher does on its own: it cleans up if the
//! agent is killed.

use std::collections::HashSet;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::os::{self, process_tree};

pub fn run_agent() -> Result<ExitCode> {
    process_tree::adopt_orphans().context("cannot keep track of the job's processes")?;
    // The shell's start-up files may have left children, which are not the job's.
    let bystanders: HashSet<_> = process_tree::descendant_ids();
    let mut command = os::this_program();
    os::child::start_own_session(&mut command);
    let mut agent =
        command.arg(super::SUBCOMMAND).spawn().context("cannot start the agent process")?;
    process_tree::adopt_session(agent.id());
    let status = agent.wait().context("cannot wait for the agent process")?;
    if !status.success() {
        process_tree::kill_children(&bystanders)?;
    }
    ensure!(status.success(), "the agent process that watches the ranks ended with {status}");
    Ok(ExitCode::SUCCESS)
}
