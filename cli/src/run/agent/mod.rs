//! The agent: the parent of one host's ranks. It speaks to the launcher on stdin and stdout.
//!
//! It adopts the orphans among its descendants, so once it has no child, no process of the job is
//! left on its host.

mod binding;
mod blames;
mod event_loop;
mod input;
mod output;
mod spawn;

use std::collections::HashSet;
use std::fs::File;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use rustix::stdio::{stdin, stdout};

use self::event_loop::EventLoop;
use super::link::Link;
use super::protocol::{Event, Request};
use crate::os::{self, process_tree};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "agent";

/// Carries out one assignment from the launcher.
pub fn serve() -> Result<ExitCode> {
    os::child::name_this_process(c"rankwire-agent")?;
    os::child::withhold_inherited_descriptors().context("cannot list the open descriptors")?;
    process_tree::adopt_orphans().context("cannot become a child subreaper")?;
    let mut link = Link::new(
        File::from(stdin().try_clone_to_owned()?),
        File::from(stdout().try_clone_to_owned()?),
    )?;
    let Some(Request::Start(assignment)) = link.receiver.blocking_recv() else {
        bail!("the agent got no job: it is started by `rankwire run`, not by hand");
    };
    let result = super::runtime()?.block_on(async {
        let mut event_loop = EventLoop::new(assignment, link.sender.clone())?;
        let result = event_loop.run(&mut link.receiver).await;
        process_tree::kill_children(&HashSet::new())?;
        result
    });
    if let Err(error) = result {
        link.sender.send(Event::Failed(format!("{error:#}")));
    }
    link.finish();
    Ok(ExitCode::SUCCESS)
}
