//! Every fixed-length collective.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use rankwire::op::from_fn;
use rankwire::prelude::*;

use super::rig::{Kind, Memory, Rig, call, noise, same, with};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Call {
    Allreduce,
    AllreduceInto,
    AllreduceMany,
    /// With an operator that does not commute.
    AllreduceFromFn,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
}

/// Composes the functions `x * high + low` on 16 bits.
fn compose(first: u32, second: u32) -> u32 {
    let scale = (second >> 16) as u16;
    let (high, low) = ((first >> 16) as u16, first as u16);
    u32::from(high.wrapping_mul(scale) | 1) << 16
        | u32::from(low.wrapping_mul(scale).wrapping_add(second as u16))
}

fn fold(inputs: &[Vec<u32>], len: usize, operator: fn(u32, u32) -> u32) -> Vec<u32> {
    let mut total = inputs.first().cloned().unwrap_or_else(|| vec![0; len]);
    for input in inputs.iter().skip(1) {
        total
            .iter_mut()
            .zip(input)
            .for_each(|(total, &element)| *total = operator(*total, element));
    }
    total
}

/// What `rank` must hold afterwards. `len` is that of a block, where there are blocks.
fn answer(call: Call, inputs: &[Vec<u32>], len: usize, rank: usize, root: usize) -> Vec<u32> {
    let sum = |ranks: usize| fold(&inputs[..ranks], len, u32::wrapping_add);
    let block = |all: &[u32]| all[rank * len..][..len].to_vec();
    match call {
        Call::Reduce if rank != root => inputs[rank].clone(),
        Call::Allreduce | Call::AllreduceInto | Call::AllreduceMany | Call::Reduce => {
            sum(inputs.len())
        }
        Call::AllreduceFromFn => fold(inputs, len, compose),
        Call::ReduceScatter => block(&sum(inputs.len())),
        Call::Scan => sum(rank + 1),
        Call::ExclusiveScan => sum(rank),
        Call::Broadcast => inputs[root].clone(),
        Call::Gather if rank != root => vec![0; len * inputs.len()],
        Call::Allgather | Call::Gather => inputs.concat(),
        Call::Scatter => block(&inputs[root]),
        Call::Alltoall => inputs.iter().flat_map(|input| block(input)).collect(),
    }
}

/// Makes each call on `len` elements, with this rank's source and destination of these kinds.
pub async fn every_call(rig: &Rig, [from, to]: [Kind; 2], len: usize, root: usize) -> Result<()> {
    let (rank, size) = rig.place();
    for &call in Call::value_variants() {
        let scatters = matches!(call, Call::ReduceScatter | Call::Scatter | Call::Alltoall);
        let has_blocks = scatters || matches!(call, Call::Allgather | Call::Gather);
        let len = if has_blocks { len.div_ceil(size) } else { len };
        // An odd scale keeps `compose` associative.
        let input = |rank| {
            noise::<u32>(len + rank, if scatters { len * size } else { len })
                .into_iter()
                .map(|it| it | 1 << 16)
        };
        let inputs: Vec<Vec<_>> = (0..size).map(|rank| input(rank).collect()).collect();
        let (expected, case) =
            (answer(call, &inputs, len, rank, root), (call, from, to, len, root));
        let mut src = rig.hold(from, &inputs[rank])?;
        if !has_blocks && !matches!(call, Call::AllreduceInto) {
            in_place(rig, call, &mut src, root).await?;
            rig.expect(&src, &expected, case)?;
            continue;
        }
        let mut dst = rig.hold(to, &vec![0; expected.len()])?;
        with!(src in &src => with!(dst in &mut dst => match call {
            Call::ReduceScatter => call!(rig.reduce_scatter(src, dst, WrappingSum)),
            Call::Allgather => call!(rig.allgather(src, dst)),
            Call::Gather => call!(rig.gather(src, dst, root)),
            Call::Scatter => call!(rig.scatter(src, dst, root)),
            Call::Alltoall => call!(rig.alltoall(src, dst)),
            _ => call!(rig.allreduce_into(src, dst, WrappingSum)),
        }))?;
        rig.expect(&dst, &expected, case)?;
        rig.expect(&src, &inputs[rank], ("the input of", case))?;
    }
    Ok(())
}

