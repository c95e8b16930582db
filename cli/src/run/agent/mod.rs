//! The agent: the parent of one host's ranks. It speaks to the launcher through pipes, or ssh.
//!
//! It adopts the orphans among its descendants, so once it has no child, no process of the job is
//! left on its host.

mod event_loop;
pub mod guard;
mod input;
mod lifelines;
mod output;
mod processes;
mod spawn;
mod trace;

use std::collections::HashSet;
use std::env;
use std::io::{self, Write};
use std::net::ToSocketAddrs;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use rankwire_base::os::{host_identity, host_name};
use rankwire_core::launchers::RootPort;

use self::event_loop::EventLoop;
use self::lifelines::Lifelines;
use self::spawn::Spawner;
use self::trace::TracePart;
use super::link::Link;
use super::protocol::{Assignment, Event, GREETING, Request, VERSION};
use super::signals;
use super::wire::Text;
use crate::os::{self, LocalJob, process_tree};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "agent";

#[derive(clap::Args)]
pub struct Args {
    /// Run the agent as a child, and clean up if it is killed
    #[arg(long)]
    guarded: bool,

    /// Hear the launcher on the inherited pipe of this number, and keep standard input for a rank
    #[arg(long, value_name = "PIPE")]
    local: Option<usize>,
}

/// Carries out one assignment from the launcher.
pub fn serve(args: Args) -> Result<ExitCode> {
    // A scheduler may signal every process. The ranks then hear of it from the launcher too.
    os::signals::outlive(os::signals::forwarded());
    if args.guarded {
        os::signals::outlive(signals::TERMINATION);
        return guard::run_agent();
    }
    os::name_this_process(c"rankwire-agent")?;
    os::child::withhold_inherited_descriptors().context("cannot list the open descriptors")?;
    process_tree::adopt_orphans().context("cannot keep track of the job's processes")?;
    process_tree::adopt_session(std::process::id());
    if io::stdout().write_all(format!("\n{GREETING}{VERSION}\n").as_bytes()).is_err() {
        return Ok(ExitCode::SUCCESS);
    }
    let mut link = match args.local {
        Some(number) => Link::new(os::child::take_over(number)?)?,
        None => Link::new(io::stdin())?,
    };
    if let Some(Request::Prepare(assignment)) = link.receiver.blocking_recv()
        && let Err(error) = carry_out(*assignment, args.local.is_some(), &mut link)
    {
        link.sender.send(Event::Failed(format!("{error:#}")));
    }
    link.sender.send(Event::Finished);
    link.finish();
    Ok(ExitCode::SUCCESS)
}

fn carry_out(mut assignment: Assignment, is_local: bool, link: &mut Link) -> Result<()> {
    if let Some(Text(directory)) = &assignment.directory {
        env::set_current_dir(directory).map_err(|error| {
            anyhow!(
                "cannot enter the working directory {}: {error}; create it there, or start from one that every host has",
                directory.display()
            )
        })?;
    }
    if let Some(interface) = &assignment.interface {
        assignment.job.env.push(("RANKWIRE_INTERFACES".into(), resolve(interface).into()));
    }
    let topology = spawn::check(&assignment)?;
    let trace = assignment.trace_header.as_deref().map(TracePart::create).transpose()?;
    let traced = trace.as_ref().map(|trace| ("RANKWIRE_TRACE".into(), trace.path.clone().into()));
    assignment.job.env.extend(traced);
    let port = reserve_root(&assignment)?;
    // Any other command may have entered a container, which has devices and cores of its own.
    let is_login = is_local || env::var_os("SSH_CONNECTION").is_some();
    let machine = is_login.then(|| format!("{} {}", host_identity(), host_name()));
    link.sender
        .send(Event::Ready { root: port.as_ref().map(|port| port.root().to_string()), machine });

    let Some(Request::Start { root, neighbours }) = link.receiver.blocking_recv() else {
        return Ok(());
    };
    super::runtime()?.block_on(async {
        let lifelines = Lifelines::listen(&assignment.job, &root, &link.sender)?;
        let secret = assignment.job.env.iter().rfind(|(name, _)| name.0 == "RANKWIRE_SECRET");
        let _announced = os::jobs::announce(LocalJob {
            root: root.clone(),
            secret: secret.map(|(_, secret)| secret.0.to_string_lossy().into()),
            directory: env::current_dir().unwrap_or_default(),
        });
        assignment.job.env.push(("RANKWIRE_ROOT".into(), root.into()));
        assignment.job.env.push(("RANKWIRE_LAUNCHER".into(), lifelines.socket_name().into()));
        let spawner = Spawner::new(assignment, &topology, neighbours)?;
        let mut event_loop = EventLoop::new(spawner, lifelines, link.sender.clone());
        let result = event_loop.run(&mut link.receiver).await;
        process_tree::kill_children(&HashSet::new())?;
        result
    })?;
    trace.map_or(Ok(()), |trace| trace.send(link))
}

/// MPICH's `ifhn` is a name of the interface's address. Any other is taken for the interface's own.
fn resolve(interface: &str) -> String {
    let addresses = (interface, 0).to_socket_addrs().into_iter().flatten();
    let addresses: Vec<_> = addresses.map(|address| address.ip().to_string()).collect();
    if addresses.is_empty() { interface.to_owned() } else { addresses.join(",") }
}

/// On rank 0's host, by the settings that the ranks will have.
fn reserve_root(assignment: &Assignment) -> Result<Option<RootPort>> {
    let variables = assignment.job.variables();
    let reserved =
        assignment.ranks.contains(&0).then(|| RootPort::reserve(&variables, assignment.scope));
    Ok(reserved.transpose()?)
}
