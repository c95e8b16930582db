//! The `rankwire` program.

mod bench;
mod doctor;
#[cfg(feature = "cuda")]
mod gpu;
mod os;
mod run;
mod status;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Launches and measures Rankwire jobs
#[derive(Parser)]
#[command(name = "rankwire", version, after_help = run::EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as many ranks, and wait for them
    Run(run::Args),
    /// Time an operation over a range of sizes, and check its results
    Bench(bench::Args),
    /// Check this host, or every pair of ranks in a job, and say what to mend
    Doctor(doctor::Args),
    /// Show what each rank of a running job waits for, and its links
    Status(status::Args),
    /// Start and watch this host's ranks on behalf of `run`
    #[command(name = run::agent::SUBCOMMAND, hide = true)]
    Agent(run::agent::Args),
    /// Be one rank of `doctor --gpu`
    #[cfg(feature = "cuda")]
    #[command(name = gpu::SUBCOMMAND, hide = true)]
    GpuRank { round: gpu::Round },
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Status(args) => status::main(args),
        Command::Agent(args) => run::agent::serve(args),
        #[cfg(feature = "cuda")]
        Command::GpuRank { round } => gpu::rank(round),
    };
    result.unwrap_or_else(|error| {
        // `eprintln!` would panic on a closed pipe.
        let _ = writeln!(io::stderr(), "rankwire: {error:#}");
        ExitCode::FAILURE
    })
}
