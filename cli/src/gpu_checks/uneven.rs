//! The collectives with counts.

use anyhow::Result;
use rankwire::prelude::*;

use super::rig::{Kind, Memory, Rig, call, noise, same, with};

/// Makes each call on blocks of up to twice `len`, with this rank's source and destination of these kinds.
pub async fn every_call(rig: &Rig, [from, to]: [Kind; 2], len: usize, root: usize) -> Result<()> {
    let ((rank, size), world) = (rig.place(), &rig.world);
    let part = |sender: usize, receiver: usize| {
        noise::<u32>(sender * size + receiver, (sender + 2 * receiver + 1) % 3 * len)
    };
    let sent_by = |sender| Vec::from_iter((0..size).map(|receiver| part(sender, receiver)));
    let sent_to = |receiver| Vec::from_iter((0..size).map(|sender| part(sender, receiver)));
    let counts = |blocks: Vec<Vec<u32>>| Vec::from_iter(blocks.iter().map(Vec::len));
    let ([outgoing, incoming], [dealt, gathered]) =
        ([sent_by(rank), sent_to(rank)].map(counts), [sent_by(root), sent_to(root)].map(counts));
    let on_root = |all: Vec<Vec<u32>>| if rank == root { all.concat() } else { vec![0] };
    let cases = [
        ("alltoallv_into", sent_by(rank).concat(), sent_to(rank).concat()),
        ("allgatherv_into", part(rank, root), sent_to(root).concat()),
        ("gatherv_into", part(rank, root), on_root(sent_to(root))),
        ("scatterv_into", on_root(sent_by(root)), part(root, rank)),
        (
            "reduce_scatterv",
            sent_by(root).concat().iter().map(|it| it.wrapping_mul(rank as u32 + 1)).collect(),
            part(root, rank).iter().map(|it| it.wrapping_mul((1..=size as u32).sum())).collect(),
        ),
    ];
    for (name, input, expected) in cases {
        let (src, mut dst) = (rig.hold(from, &input)?, rig.hold(to, &vec![0; expected.len()])?);
        with!(src in &src => with!(dst in &mut dst => match name {
            "alltoallv_into" => world.alltoallv_into(src, &outgoing, dst, &incoming).await,
            "allgatherv_into" => world.allgatherv_into(src, dst, &gathered).await,
            "gatherv_into" => world.gatherv_into(src, dst, &gathered, root).await,
            "scatterv_into" => world.scatterv_into(src, &dealt, dst, root).await,
            _ => world.reduce_scatterv(src, dst, &dealt, WrappingSum).await,
        }))?;
        rig.expect(&dst, &expected, (name, from, to, len, root))?;
    }
    let whole = noise::<u32>(len, size * len);
    let mut buf = rig.hold(
        to,
        &[&vec![0; rank * len][..], &whole[rank * len..][..len], &vec![0; (size - rank - 1) * len]]
            .concat(),
    )?;
    with!(buf in &mut buf => world.allgather_in_place(buf).await)?;
    rig.expect(&buf, &whole, ("allgather_in_place", to, len))
}

pub async fn on_devices(rig: &Rig) -> Result<()> {
    let ((rank, size), world, stream) = (rig.place(), &rig.world, &rig.stream);
    let mixed = [[Kind::Pool, Kind::Host], [Kind::Host; 2], [Kind::Host, Kind::Pool]][rank % 3];
    for (index, len) in [0, 3, rig.longest.min(40_001)].into_iter().enumerate() {
        every_call(rig, [Kind::Offset; 2], len, index % size).await?;
        every_call(rig, mixed, len, (index + 1) % size).await?;
    }
    let src = stream.clone_htod(&vec![rank as u32; rank * size])?;
    let dst = stream.alloc_zeros::<u32>((0..size).sum())?;
    let (_, dst) =
        world.start_alltoallv_into(src, &vec![rank; size], dst, &Vec::from_iter(0..size)).await?;
    let expected = Vec::from_iter((0..size).flat_map(|from| vec![from as u32; from]));
    same(&stream.clone_dtoh(&dst)?, &expected, "a started call")?;

    let ((tx, rx), previous) = (world.channel::<[u32]>("posted")?, (rank + size - 1) % size);
    let posted = rx.start_recv(previous, stream.alloc_zeros::<u32>(9001)?);
    tx.send((rank + 1) % size, &stream.clone_htod(&noise(rank, 9000))?).await?;
    let (buffer, len) = posted.await?;
    same(&stream.clone_dtoh(&buffer)?[..len], &noise(previous, 9000), "a posted receive")?;

    let mut buf = rig.hold(Kind::Pool, &[[1.0f32, rank as f32, -2.0]; 333])?;
    let sums = [size, (0..size).sum()].map(|it| it as f32);
    for (rig, factor) in [(rig, 1.0), (&rig.enqueueing(), size as f32)] {
        with!(buf in &mut buf => call!(rig.allreduce(buf, Sum)))?;
        let expected = [sums[0], sums[1], -2.0 * sums[0]].map(|it| it * factor);
        rig.expect(&buf, &[expected; 333], "arrays of numbers")?;
    }
    Ok(())
}
