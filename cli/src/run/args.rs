//! The command line of `rankwire run`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::limits::MAX_RANKS;
use super::{Bind, Job, cargo};

/// The closing section of `--help`.
pub const EXAMPLES: &str = "\
Examples:
  rankwire run -n 4 ./solver --steps 100       Run a program as four ranks
  rankwire run -n 4 --example train            Build a Cargo example, then run it
  rankwire run -n 8 --bin solver -- --fast     The same for a binary, with arguments
  rankwire run -n 4 --label ./solver > log     Mark each line with its rank";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "\
rankwire run [OPTIONS] -n <N> <PROGRAM> [ARG]...
       rankwire run [OPTIONS] -n <N> --example <NAME> [-- <ARG>...]
       rankwire run [OPTIONS] -n <N> --bin <NAME> [-- <ARG>...]")]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    ranks: usize,

    /// Build this Cargo example in release mode, and run it
    #[arg(long, value_name = "NAME", conflicts_with = "bin")]
    example: Option<String>,

    /// Build this Cargo binary in release mode, and run it
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,

    /// Which cores each rank may use
    #[arg(long, value_name = "HOW", value_enum, default_value_t)]
    bind: Bind,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,

    /// Start each line with its rank, also when output is not a terminal
    #[arg(long)]
    label: bool,

    /// Write one timeline of every rank's calls, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// The program and its arguments; with --example or --bin, only the arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["example", "bin"])]
    words: Vec<OsString>,
}

impl Args {
    /// The job that these arguments describe. Builds the program if they name a Cargo target.
    pub fn into_job(self) -> Result<Job> {
        let mut words = self.words.into_iter();
        let program = match (&self.example, &self.bin) {
            (Some(name), _) => cargo::build("example", name)?.into(),
            (_, Some(name)) => cargo::build("bin", name)?.into(),
            (None, None) => words.next().context("name a program to run")?,
        };
        Ok(Job {
            ranks: self.ranks,
            program,
            args: words.collect(),
            bind: self.bind,
            keep_going: self.keep_going,
            labels: self.label,
            trace: self.trace,
        })
    }
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("give a number of ranks from 1 to {MAX_RANKS}"))
}
