//! `rankwire bench`: times one operation over a range of sizes, and checks its results.

mod args;
mod measure;
mod memory;
mod operation;
mod plot;
mod report;
mod workload;

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use rankwire::{Comm, Min};

pub use self::args::Args;
use self::{
    args::{Device, Runtime},
    memory::{Memory, vector},
    report::Report,
    workload::Workload,
};
use crate::run::{self, Job};

/// Starts the ranks, or if a launcher has started this process, is one of them.
pub fn main(args: Args) -> Result<ExitCode> {
    let sizes = args.sizes()?;
    if !rankwire_core::scheduler::started_as_rank() {
        args.operation.check_ranks(args.ranks)?;
        args.plot.as_deref().map(plot::Plot::at).transpose()?;
        let to_terminal = io::stdout().is_terminal().then(|| "--to-terminal".into());
        return run::launch(Job {
            ranks: args.ranks,
            program: env::current_exe().context("cannot find this program's own file")?.into(),
            args: env::args_os().skip(1).chain(to_terminal).collect(),
            bind: args.bind,
            keep_going: false,
            labels: false,
            trace: None,
        });
    }
    let mut runtime = match args.runtime {
        Runtime::MultiThread => tokio::runtime::Builder::new_multi_thread(),
        Runtime::CurrentThread => tokio::runtime::Builder::new_current_thread(),
    };
    runtime.enable_all().build()?.block_on(async {
        let world = rankwire::init().await?;
        args.operation.check_ranks(world.size())?;
        let wrong = match args.device {
            Device::Host if args.buffer => {
                sweep(&world, &args, &sizes, |len| Ok(world.alloc(len)?)).await?
            }
            Device::Host => sweep(&world, &args, &sizes, vector).await?,
            #[cfg(feature = "cuda")]
            Device::Cuda => {
                sweep(&world, &args, &sizes, memory::cuda::allocator(&world).await?).await?
            }
        };
        world.close().await?;
        if wrong > 0 {
            bail!("{wrong} elements of the results were wrong");
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Returns how many elements were wrong, on all ranks together.
async fn sweep<B: Memory>(
    world: &Comm,
    args: &Args,
    sizes: &[usize],
    allocate: impl Fn(usize) -> Result<B>,
) -> Result<u64> {
    let mut report =
        (world.rank() == 0).then(|| Report::start(args, world.size(), sizes.len())).transpose()?;
    let mut wrong = 0;
    for &bytes in sizes {
        let mut workload = Workload::new(world, args.operation, bytes, &allocate)?;
        let row = measure::measure(world, &mut workload).await?;
        wrong += row.wrong;
        let is_wanted = report.as_mut().map_or(Ok(true), |report| report.add(row))?;
        if world.allreduce_value(u8::from(is_wanted), Min).await? == 0 {
            break;
        }
    }
    report.map(Report::finish).transpose()?;
    Ok(wrong)
}
