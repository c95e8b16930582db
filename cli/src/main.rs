//! The `rankwire` program.

mod bench;
mod command_line;
mod doctor;
#[cfg(feature = "cuda")]
mod gpu;
mod os;
mod output;
mod progress;
mod run;
mod status;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use rankwire_base::text::printable_line;

use crate::os::signals::SIGXFSZ;

const EXAMPLES: &str = "\
Examples:
  rankwire run -n 4 ./program          Start four ranks on this host
  rankwire run -n 4 --example train    Build a Cargo example, and start that
  rankwire bench allreduce             Time allreduce from 8 bytes to 64 MiB
  rankwire doctor -n 4                 Check this host, and every pair of four ranks
  rankwire status                      Show what the ranks of a running job wait for

`rankwire help COMMAND` has more.";

const COMPLETION_EXAMPLES: &str = "\
Examples:
  rankwire completions bash > ~/.local/share/bash-completion/completions/rankwire
  rankwire completions zsh > ~/.zfunc/_rankwire
  rankwire completions fish > ~/.config/fish/completions/rankwire.fish";

/// Launches and measures Rankwire jobs
#[derive(Parser)]
#[command(name = "rankwire", version, propagate_version = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as many ranks, and wait for them
    Run(Box<run::Args>),
    /// Time an operation over a range of sizes, and check its results
    Bench(bench::Args),
    /// Check this host, or every pair of ranks in a job, and say what to mend
    Doctor(doctor::Args),
    /// Show what each rank of a running job waits for, and its links
    Status(status::Args),
    /// Print a script that completes this program's arguments in a shell
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Start and watch this host's ranks on behalf of `run`
    #[command(name = run::agent::SUBCOMMAND, hide = true)]
    Agent(run::agent::Args),
    /// Be one rank of `doctor --gpu`
    #[cfg(feature = "cuda")]
    #[command(name = gpu::SUBCOMMAND, hide = true)]
    GpuRank { round: gpu::Round },
}

fn print_completions(shell: Shell) -> anyhow::Result<ExitCode> {
    // The generators offer hidden commands too, and panic on a closed pipe.
    let (all, mut script) = (Cli::command(), Vec::new());
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let command = clap::Command::new("rankwire").version(env!("CARGO_PKG_VERSION"));
    clap_complete::generate(shell, &mut command.subcommands(shown), "rankwire", &mut script);
    output::print(|out| out.write_all(&script)).map(|_| ExitCode::SUCCESS)
}

/// Exits with 2 for a command line that is wrong. Each further program of a `run` is another command.
fn parse() -> Vec<Command> {
    let lines = command_line::rewrite(Cli::command(), env::args_os()).unwrap_or_else(|message| {
        clap::Error::raw(ErrorKind::UnknownArgument, printable_line(&message) + "\n").exit()
    });
    let parse_line = |(index, line): (usize, Vec<OsString>)| {
        let parsed = Cli::try_parse_from(&line).and_then(|cli| match index {
            0 => Ok(cli),
            _ => run::refuse_flags_of_job(&Cli::command().get_matches_from(&line)).map(|()| cli),
        });
        let refuse = |error: clap::Error| {
            // clap quotes a bad value as it is.
            let shown = line.iter().map(|word| printable_line(&word.to_string_lossy()));
            if line.iter().zip(shown.clone()).any(|(word, shown)| word.to_string_lossy() != shown) {
                Cli::parse_from(shown);
            }
            error.exit()
        };
        parsed.unwrap_or_else(refuse).command
    };
    lines.into_iter().enumerate().map(parse_line).collect()
}

fn main() -> ExitCode {
    os::signals::reset_inherited();
    // A write beyond `ulimit -f` is then an error that says what was written.
    os::signals::outlive([SIGXFSZ]);
    let mut commands = parse();
    let result = match commands.remove(0) {
        Command::Run(args) => {
            let others = commands.into_iter().filter_map(|other| match other {
                Command::Run(other) => Some(*other),
                _ => None,
            });
            run::main(*args, others.collect())
        }
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Status(args) => status::main(args),
        Command::Completions { shell } => print_completions(shell),
        Command::Agent(args) => run::agent::serve(args),
        #[cfg(feature = "cuda")]
        Command::GpuRank { round } => gpu::rank(round),
    };
    result.unwrap_or_else(|error| {
        output::notice(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}
