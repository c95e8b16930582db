//! The command line of `rankwire run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rankwire_core::settings::MOST_RANKS;

use super::hosts::{self, Host};
use super::limits::MAX_RANKS;
use super::ssh::Ssh;
use super::{Bind, Job, cargo, launch_on};

/// The closing section of `--help`.
const EXAMPLES: &str = "\
Examples:
  rankwire run -n 4 ./solver --steps 100       Run a program as four ranks
  rankwire run -n 4 --example train            Build a Cargo example, then run it
  rankwire run -n 8 --bin solver -- --fast     The same for a binary, with arguments
  rankwire run -n 4 --label ./solver > log     Mark each line with its rank
  rankwire run --hosts a:4,b:4 ./solver        Four ranks on each of two hosts, over ssh";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "\
rankwire run [OPTIONS] -n <N> <PROGRAM> [ARG]...
       rankwire run [OPTIONS] -n <N> --example <NAME> [-- <ARG>...]
       rankwire run [OPTIONS] -n <N> --bin <NAME> [-- <ARG>...]
       rankwire run [OPTIONS] [-n <N>] --hostfile <FILE> <PROGRAM> [ARG]...")]
pub struct Args {
    /// How many ranks to start [default with hosts: one for each slot]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_job_size, allow_negative_numbers = true)]
    #[arg(required_unless_present_any = ["hostfile", "hosts"])]
    ranks: Option<usize>,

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

    /// Give the ranks this variable, with your value or with VALUE
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    exports: Vec<OsString>,

    /// Print each rank's host, and start nothing
    #[arg(long)]
    dry_run: bool,

    /// Run on the hosts in this file: one on each line, as HOST, HOST:SLOTS or HOST slots=SLOTS
    #[arg(long, value_name = "FILE", conflicts_with = "hosts", help_heading = "Other hosts")]
    hostfile: Option<PathBuf>,

    /// Run on these hosts, such as a:4,b:4 or n[01-04]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true, help_heading = "Other hosts")]
    hosts: Option<String>,

    /// The command that reaches a host, such as "ssh -p 2222"
    #[arg(long, value_name = "COMMAND", default_value = "ssh", help_heading = "Other hosts")]
    ssh: String,

    /// The rankwire program on the hosts [default: at the same path as here, else in PATH]
    #[arg(long, value_name = "PATH", help_heading = "Other hosts")]
    remote_rankwire: Option<String>,

    /// The program and its arguments; with --example or --bin, only the arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["example", "bin", "dry_run"])]
    words: Vec<OsString>,
}

/// Carries out `rankwire run`.
pub fn main(args: Args) -> Result<ExitCode> {
    let hosts = match (&args.hostfile, &args.hosts) {
        (Some(path), _) => hosts::place(&hosts::read_file(path)?, args.ranks)?,
        (_, Some(list)) => hosts::place(&hosts::read_list(list)?, args.ranks)?,
        (None, None) => vec![Host::local(args.ranks.context("give a number of ranks with -n")?)],
    };
    let exported = args.exports.iter().map(|export| variable(export)).collect::<Result<_>>()?;
    let ssh = Ssh::new(&args.ssh, args.remote_rankwire.as_deref())?;
    let by_rank = hosts::by_rank(&hosts);
    if args.dry_run {
        let lines =
            by_rank.iter().enumerate().map(|(rank, host)| format!("rank {rank} on {host}\n"));
        return match io::stdout().write_all(lines.collect::<String>().as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        };
    }
    launch_on(args.into_job(by_rank.len())?, hosts, Some(&ssh), exported)
}

/// The name and value that an argument of `-x` stands for.
fn variable(export: &OsStr) -> Result<(OsString, OsString)> {
    let mut parts = export.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    ensure!(!name.is_empty(), "-x needs a variable's name: write -x NAME or -x NAME=VALUE");
    let value =
        parts.next().map(OsString::from).or_else(|| env::var_os(name)).with_context(|| {
            format!(
                "-x {0}: that variable is not set here; export it, or write -x {0}=VALUE",
                name.display()
            )
        })?;
    Ok((name.into(), value))
}

impl Args {
    /// The job that these arguments describe. Builds the program if they name a Cargo target.
    fn into_job(self, ranks: usize) -> Result<Job> {
        let mut words = self.words.into_iter();
        let program = match (&self.example, &self.bin) {
            (Some(name), _) => cargo::build("example", name)?.into(),
            (_, Some(name)) => cargo::build("bin", name)?.into(),
            (None, None) => words.next().context("name a program to run")?,
        };
        Ok(Job {
            ranks,
            program,
            args: words.collect(),
            bind: self.bind,
            keep_going: self.keep_going,
            labels: self.label,
            trace: self.trace,
        })
    }
}

fn parse_job_size(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MOST_RANKS).contains(ranks));
    ranks.ok_or_else(|| {
        format!("give a number of ranks from 1 to {MAX_RANKS}, or to {MOST_RANKS} on several hosts")
    })
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("give a number of ranks from 1 to {MAX_RANKS}"))
}
