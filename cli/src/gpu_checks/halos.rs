//! Halos on devices, against the cells of one global array.

use anyhow::{Result, ensure};
use rankwire::prelude::*;

use super::rig::{Element, Kind, Memory, Rig, noise, with};

pub async fn exchanges(rig: &Rig) -> Result<()> {
    let mixed = [Kind::Pool, Kind::Host][rig.world.rank() % 2];
    exchange::<u8>(rig, Kind::Offset, [3, 5], 2).await?;
    exchange::<u16>(rig, Kind::Managed, [1, 2], 3).await?;
    exchange::<f32>(rig, mixed, [7, 4], 1).await?;
    exchange::<u128>(rig, Kind::Pool, [2, 4200], 1).await
}

/// On a periodic grid, where each rank has a `block` of the array.
async fn exchange<T: Element>(
    rig: &Rig,
    kind: Kind,
    block: [usize; 2],
    width: usize,
) -> Result<()> {
    let grid = rig.world.grid([0, 0], [true; 2]).await?;
    let (shape, whole) =
        (block.map(|len| len + 2 * width), [0, 1].map(|axis| block[axis] * grid.dims()[axis]));
    let mut halo = grid.halo::<T>(shape, width, Corners::Yes).await?;
    // The second round reuses the packer that the first has made for three fields.
    for seed in 0..2 {
        let (array, mut before, mut after) =
            (noise::<T>(seed, whole[0] * whole[1]), Vec::new(), Vec::new());
        for cell in (0..shape[0] * shape[1]).map(|index| [index / shape[1], index % shape[1]]) {
            let [row, column] = [0, 1].map(|axis| {
                (grid.coords()[axis] * block[axis] + cell[axis] + width * (whole[axis] - 1))
                    % whole[axis]
            });
            let value = array[row * whole[1] + column];
            let is_own = (0..2).all(|axis| (width..width + block[axis]).contains(&cell[axis]));
            before.push(if is_own { value } else { T::zeroed() });
            after.push(value);
        }
        let mut memory = rig.hold(kind, &before)?;
        with!(field in &mut memory => halo.start(&*field)?.finish(field).await)?;
        rig.expect(&memory, &after, (kind, block, seed))?;
        let [before, after] =
            [before, after].map(|it| [it.clone(), vec![T::zeroed(); it.len()], it].concat());
        let (mut memory, len) = (rig.hold(kind, &before)?, before.len() / 3);
        with!(all in &mut memory => {
            #[allow(unused_mut, reason = "only a view on a device needs it")]
            let (first, mut rest) = all.split_at_mut(len);
            let (second, third) = rest.split_at_mut(len);
            let mut fields = [first, second, third];
            halo.start_many(&fields)?.finish_many(&mut fields).await
        })?;
        rig.expect(&memory, &after, ("three fields", kind, block))?;
    }
    Ok(())
}

pub async fn rules(rig: &Rig) -> Result<()> {
    let ((rank, size), stream) = (rig.place(), &rig.stream);
    let mut halo = rig.world.grid([0], [true]).await?.halo::<u32>([3], 1, Corners::No).await?;
    let is_refused = |outcome: rankwire::Result<()>| {
        outcome.is_err_and(|it| it.kind() == ErrorKind::InvalidArgument)
    };
    let mut field = stream.clone_htod(&[0, 99, 0])?;
    drop(halo.start(&field)?);
    ensure!(is_refused(halo.start(&field.slice(..2)).map(drop)), "a short field was taken");
    ensure!(
        is_refused(halo.start(&field)?.finish(&mut [0; 3]).await),
        "the field has moved to the host"
    );

    // What is sent is the field at the start, also if that is then changed and freed.
    let mut own = stream.clone_htod(&[0, rank as u32, 0])?;
    let exchange = halo.start(&own)?;
    stream.memcpy_dtod(&field, &mut own)?;
    drop(own);
    exchange.finish(&mut field).await?;
    let (found, [left, right]) =
        (stream.clone_dtoh(&field)?, [size - 1, 1].map(|step| ((rank + step) % size) as u32));
    stream.synchronize()?;
    ensure!(found == [left, 99, right], "the field is {found:?}");
    Ok(())
}
