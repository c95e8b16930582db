//! Heat spreading over a plate: `rankwire run -n 4 --example heat -- --output heat.png`.
//!
//! Each rank owns a block of the plate, framed by ghost cells that mirror its neighbours' edges.
//! While those are on their way, it updates the cells that need none.

#![allow(clippy::reversed_empty_ranges, reason = "in `s![1..-1]`, -1 counts from the end")]

mod checkpoints;
mod picture;
#[path = "../support/progress.rs"]
mod progress;

use std::{mem, ops::Range, path::PathBuf};

use clap::{Parser, value_parser};
use ndarray::{Array2, ArrayView2, s};
use rankwire::{Result, prelude::*};

/// The share of a temperature difference that crosses a cell's side per step. Stable up to 0.25.
const DIFFUSION: f64 = 0.2;
/// The row, column and radius of each disc that starts hot, as fractions of the plate's side.
const HOT_DISCS: [[f64; 3]; 3] = [[0.35, 0.4, 0.2], [0.7, 0.7, 0.14], [0.8, 0.25, 0.08]];
const ROW_MAJOR: &str = "a new array is contiguous and row-major";

/// Simulates three hot discs that cool on a square plate with cold edges.
#[derive(Parser)]
struct Args {
    /// Cells along each side of the plate
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u16).range(1..=16384))]
    cells: u16,
    /// Time steps
    #[arg(long, default_value_t = 2000)]
    steps: u64,
    /// Writes the final temperatures to this file, as a PNG
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Saves the plate in this folder now and then, as step-N.npy. All ranks must see it
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// Steps between checkpoints
    #[arg(long, default_value_t = 500, requires = "checkpoints", value_parser = value_parser!(u64).range(1..))]
    every: u64,
    /// Goes on from the latest checkpoint, on any number of ranks
    #[arg(long, requires = "checkpoints")]
    restart: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let side = usize::from(args.cells);
    let world = rankwire::init().await?;
    let grid = world.grid([0, 0], [false, false]).await?;
    let block = grid.block([side, side]);
    let [rows, columns] = &block;

    // Ghosts beyond the plate are never written. They stay 0, and are its cold edges.
    let padded = [rows.len() + 2, columns.len() + 2];
    let mut halo = grid.halo::<f64>(padded, 1, Corners::No).await?;
    let (mut field, mut next) = (Array2::zeros(padded), Array2::zeros(padded));
    for ((row, column), cell) in field.slice_mut(s![1..-1, 1..-1]).indexed_iter_mut() {
        *cell = initial_temperature(rows.start + row, columns.start + column, side);
    }

    let mut done = 0;
    if let Some(folder) = &args.checkpoints
        && let Some(step) =
            checkpoints::prepare(&world, folder, args.restart.then_some(args.steps)).await?
    {
        let mut own = Array2::zeros([rows.len(), columns.len()]);
        grid.read_npy(checkpoints::path(folder, step), [side, side], &mut own).await?;
        field.slice_mut(s![1..-1, 1..-1]).assign(&own);
        done = step;
    }
    if args.restart && world.rank() == 0 {
        println!("steps done before: {done}");
    }

    let [top, inner_rows, bottom] = bands(rows.len());
    let [left, inner_columns, right] = bands(columns.len());
    let all_columns = 1..columns.len() + 1;
    for step in progress::bar(&world, args.steps - done)
        .with_message("steps")
        .wrap_iter(done + 1..=args.steps)
    {
        let exchange = halo.start(&field)?;
        diffuse(&field, &mut next, &inner_rows, &inner_columns);
        exchange.finish(&mut field).await?;
        diffuse(&field, &mut next, &top, &all_columns);
        diffuse(&field, &mut next, &bottom, &all_columns);
        diffuse(&field, &mut next, &inner_rows, &left);
        diffuse(&field, &mut next, &inner_rows, &right);
        mem::swap(&mut field, &mut next);
        if let Some(folder) = args.checkpoints.as_ref().filter(|_| step % args.every == 0) {
            let own = field.slice(s![1..-1, 1..-1]);
            grid.write_npy(
                checkpoints::path(folder, step),
                [side, side],
                &own.as_standard_layout(),
            )
            .await?;
        }
    }

    let own = field.slice(s![1..-1, 1..-1]);
    let checksum = world.allreduce_value(checksum(own, &block, side), WrappingSum).await?;
    if let Some(path) = &args.output
        && let Some(plate) = gather_plate(&world, own, block, side).await?
    {
        picture::write(&plate, path)?;
    }
    if world.rank() == 0 {
        println!("checksum: {checksum:016x}");
    }
    world.close().await
}

fn initial_temperature(row: usize, column: usize, side: usize) -> f64 {
    let [y, x] = [row, column].map(|index| (index as f64 + 0.5) / side as f64);
    f64::from(HOT_DISCS.iter().any(|[row, column, radius]| (y - row).hypot(x - column) < *radius))
}

/// The first, the inner and the last of the cells `1..=len`. In a thin block some are empty.
fn bands(len: usize) -> [Range<usize>; 3] {
    [1..len.min(1) + 1, 2..len, len.max(2)..len + 1]
}

fn diffuse(
    field: &Array2<f64>,
    next: &mut Array2<f64>,
    rows: &Range<usize>,
    columns: &Range<usize>,
) {
    for i in rows.clone() {
        let [above, here, below] =
            [i - 1, i, i + 1].map(|i| field.row(i).to_slice().expect(ROW_MAJOR));
        let updated = next.row_mut(i).into_slice().expect(ROW_MAJOR);
        for j in columns.clone() {
            let around = above[j] + below[j] + here[j - 1] + here[j + 1];
            updated[j] = here[j] + DIFFUSION * (around - 4.0 * here[j]);
        }
    }
}

/// Weights each cell's bits by its place. Integers, unlike floats, add up the same in any order.
fn checksum(own: ArrayView2<f64>, [rows, columns]: &[Range<usize>; 2], side: usize) -> u64 {
    own.indexed_iter().fold(0, |sum, ((row, column), cell)| {
        let place = (rows.start + row) * side + columns.start + column;
        sum.wrapping_add(cell.to_bits().wrapping_mul(2 * place as u64 + 1))
    })
}

/// The whole plate on rank 0, and `None` on the others.
async fn gather_plate(
    world: &Comm,
    own: ArrayView2<'_, f64>,
    block: [Range<usize>; 2],
    side: usize,
) -> Result<Option<Array2<f64>>> {
    let blocks = world.gather_values(&block, 0).await?;
    let cells = world.gatherv(&own.iter().copied().collect::<Vec<_>>(), 0).await?;
    Ok(blocks.zip(cells).map(|(blocks, cells)| {
        let mut plate = Array2::zeros([side, side]);
        for ([rows, columns], cells) in blocks.into_iter().zip(cells) {
            let mut part = plate.slice_mut(s![rows, columns]);
            part.iter_mut().zip(cells).for_each(|(cell, temperature)| *cell = temperature);
        }
        plate
    }))
}
