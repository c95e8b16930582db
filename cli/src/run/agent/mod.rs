//! The agent: the parent of one host's ranks. It speaks to the launcher on stdin and stdout.
//!
//! It adopts the orphans among its descendants, so once it has no child, no process of the job is
//! left on its host.

mod binding;
mod blames;
mod event_loop;
mod guard;
mod input;
mod output;
mod spawn;
mod trace;

use std::collections::HashSet;
use std::env;
use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use rankwire_core::scheduler::RootPort;
use rankwire_core::settings::Variables;
use rustix::stdio::{stdin, stdout};

use self::event_loop::EventLoop;
use self::trace::TracePart;
use super::link::Link;
use super::protocol::{Assignment, Event, GREETING, Request, VERSION};
use crate::os::{self, process_tree};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "agent";

#[derive(clap::Args)]
pub struct Args {
    /// Run the agent as a child, and clean up if it is killed
    #[arg(long)]
    guarded: bool,
}

/// Carries out one assignment from the launcher.
pub fn serve(args: Args) -> Result<ExitCode> {
    if args.guarded {
        return guard::run_agent();
    }
    os::child::name_this_process(c"rankwire-agent")?;
    os::child::withhold_inherited_descriptors().context("cannot list the open descriptors")?;
    process_tree::adopt_orphans().context("cannot become a child subreaper")?;
    let mut events = File::from(stdout().try_clone_to_owned()?);
    if events.write_all(format!("\n{GREETING}{VERSION}\n").as_bytes()).is_err() {
        return Ok(ExitCode::SUCCESS);
    }
    let mut link = Link::new(File::from(stdin().try_clone_to_owned()?), events)?;
    if let Some(Request::Prepare(assignment)) = link.receiver.blocking_recv()
        && let Err(error) = carry_out(assignment, &mut link)
    {
        link.sender.send(Event::Failed(format!("{error:#}")));
    }
    link.sender.send(Event::Finished);
    link.finish();
    Ok(ExitCode::SUCCESS)
}

fn carry_out(mut assignment: Assignment, link: &mut Link<Event, Request>) -> Result<()> {
    if let Some(directory) = &assignment.directory {
        env::set_current_dir(directory).map_err(|error| {
            anyhow!(
                "cannot enter the working directory {}: {error}; create it there, or start from one that every host has",
                directory.display()
            )
        })?;
    }
    let trace = assignment.trace_header.as_deref().map(TracePart::create).transpose()?;
    assignment.env.extend(trace.iter().map(|trace| ("RANKWIRE_TRACE".into(), trace.path().into())));
    let port = reserve_root(&assignment)?;
    link.sender.send(Event::Ready { root: port.as_ref().map(|port| port.root().to_string()) });

    let Some(Request::Start { root }) = link.receiver.blocking_recv() else { return Ok(()) };
    assignment.env.push(("RANKWIRE_ROOT".into(), root.into()));
    super::runtime()?.block_on(async {
        let mut event_loop = EventLoop::new(assignment, link.sender.clone())?;
        let result = event_loop.run(&mut link.receiver).await;
        process_tree::kill_children(&HashSet::new())?;
        result
    })?;
    trace.map_or(Ok(()), |trace| trace.send(link))
}

/// On rank 0's host, by the settings that the ranks will have.
fn reserve_root(assignment: &Assignment) -> Result<Option<RootPort>> {
    let mut variables = Variables::from_environment();
    variables.extend(Variables::among(assignment.env.iter().cloned()));
    let reserved =
        assignment.ranks.contains(&0).then(|| RootPort::reserve(&variables, assignment.scope));
    Ok(reserved.transpose()?)
}
