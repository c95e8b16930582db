//! The command line of `rankwire run`.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, mem};

use anyhow::{Context, Result, ensure};
use clap::parser::ValueSource;
use rankwire_base::settings::{MOST_RANKS, parse_duration, parse_time};

use super::hosts::{self, Address, Entry, Host, MAX_RANKS, Sharing};
use super::job::{GRACE, Job, Program, Variable, Wrapper};
use super::placement::Placement;
use super::ssh::Ssh;
use super::wire::Text;
use super::{cargo, dry_run, launch_on};
use crate::os;

/// The closing section of `--help`.
const EXAMPLES: &str = "\
Examples:
  rankwire run -n 4 ./solver --steps 100       Run a program as four ranks
  rankwire run -n 4 --example train            Build a Cargo example, then run it
  rankwire run -n 8 --bin solver -- --fast     The same for a binary, with arguments
  rankwire run -n 4 --label ./solver > log     Mark each line with its rank
  rankwire run --hosts a:4,b:4 ./solver        Four ranks on each of two hosts, over ssh
  rankwire run -n 1 ./ocean : -n 2 ./air       Two programs in one job
  rankwire run -n 2 --cores-per-rank 8 ./fft   Eight cores for each rank's threads
  rankwire run -n 4 --wrap 2=gdb --stdin 2 ./solver

mpirun's spellings work too: -np, -hostfile, -machinefile, -host, -ppn, -wdir, -genv and others.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "\
rankwire run [OPTIONS] -n <N> <PROGRAM> [ARG]... [: -n <N> <PROGRAM> [ARG]...]...
       rankwire run [OPTIONS] -n <N> --example <NAME> [-- <ARG>...]
       rankwire run [OPTIONS] -n <N> --bin <NAME> [-- <ARG>...]
       rankwire run [OPTIONS] [-n <N>] --hostfile <FILE> <PROGRAM> [ARG]...")]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    program: ProgramArgs,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Replace up to N lost ranks by newcomers, which the program lets in with `grow`; implies --keep-going
    #[arg(long, value_name = "N")]
    respawn: Option<usize>,

    /// How long ranks get to end after a signal, and what they leave running gets to finish [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    grace: Option<Duration>,

    /// End the job after this long, with the status 124
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Print each rank's host and cores, and start nothing
    #[arg(long)]
    dry_run: bool,

    /// Start each line with its rank, also when output is not a terminal
    #[arg(short = 'l', long, aliases = ["tag-output", "prepend-rank"])]
    label: bool,

    /// Also keep each rank's output in FOLDER/rankR.out and FOLDER/rankR.err
    #[arg(long, value_name = "FOLDER", help_heading = "Debugging")]
    output_dir: Option<PathBuf>,

    /// Run these ranks under a command, as in 2=gdb or "0,4-7=valgrind -q" or all=strace
    #[arg(long, value_name = "RANK=COMMAND", value_parser = parse_wrapper, help_heading = "Debugging")]
    wrap: Vec<Wrapper>,

    /// The rank that reads standard input, or `none` [default: 0]
    #[arg(long, value_name = "RANK", value_parser = parse_reader, help_heading = "Debugging")]
    stdin: Option<Reader>,

    /// Write one timeline of every rank's calls, for ui.perfetto.dev
    #[arg(long, value_name = "FILE", help_heading = "Debugging")]
    trace: Option<PathBuf>,

    /// The command that reaches a host, such as "ssh -p 2222"
    #[arg(long, value_name = "COMMAND", default_value = "ssh", help_heading = "Other hosts")]
    ssh: String,

    /// The rankwire program on the hosts [default: at the same path as here, else in PATH]
    #[arg(long, value_name = "PATH", help_heading = "Other hosts")]
    remote_rankwire: Option<String>,

    /// Print each rank's cores as it starts
    #[arg(long, help_heading = "Placement")]
    report_bindings: bool,

    /// Open MPI asks root for this. Rankwire does not
    #[arg(long, hide = true)]
    allow_run_as_root: bool,

    #[command(flatten)]
    placement: Placement,
}

