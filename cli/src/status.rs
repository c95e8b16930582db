//! `rankwire status`: what each rank of a running job is doing.

use std::{
    collections::BTreeMap,
    env,
    fmt::Write as _,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Result, bail};
use rankwire_core::{
    engine::survey::{Sighting, Survey},
    join::observe,
    settings::Variables,
};

use crate::os;

const EXAMPLES: &str = "\
Examples:
  rankwire status                       The one job that you have running on this host
  rankwire status --root node1:29500    Another job, with its secret in RANKWIRE_SECRET or the per-user file";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where rank 0 listens [default: RANKWIRE_ROOT, or that of your one job on this host]
    #[arg(long, value_name = "HOST:PORT")]
    root: Option<String>,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let survey = runtime.block_on(observe(&locate(args.root)?))?;
    let text = if args.json { serde_json::to_string(&survey)? } else { render(&survey) };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// The job's address and secret. `rankwire run` gives those only to its ranks, whose owner may read them.
fn locate(root: Option<String>) -> Result<Variables> {
    let mut jobs = BTreeMap::new();
    for [root, secret] in os::environments::own_environments(["RANKWIRE_ROOT", "RANKWIRE_SECRET"]) {
        jobs.extend(root.map(|root| (root, secret)));
    }
    let root = match root.or_else(|| env::var("RANKWIRE_ROOT").ok()) {
        Some(root) => root,
        None => match &jobs.keys().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => bail!("you have no job running on this host; name another with --root HOST:PORT"),
            [only] => only.to_string(),
            several => bail!(
                "you have several jobs running here; choose with --root: {}",
                several.join(", ")
            ),
        },
    };
    let mut variables = Variables::default();
    if let Some(secret) = env::var("RANKWIRE_SECRET").ok().or_else(|| jobs.remove(&root)?) {
        variables.set("SECRET", secret);
    }
    variables.set("ROOT", root);
    Ok(variables)
}

fn render(survey: &Survey) -> String {
    let mut text = String::new();
    for (rank, sighting) in survey.ranks.iter().enumerate() {
        text.extend(survey.lines_of(rank).into_iter().map(|line| line + "\n"));
        let Sighting::Running(report) = sighting else { continue };
        for peer in &report.peers {
            let _ = writeln!(
                text,
                "    rank {} over {}: {} bytes sent, {} read in place",
                peer.rank, peer.transport, peer.bytes_sent, peer.bytes_read
            );
        }
    }
    text + &survey.conclusion()
}
