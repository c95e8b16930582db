//! `rankwire status`: what each rank of a running job is doing.

mod locate;
mod render;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use rankwire_core::bootstrap::observe;

const EXAMPLES: &str = "\
Examples:
  rankwire status                       Your job on this host; of several, the one in this directory
  rankwire status --root node1:29500    Another job, with its secret in RANKWIRE_SECRET or the per-user file";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where rank 0 listens [default: RANKWIRE_ROOT, or that of your job on this host]
    #[arg(long, value_name = "HOST:PORT")]
    root: Option<String>,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let survey = runtime.block_on(observe(&locate::job(args.root)?))?;
    let text = if args.json { render::json(&survey).to_string() } else { render::text(&survey) };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
