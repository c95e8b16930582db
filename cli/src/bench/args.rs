//! The command line of `rankwire bench`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rankwire_base::settings::parse_bytes;

use super::element::{Datatype, Redop};
use super::operation::Operation;
use super::workload::Case;
use crate::run::{Cores, parse_ranks};

const EXAMPLES: &str = "\
Examples:
  rankwire bench allreduce                          Two ranks, 8 bytes to 64 MiB
  rankwire bench step -n 4 -b 1M -e 64M --buffer    A training step on shared buffers
  rankwire bench allreduce --device cuda            On GPUs
  rankwire bench alltoall -n 4 --plot alltoall.svg  With a plot
  rankwire bench reduce -o max -d half -r 1 -w 5 --iters 20
  RANKWIRE_TRANSPORTS=tcp rankwire bench pingpong -b 8 -e 8 --json

Under a launcher, such as `rankwire run`, srun or mpirun, it is one rank of that job and starts none.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to time
    #[arg(value_enum, value_name = "OP")]
    pub operation: Operation,

    /// How many ranks to start [default: 2, or as many as the launcher has]
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,

    /// The first size: a rank's largest buffer, in bytes or with K, M or G
    #[arg(short = 'b', long = "minbytes", value_name = "MIN", value_parser = parse_size)]
    min: Option<usize>,

    /// The last size [default: from 8 to 64M]
    #[arg(short = 'e', long = "maxbytes", value_name = "MAX", value_parser = parse_size)]
    max: Option<usize>,

    /// By how much each size exceeds the one before
    #[arg(short = 'f', long = "stepfactor", value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
    factor: f64,

    /// The operator: sum, prod, min, max, avg, or all
    #[arg(short = 'o', long, value_name = "OPERATOR", default_value = "sum", value_parser = parse_choice::<Redop>)]
    op: Choice<Redop>,

    /// The type: int8, uint8, int32, uint32, int64, uint64, half, bfloat16, float, double, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = parse_choice::<Datatype>)]
    datatype: Choice<Datatype>,

    /// The root, or all
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", allow_negative_numbers = true, value_parser = parse_root)]
    root: Choice<usize>,

    /// How many calls go untimed at each size
    #[arg(
        short = 'w',
        long = "warmup_iters",
        alias = "warmup-iters",
        value_name = "N",
        default_value = "6"
    )]
    pub warmup_iters: u32,

    /// How many calls are timed at each size, as -n of nccl-tests [default: nine batches of 20 ms]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub iters: Option<u32>,

    /// Use a `Buffer`, which peers read in place, instead of a `Vec`
    #[arg(long, conflicts_with = "device")]
    pub buffer: bool,

    /// Where the buffers lie
    #[arg(long, value_enum, default_value = "host")]
    pub device: Device,

    /// The tokio runtime of each rank
    #[arg(long, value_enum, default_value = "multi-thread")]
    pub runtime: Runtime,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub json: bool,

    /// Also draw the time and the bandwidth against the size
    #[arg(long, value_name = "FILE.svg", value_parser = parse_plot)]
    pub plot: Option<PathBuf>,

    /// For the ranks of `-n`, whose own output is a pipe
    #[arg(long, hide = true)]
    pub to_terminal: bool,

    #[command(flatten)]
    pub cores: Cores,
}

/// One value, or with `None` each in turn.
#[derive(Clone, Copy)]
struct Choice<T>(Option<T>);

impl<T> Choice<T> {
    /// `None` alone if the choice does not apply.
    fn among(self, applies: bool, all: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
        match self.0 {
            _ if !applies => vec![None],
            None => all.into_iter().map(Some).collect(),
            one => vec![one],
        }
    }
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

    /// Each combination of type, operator and root, in a job of `ranks`.
    pub fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        let operation = self.operation;
        operation.check_ranks(ranks)?;
        let root = self.root.0.unwrap_or(0);
        ensure!(root < ranks, "-r {root} is not a rank: give one from 0 to {}", ranks - 1);
        let mut cases = Vec::new();
        let all = Datatype::value_variants().iter().copied();
        for datatype in all.filter(|&it| self.datatype.0.is_none_or(|chosen| chosen == it)) {
            let mut redops = self.op.among(operation.reduces(), Redop::value_variants().to_vec());
            redops.retain(|&redop| redop != Some(Redop::Avg) || datatype.is_float());
            for redop in redops {
                let roots = self.root.among(operation.has_root(), 0..ranks);
                cases.extend(roots.into_iter().map(|root| Case {
                    operation,
                    datatype,
                    redop,
                    root,
                }));
            }
        }
        ensure!(
            !cases.is_empty(),
            "-o avg applies to floats: give -d half, bfloat16, float or double"
        );
        ensure!(
            cases.len() == 1 || self.plot.is_none(),
            "--plot draws one type, operator and root: leave out `all`"
        );
        Ok(cases)
    }

    pub fn sizes(&self) -> Result<Vec<usize>> {
        if self.operation == Operation::Barrier {
            return Ok(vec![0]);
        }
        let min = self.min.unwrap_or(self.max.unwrap_or(8).min(8));
        let max = self.max.unwrap_or(min.max(64 << 20));
        ensure!(min <= max, "-b {min} is above -e {max}: give the smaller size first");
        let width = self.datatype.0.map_or(1, |it| it.layout().1);
        let next = |&size: &usize| Some(((size as f64 * self.factor) as usize).max(size + width));
        Ok(std::iter::successors(Some(min), next).take_while(|&size| size <= max).collect())
    }
}

fn parse_choice<T: ValueEnum>(text: &str) -> Result<Choice<T>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Choice(None));
    }
    T::from_str(text, true).map(|one| Choice(Some(one))).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("give {}or all", String::from_iter(values.map(|it| format!("{}, ", it.get_name()))))
    })
}

fn parse_root(text: &str) -> Result<Choice<usize>, String> {
    match text {
        "all" | "-1" => Ok(Choice(None)),
        _ => text.parse().map(|root| Choice(Some(root))).map_err(|_| "give a rank, or all".into()),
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
