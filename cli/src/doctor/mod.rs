//! `rankwire doctor`: what is wrong with this [`host`], or between the ranks of a [`job`].

mod host;
mod job;
mod judge;
mod render;
mod survey;

use std::env;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use rankwire_core::launchers::started_as_rank;

use self::host::Occasion;
use crate::output::print;
use crate::run::{self, Binding, Job, parse_ranks};

const EXAMPLES: &str = "\
Examples:
  rankwire doctor                                        This host's interfaces, limits and transports
  rankwire doctor -n 4                                   All pairs of four ranks on this host
  rankwire doctor --gpu                                  The GPU transport, on this host's devices
  rankwire run -n 16 --hostfile hosts rankwire doctor    All pairs, across hosts
  srun -N 4 rankwire doctor --json > report.json         Likewise under any other launcher

The exit status is 1 if a pair is broken or a setting is not valid. Warnings leave it 0.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Start this many ranks on this host, and check all pairs. A launcher's own number wins
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: Option<usize>,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,

    /// Prove the GPU transport on this host's devices, with 3 ranks unless -n says otherwise
    #[cfg(feature = "cuda")]
    #[arg(long, conflicts_with = "json")]
    gpu: bool,

    /// For the ranks of `-n`, whose own output is a pipe
    #[arg(long, hide = true)]
    to_terminal: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    #[cfg(feature = "cuda")]
    if args.gpu {
        use crate::gpu;
        return if started_as_rank() {
            gpu::rank(gpu::Round::Default)
        } else {
            gpu::main(args.ranks.unwrap_or(3))
        };
    }
    console::set_colors_enabled(args.wants_colour());
    let is_sound = match args.ranks {
        _ if started_as_rank() => take_part(&args)?,
        Some(ranks) => return run::launch(Job::of_this_command(ranks, Binding::default())?),
        None => examine_host(&args, Occasion::Alone)?,
    };
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine_host(args: &Args, occasion: Occasion) -> Result<bool> {
    let host = host::examine(occasion);
    print(|out| match args.json {
        true => render::json::line(out, &host),
        false => render::host(out, &host),
    })?;
    Ok(host.settings_are_valid)
}

/// Only rank 0 fails for a broken pair: a launcher would end it early if another rank did.
fn take_part(args: &Args) -> Result<bool> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let world = job::join().await?;
        let is_sound = if world.size() == 1 {
            examine_host(args, Occasion::InJob)?
        } else if let Some(survey) = job::examine(&world).await? {
            let problems = judge::problems(&survey);
            print(|out| match args.json {
                true => render::json::job(out, &survey, &problems),
                false => render::job(out, &survey, &problems),
            })?;
            judge::is_sound(&problems)
        } else {
            true
        };
        world.close().await?;
        Ok(is_sound)
    })
}

impl Args {
    fn wants_colour(&self) -> bool {
        let is_declined = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|name| name == "dumb");
        !is_declined && (self.to_terminal || io::stdout().is_terminal())
    }
}