/// What each program of a job has of its own.
#[derive(clap::Args)]
#[group(skip)]
struct ProgramArgs {
    /// How many ranks to start [default with hosts: one for each slot]
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = parse_job_size, allow_negative_numbers = true)]
    #[arg(required_unless_present_any = ["hostfile", "hosts", "ppn", "map_by"])]
    ranks: Option<usize>,

    /// Build this Cargo example in release mode, and run it
    #[arg(long, value_name = "NAME", conflicts_with = "bin")]
    example: Option<String>,

    /// Build this Cargo binary in release mode, and run it
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,

    /// Give the ranks this variable, with your value or with VALUE
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    exports: Vec<OsString>,

    /// Hydra's `-env`, which is for one program
    #[arg(long, hide = true)]
    env: Vec<OsString>,

    /// Hydra's `-genv`, which is for all
    #[arg(long, hide = true)]
    genv: Vec<OsString>,

    /// Run the program in this directory
    #[arg(long, alias = "wd", value_name = "FOLDER")]
    wdir: Option<OsString>,

    /// Run on the hosts in this file: one on each line, as HOST, HOST:SLOTS or HOST slots=SLOTS
    #[arg(
        short = 'f',
        long,
        alias = "machinefile",
        value_name = "FILE",
        conflicts_with = "hosts",
        help_heading = "Other hosts"
    )]
    hostfile: Option<PathBuf>,

    /// Run on these hosts, such as a:4,b:4 or n[01-04]
    #[arg(
        short = 'H',
        long,
        alias = "host",
        value_name = "LIST",
        allow_hyphen_values = true,
        help_heading = "Other hosts"
    )]
    hosts: Vec<String>,

    /// The program and its arguments; with --example or --bin, only the arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["example", "bin", "dry_run"])]
    words: Vec<OsString>,
}

#[derive(Clone)]
struct Reader(Option<usize>);

/// Fails if the `matches` of a program after `:` hold a flag that is the whole job's.
pub fn refuse_flags_of_job(matches: &clap::ArgMatches) -> Result<(), clap::Error> {
    let own = <ProgramArgs as clap::Args>::augment_args(clap::Command::new("program"));
    let Some((_, given)) = matches.subcommand() else { return Ok(()) };
    let is_of_job = |id: &&clap::Id| {
        given.value_source(id.as_str()) == Some(ValueSource::CommandLine)
            && own.get_arguments().all(|flag| flag.get_id() != *id)
    };
    given.ids().find(is_of_job).map_or(Ok(()), |id| {
        let flag = id.as_str().replace('_', "-");
        let message =
            format!("--{flag} holds for the whole job: give it before the first program\n");
        Err(clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message))
    })
}

/// Carries out `rankwire run`. `others` are the programs after each `:`.
pub fn main(args: Args, others: Vec<Args>) -> Result<ExitCode> {
    let (sharing, binding) = args.placement.resolve()?;
    let mut parts: Vec<_> =
        [args.program].into_iter().chain(others.into_iter().map(|other| other.program)).collect();
    let (hosts, ranks) = place(&parts, sharing)?;
    let size = ranks.last().map_or(0, |ranks| ranks.end);
    let input_rank = args.stdin.as_ref().map_or(Some(0), |reader| reader.0);
    let prompts = |wrapper: &Wrapper| args.stdin.is_some() || wrapper.is_debugger();
    let prompting_rank =
        input_rank.filter(|&rank| Wrapper::of(&args.wrap, rank).is_some_and(prompts));
    let wrapped =
        args.wrap.iter().flat_map(|wrapper| &wrapper.ranks).filter(|ranks| ranks.end != usize::MAX);
    for (flag, rank) in wrapped
        .map(|ranks| ("--wrap", ranks.end - 1))
        .chain(input_rank.map(|rank| ("--stdin", rank)))
    {
        ensure!(
            rank < size,
            "{flag} names rank {rank}, and the job has the ranks 0 to {}",
            size - 1
        );
    }
    // The first program's `-x` is the whole job's, as for Open MPI.
    let mut common = mem::take(&mut parts[0].exports);
    common.extend(parts.iter().flat_map(|part| part.genv.clone()));
    if let [only] = &mut parts[..] {
        common.append(&mut only.env);
    }
    let env = variables(&common)?;
    let ssh = Ssh::new(&args.ssh, args.remote_rankwire.as_deref())?;
    if args.dry_run {
        return dry_run::print(&hosts, binding);
    }
    let programs = parts.into_iter().zip(ranks).map(|(part, ranks)| part.into_program(ranks));
    let job = Job {
        programs: programs.collect::<Result<_>>()?,
        wrappers: args.wrap,
        env,
        binding,
        reports_bindings: args.report_bindings,
        keep_going: args.keep_going || args.respawn.is_some(),
        respawns: args.respawn.unwrap_or(0),
        labels: args.label,
        trace: args.trace,
        output_dir: args.output_dir,
        input_rank,
        prompting_rank,
        grace: args.grace.unwrap_or(GRACE),
        timeout: args.timeout,
    };
    launch_on(job, hosts, Some(&ssh))
}

