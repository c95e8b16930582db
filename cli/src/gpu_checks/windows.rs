//! Windows on a device, and accesses from and to buffers there.

use anyhow::{Result, ensure};
use rankwire::prelude::*;

use super::rig::{Kind, Memory, Rig, noise, same, with};

/// Both sides of a request's length, and of a stage's.
const LENS: [usize; 5] = [1, 1000, 32 << 10, (32 << 10) + 1, (512 << 10) + 1];
const OFFSET: usize = 3;
const COUNTERS: usize = 5;

/// Each rank writes the next one's window and reads it back. All add to the counters of rank 0.
async fn exercise<S: Send + Sync>(rig: &Rig, epoch: &mut Epoch<u32, S>, room: usize) -> Result<()> {
    let (rank, size) = rig.place();
    let next = (rank + 1) % size;
    for len in LENS {
        for kind in [Kind::Host, Kind::Offset] {
            let (message, mut copy) =
                (rig.hold(kind, &noise(rank + len, len))?, rig.hold(kind, &vec![0; len])?);
            with!(src in &message => epoch.put(next, COUNTERS + OFFSET, src).await)?;
            epoch.fence().await?;
            with!(dst in &mut copy => epoch.get(next, COUNTERS + OFFSET, dst).await)?;
            rig.expect(&copy, &noise(rank + len, len), (kind, len))?;
        }
    }
    let ones = rig.stream.clone_htod(&[1; COUNTERS])?;
    epoch.accumulate(0, 0, &ones, Sum).await?;
    epoch.accumulate(0, 0, &[0, 10, 10, 10, 10], Sum).await?;
    let mut seen = epoch.fetch_add(0, 0, 4).await?;
    while let before = epoch.compare_exchange(0, 0, seen, seen + 6).await?
        && before != seen
    {
        seen = before;
    }
    let refusal = epoch.put(next, room - 1, &ones).await.map_err(|error| error.kind());
    ensure!(refusal == Err(ErrorKind::InvalidArgument), "an access out of range gave {refusal:?}");
    Ok(())
}

pub async fn accesses(rig: &Rig) -> Result<()> {
    let ((rank, size), len) = (rig.place(), LENS[LENS.len() - 1]);
    let start = [100; COUNTERS];
    let counters = start.map(|count| count + if rank == 0 { 11 * size as u32 } else { 0 });
    let expected =
        [&counters[..], &[0; OFFSET], &noise((rank + size - 1) % size + len, len)].concat();

    let mut window = rig.world.window_on::<u32>(&rig.stream, expected.len()).await?;
    rig.stream.memcpy_htod(&start, &mut window.local().slice_mut(..COUNTERS))?;
    let mut epoch = window.open().await?;
    exercise(rig, &mut epoch, expected.len()).await?;
    let found = rig.stream.clone_dtoh(&epoch.close().await?.local())?;
    same(&found, &expected, "a window on a device")?;

    let mut window = rig.world.window::<u32>(expected.len()).await?;
    window.local()[..COUNTERS].copy_from_slice(&start);
    let mut epoch = window.open().await?;
    exercise(rig, &mut epoch, expected.len()).await?;
    same(epoch.close().await?.local(), &expected, "a window on the host")
}