async fn in_place(
    rig: &Rig,
    call: Call,
    memory: &mut Memory<u32>,
    root: usize,
) -> rankwire::Result<()> {
    with!(buf in &mut *memory => match call {
        Call::AllreduceMany => {
            let third = buf.len() / 3;
            let (first, second) = buf.split_at_mut(third);
            call!(rig.allreduce_many(&mut [first, second], WrappingSum))
        }
        Call::AllreduceFromFn => call!(rig.allreduce(buf, from_fn(compose))),
        Call::Reduce => call!(rig.reduce(buf, WrappingSum, root)),
        Call::Scan => call!(rig.scan(buf, WrappingSum)),
        Call::ExclusiveScan => call!(rig.exclusive_scan(buf, WrappingSum)),
        Call::Broadcast => call!(rig.broadcast(buf, root)),
        _ => call!(rig.allreduce(buf, WrappingSum)),
    })
}

pub async fn on_devices(rig: &Rig) -> Result<()> {
    let size = rig.world.size();
    for (index, len) in [0, 1, size + 1, 1001].into_iter().chain(1..size).enumerate() {
        every_call(rig, [Kind::Pool; 2], len, index % size).await?;
    }
    every_call(rig, [Kind::Managed; 2], 1001, 0).await?;
    every_call(rig, [Kind::Offset; 2], rig.longest.min(300_001), 1).await?;
    every_call(rig, [Kind::Pool; 2], rig.longest, size - 1).await
}

pub async fn mixed(rig: &Rig) -> Result<()> {
    use Kind::*;
    let (rank, size) = rig.place();
    for (shift, len) in [0, 5, 1001, 70_001, rig.longest.min(1_500_001)].into_iter().enumerate() {
        for roles in
            [[[Host, Host], [Pool, Pool], [Pool, Pool]], [[Pool, Host], [Host, Pool], [Host, Host]]]
        {
            every_call(rig, roles[(rank + shift) % roles.len()], len, shift % size).await?;
        }
    }
    let (mut buf, group) =
        (rig.hold([Pool, Host][rank % 2], &vec![0u32; 4 + rank])?, rig.world.duplicate().await?);
    let outcome = with!(buf in &mut buf => group.allreduce(buf, WrappingSum).await)
        .map_err(|error| error.kind());
    ensure!(outcome == Err(ErrorKind::Mismatch), "different lengths gave {outcome:?}");
    Ok(rig.world.barrier().await?)
}

pub async fn in_background(rig: &Rig) -> Result<()> {
    let (world, stream, (rank, size)) = (&rig.world, &rig.stream, rig.place());
    let len = 10_007;
    let inputs: Vec<_> = (0..size).map(|rank| noise::<u32>(rank, len * size)).collect();
    let (own, blank) = (|| stream.clone_htod(&inputs[rank]), |len| stream.alloc_zeros::<u32>(len));
    let sums = [own()?, own()?, own()?].map(|slice| world.start_allreduce(slice, WrappingSum));
    let spread = world.start_broadcast(own()?, 1);
    let gathered = world.start_allgather(own()?, blank(len * size * size)?);
    let scattered = world.start_reduce_scatter(own()?, blank(len)?, WrappingSum);
    // Nothing but the progress thread can advance them now.
    while !(scattered.is_done() && gathered.is_done() && spread.is_done()) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let sums = try_join_all(sums).await?.into_iter().map(|sum| (Call::Allreduce, sum));
    let others = [
        (Call::Broadcast, spread.await?),
        (Call::Allgather, gathered.await?.1),
        (Call::ReduceScatter, scattered.await?.1),
    ];
    for (call, slice) in sums.chain(others) {
        same(&stream.clone_dtoh(&slice)?, &answer(call, &inputs, len, rank, 1), call)?;
    }
    Ok(())
}