/// The hosts, and each program's ranks. A program that names no hosts shares those of the first.
fn place(parts: &[ProgramArgs], sharing: Sharing) -> Result<(Vec<Host>, Vec<Range<usize>>)> {
    let mut named = parts.iter().map(ProgramArgs::entries).collect::<Result<Vec<_>>>()?;
    let local = || vec![Entry { address: Address::local(), ..Entry::default() }];
    let has_hosts = named[0].is_some();
    let common = named[0].take().unwrap_or_else(local);
    let sharers: Vec<_> = parts.iter().zip(&named).filter(|(_, own)| own.is_none()).collect();
    let count: Option<usize> = sharers.iter().map(|(part, _)| part.ranks).sum();
    ensure!(
        count.is_some() || sharers.len() == 1 && (has_hosts || sharing.per_host.is_some()),
        "give each program its number of ranks with -n"
    );
    let mut taken = hosts::place(&common, count, sharing)?;
    let mut shared = taken.clone().into_iter();
    let (mut by_rank, mut ranks) = (Vec::new(), Vec::new());
    for (part, own) in parts.iter().zip(named) {
        let first = by_rank.len();
        match own {
            Some(own) => {
                // Hosts that another program has filled are used again only if the rest will not do.
                let free = hosts::vacancies(&own, &taken).filter(|_| part.ranks.is_some());
                let beside = free.map(|free| {
                    hosts::place(&free, part.ranks, Sharing { oversubscribes: false, ..sharing })
                });
                let placed = beside
                    .and_then(Result::ok)
                    .map_or_else(|| hosts::place(&own, part.ranks, sharing), Ok)?;
                taken.extend(placed.iter().cloned());
                by_rank.extend(placed);
            }
            None => by_rank.extend(shared.by_ref().take(part.ranks.unwrap_or(usize::MAX))),
        }
        ranks.push(first..by_rank.len());
    }
    Ok((hosts::gather(by_rank)?, ranks))
}

impl ProgramArgs {
    fn entries(&self) -> Result<Option<Vec<Entry>>> {
        let mut entries = match &self.hostfile {
            Some(path) => hosts::read_file(path)?,
            None if self.hosts.is_empty() => return Ok(None),
            None => hosts::read_list(&self.hosts.join(","))?,
        };
        hosts::mark_this_machine(&mut entries);
        Ok(Some(entries))
    }

    /// Builds the program if it is a Cargo target.
    fn into_program(self, ranks: Range<usize>) -> Result<Program> {
        let env = variables(&[self.exports, self.env].concat())?;
        let mut words = self.words.into_iter().map(Text);
        let path = match (&self.example, &self.bin) {
            (Some(name), _) => cargo::build("example", name)?.into(),
            (_, Some(name)) => cargo::build("bin", name)?.into(),
            (None, None) => words.next().context("name a program to run")?,
        };
        Ok(Program { ranks, path, args: words.collect(), env, directory: self.wdir.map(Text) })
    }
}

fn variables(exports: &[OsString]) -> Result<Vec<Variable>> {
    exports.iter().map(|export| variable(export)).collect()
}

/// The name and value that an argument of `-x` stands for.
fn variable(export: &OsStr) -> Result<Variable> {
    let mut parts = export.as_encoded_bytes().splitn(2, |&byte| byte == b'=').map(os::text_of);
    let name = parts.next().unwrap_or_default();
    ensure!(!name.is_empty(), "-x needs a variable's name: write -x NAME or -x NAME=VALUE");
    let value = parts.next().or_else(|| env::var_os(&name)).with_context(|| {
        format!(
            "-x {0}: that variable is not set here; export it, or write -x {0}=VALUE",
            name.display()
        )
    })?;
    Ok((Text(name), Text(value)))
}

fn parse_reader(text: &str) -> Result<Reader, String> {
    match text.parse() {
        _ if text.eq_ignore_ascii_case("none") => Ok(Reader(None)),
        Ok(rank) => Ok(Reader(Some(rank))),
        Err(_) => Err("give one rank, or `none`".into()),
    }
}

fn parse_wrapper(text: &str) -> Result<Wrapper, String> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = first.trim().parse().ok()?..usize::from(last.trim().parse::<u16>().ok()?) + 1;
        Some(range).filter(|range| !range.is_empty())
    };
    let parsed = text.split_once('=').and_then(|(ranks, command)| {
        let ranks =
            ranks.split(',').map(|it| if it == "all" { Some(0..usize::MAX) } else { range(it) });
        let mut words = os::child::split_command(command)?;
        // Without this, gdb takes the program's first argument for a core file.
        let is_gdb = Path::new(words.first()?).file_stem()?.as_encoded_bytes().ends_with(b"gdb");
        if is_gdb && !words.iter().any(|word| word == "--args" || word == "-args") {
            words.push("--args".into());
        }
        Some(Wrapper { ranks: ranks.collect::<Option<_>>()?, words })
    });
    parsed.ok_or_else(|| {
        "write RANK=COMMAND, such as 2=gdb or \"0,1=valgrind -q\", with its quotes closed".into()
    })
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
