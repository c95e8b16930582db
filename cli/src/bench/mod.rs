//! `rankwire bench`: times one operation over a range of sizes, and checks its results.

mod args;
mod element;
mod measure;
mod memory;
mod operation;
mod plot;
mod report;
mod row;
mod workload;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};
use rankwire::{Comm, Min};

pub use self::args::Args;
use self::{
    args::{Device, Runtime},
    element::Datatype,
    report::Report,
    workload::{Moving, Plan, Reducing, Workload},
};
use crate::run::{self, Job};

/// Where the buffers lie.
enum Storage {
    Vec,
    Buffer,
    #[cfg(feature = "cuda")]
    Cuda(std::sync::Arc<rankwire::cuda::cudarc::driver::CudaStream>),
}

/// Starts the ranks, or if a launcher has started this process, is one of them.
pub fn main(args: Args) -> Result<ExitCode> {
    let sizes = args.sizes()?;
    if !rankwire_core::launchers::started_as_rank() {
        let ranks = args.ranks.unwrap_or(2);
        args.cases(ranks)?;
        args.plot.as_deref().map(plot::Plot::at).transpose()?;
        return run::launch(Job::of_this_command(ranks, args.cores.binding()?)?);
    }
    let mut runtime = match args.runtime {
        Runtime::MultiThread => tokio::runtime::Builder::new_multi_thread(),
        Runtime::CurrentThread => tokio::runtime::Builder::new_current_thread(),
    };
    runtime.enable_all().build()?.block_on(async {
        let world = rankwire::init().await?;
        let (size, ranks) = (world.size(), args.ranks.unwrap_or(world.size()));
        ensure!(
            ranks == size,
            "-n {ranks} asks for that many ranks, and the launcher has started {size}: leave it out. \
             The number of timed calls is --iters"
        );
        let wrong = sweep(&world, &args, &sizes).await?;
        world.close().await?;
        if wrong > 0 {
            bail!("{wrong} elements of the results were wrong");
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Returns how many elements were wrong, on all ranks together.
async fn sweep(world: &Comm, args: &Args, sizes: &[usize]) -> Result<u64> {
    let cases = args.cases(world.size())?;
    let storage = match args.device {
        Device::Host if args.buffer => Storage::Buffer,
        Device::Host => Storage::Vec,
        #[cfg(feature = "cuda")]
        Device::Cuda => Storage::Cuda(memory::cuda::stream(world).await?),
    };
    let start = || Report::start(args, world.size(), cases.len() * sizes.len());
    let (mut report, mut wrong) = ((world.rank() == 0).then(start).transpose()?, 0);
    for (case, bytes) in
        cases.iter().flat_map(|&case| sizes.iter().map(move |&bytes| (case, bytes)))
    {
        let plan = Plan::new(case, bytes, world);
        let mut workload = prepare(world, plan, &storage)?;
        let row = measure::measure(world, args, plan, &mut *workload).await?;
        wrong += row.wrong;
        let is_wanted = report.as_mut().map_or(Ok(true), |report| report.add(row))?;
        if world.allreduce_value(u8::from(is_wanted), Min).await? == 0 {
            break;
        }
    }
    report.map(Report::finish).transpose()?;
    Ok(wrong)
}

fn prepare(world: &Comm, plan: Plan, storage: &Storage) -> Result<Box<dyn Workload>> {
    macro_rules! of {
        ($workload:ident, $type:ty) => {
            match storage {
                Storage::Vec => $workload::boxed(world, plan, memory::vector::<$type>),
                Storage::Buffer => {
                    $workload::boxed(world, plan, |len| Ok(world.alloc::<$type>(len)?))
                }
                #[cfg(feature = "cuda")]
                Storage::Cuda(stream) => {
                    $workload::boxed(world, plan, |len| memory::cuda::slice::<$type>(stream, len))
                }
            }
        };
    }
    match plan.case.datatype {
        _ if plan.case.redop.is_none() => of!(Moving, u8),
        Datatype::Int8 => of!(Reducing, i8),
        Datatype::Uint8 => of!(Reducing, u8),
        Datatype::Int32 => of!(Reducing, i32),
        Datatype::Uint32 => of!(Reducing, u32),
        Datatype::Int64 => of!(Reducing, i64),
        Datatype::Uint64 => of!(Reducing, u64),
        Datatype::Half => of!(Reducing, f16),
        Datatype::Bfloat16 => of!(Reducing, bf16),
        Datatype::Float => of!(Reducing, f32),
        Datatype::Double => of!(Reducing, f64),
    }
}
