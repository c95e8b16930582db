//! The command line of `rankwire bench`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rankwire_core::settings::parse_bytes;

use super::operation::Operation;
use crate::run::{Bind, parse_ranks};

const EXAMPLES: &str = "\
Examples:
  rankwire bench allreduce                          Two ranks, 8 bytes to 64 MiB
  rankwire bench step -n 4 -b 1M -e 64M --buffer    A training step on shared buffers
  rankwire bench allreduce --device cuda            On GPUs
  rankwire bench alltoall -n 4 --plot alltoall.svg  With a plot
  RANKWIRE_TRANSPORTS=tcp rankwire bench pingpong -b 8 -e 8 --json

Under a launcher, such as `rankwire run`, srun or mpirun, it is one rank of that job and starts none.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to time
    #[arg(value_enum, value_name = "OP")]
    pub operation: Operation,

    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", default_value = "2", value_parser = parse_ranks)]
    pub ranks: usize,

    /// The first size: a rank's largest buffer, in bytes or with K, M or G
    #[arg(short = 'b', long = "minbytes", value_name = "MIN", value_parser = parse_size)]
    min: Option<usize>,

    /// The last size [default: from 8 to 64M]
    #[arg(short = 'e', long = "maxbytes", value_name = "MAX", value_parser = parse_size)]
    max: Option<usize>,

    /// By how much each size exceeds the one before
    #[arg(short = 'f', long = "stepfactor", value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
    factor: f64,

    /// Use a `Buffer`, which peers read in place, instead of a `Vec`
    #[arg(long, conflicts_with = "device")]
    pub buffer: bool,

    /// Where the buffers lie
    #[arg(long, value_enum, default_value = "host")]
    pub device: Device,

    /// The tokio runtime of each rank
    #[arg(long, value_enum, default_value = "multi-thread")]
    pub runtime: Runtime,

    /// Which cores each rank may use
    #[arg(long, value_name = "HOW", value_enum, default_value_t)]
    pub bind: Bind,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub json: bool,

    /// Also draw the time and the bandwidth against the size
    #[arg(long, value_name = "FILE.svg", value_parser = parse_plot)]
    pub plot: Option<PathBuf>,

    /// For the ranks of `-n`, whose own output is a pipe
    #[arg(long, hide = true)]
    pub to_terminal: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Runtime {
    /// That of a plain #[tokio::main]
    MultiThread,
    CurrentThread,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Device {
    Host,
    /// The ranks of a host take its CUDA devices in turn
    #[cfg(feature = "cuda")]
    Cuda,
}

impl Args {
    /// The type of the buffers.
    pub fn memory(&self) -> &'static str {
        match self.device {
            Device::Host if self.buffer => "Buffer",
            Device::Host => "Vec",
            #[cfg(feature = "cuda")]
            Device::Cuda => "CudaSlice",
        }
    }

    pub fn sizes(&self) -> Result<Vec<usize>> {
        if self.operation == Operation::Barrier {
            return Ok(vec![0]);
        }
        let min = self.min.unwrap_or(self.max.unwrap_or(8).min(8));
        let max = self.max.unwrap_or(min.max(64 << 20));
        ensure!(min <= max, "-b {min} is above -e {max}: give the smaller size first");
        let next = |&size: &usize| {
            Some(((size as f64 * self.factor) as usize).max(size + size_of::<f32>()))
        };
        Ok(std::iter::successors(Some(min), next).take_while(|&size| size <= max).collect())
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    parse_bytes(text)
        .ok()
        .filter(|&bytes| bytes <= 1 << 40)
        .ok_or_else(|| "give a size up to 1024G, such as 8, 64K or 16M".into())
}

fn parse_plot(text: &str) -> Result<PathBuf, String> {
    let is_svg = |path: &PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg"));
    Some(text.into()).filter(is_svg).ok_or_else(|| "give a name that ends in .svg".into())
}

fn parse_factor(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|factor| (1.01..=1e12).contains(factor))
        .ok_or_else(|| "give a number from 1.01 up".into())
}
