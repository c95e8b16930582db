//! A Fourier transform in three dimensions: `rankwire run -n 4 --example fft`.
//!
//! The ranks form a 2-D grid, and each holds *pencils*: whole lines along one axis, and a block of the other two.
//! It transforms those lines, and a transpose within its row or column of the grid then makes the next axis whole.

use std::f64::consts::TAU;

use clap::{Parser, value_parser};
use ndarray::{Array3, ArrayView3, Axis, Slice};
use rankwire::{Complex, Error, Result, prelude::*};
use rustfft::FftPlanner;

/// The frequencies that are checked against the definition.
const PROBES: usize = 8;

type Value = Complex<f64>;

/// Transforms an array of noise, and checks the result against the sums that define it.
#[derive(Parser)]
struct Args {
    /// Points along x, y and z
    #[arg(long, num_args = 3, default_values_t = [96, 80, 64], value_parser = value_parser!(u16).range(1..=4096))]
    points: Vec<u16>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let shape @ [nx, ny, nz] = [0, 1, 2].map(|axis| usize::from(args.points[axis]));
    let world = rankwire::init().await?;
    let grid = world.grid([0, 0], [false; 2]).await?;
    let (column, row) = (grid.line(0).await?, grid.line(1).await?);

    let [xs, ys] = grid.block([nx, ny]);
    let place = |(i, j, k)| [xs.start + i, ys.start + j, k];
    let mut values = Array3::from_shape_fn((xs.len(), ys.len(), nz), |it| signal(place(it), shape));

    let probes: [_; PROBES] =
        std::array::from_fn(|probe| [0, 1, 2].map(|axis| probe * (5 + 2 * axis) % shape[axis]));
    let term = |frequency: [usize; 3], (index, value): (_, &Value)| {
        let turns: f64 = (0..3)
            .map(|axis| {
                (frequency[axis] * place(index)[axis] % shape[axis]) as f64 / shape[axis] as f64
            })
            .sum();
        value * Value::cis(-TAU * turns)
    };
    let sums =
        probes.map(|frequency| values.indexed_iter().map(|it| term(frequency, it)).sum::<Value>());
    let expected = world.allreduce_value(sums, Sum).await?;

    transform(&mut values, Axis(2));
    values = transpose(&grid, &row, 1, values, [Axis(1), Axis(2)], ny).await?;
    transform(&mut values, Axis(1));
    values = transpose(&grid, &column, 0, values, [Axis(0), Axis(1)], nx).await?;
    transform(&mut values, Axis(0));

    let [ys, zs] = grid.block([ny, nz]);
    let own =
        |[i, j, k]: [usize; 3]| values.get([i, j.checked_sub(ys.start)?, k.checked_sub(zs.start)?]);
    let errors = probes
        .into_iter()
        .zip(expected)
        .filter_map(|(frequency, sum)| Some((own(frequency)? - sum).norm()));
    // The root of the number of points is the size of a typical coefficient.
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0) / ((nx * ny * nz) as f64).sqrt();
    let (error, rank) = world.max_loc(error).await?;
    if error > 1e-10 || error.is_nan() {
        return Err(Error::other(format!("a coefficient on rank {rank} is off by {error:e}")));
    }

    // Integers, unlike floats, add up the same in any order.
    let checksum = values.indexed_iter().fold(0u64, |sum, ((i, j, k), value)| {
        let weight = 2 * ((i * ny + ys.start + j) * nz + zs.start + k) as u64 + 1;
        sum.wrapping_add(
            (value.re.to_bits() ^ value.im.to_bits().rotate_left(32)).wrapping_mul(weight),
        )
    });
    let checksum = world.allreduce_value(checksum, WrappingSum).await?;
    if world.rank() == 0 {
        println!("last probe: {}", expected[PROBES - 1]);
        println!("error: {error:.1e}");
        println!("checksum: {checksum:016x}");
    }
    world.close().await
}

fn signal([i, j, k]: [usize; 3], [_, ny, nz]: [usize; 3]) -> Value {
    let index = (i * ny + j) * nz + k;
    Value::new((index * index % 101) as f64 / 50.0 - 1.0, (index * 7 % 13) as f64 / 6.0 - 1.0)
}

fn transform(values: &mut Array3<Value>, axis: Axis) {
    let fft = FftPlanner::new().plan_fft_forward(values.len_of(axis));
    let (mut line, mut scratch) = (Vec::new(), vec![Value::ZERO; fft.get_inplace_scratch_len()]);
    for mut lane in values.lanes_mut(axis) {
        line.clear();
        line.extend(&lane);
        fft.process_with_scratch(&mut line, &mut scratch);
        lane.iter_mut().zip(&line).for_each(|(to, from)| *to = *from);
    }
}

/// Makes the `gathered` axis whole, with its `len`, and divides the `divided` one among the ranks of `line`.
/// Those are the ranks `along` that axis of the grid.
async fn transpose(
    grid: &Grid<2>,
    line: &Comm,
    along: usize,
    values: Array3<Value>,
    [gathered, divided]: [Axis; 2],
    len: usize,
) -> Result<Array3<Value>> {
    let share = |place: usize, len: usize| {
        let mut coords = grid.coords();
        coords[along] = place;
        Slice::from(grid.block_of(grid.rank_at(coords), [len; 2])[along].clone())
    };
    let outgoing: Vec<ArrayView3<Value>> = (0..line.size())
        .map(|to| values.slice_axis(divided, share(to, values.len_of(divided))))
        .collect();
    let mut shape = outgoing[line.rank()].raw_dim();
    shape[gathered.0] = len;
    let mut result = Array3::zeros(shape);

    let send_counts = Vec::from_iter(outgoing.iter().map(|part| part.len()));
    let receive_counts = Vec::from_iter(
        (0..line.size()).map(|from| result.slice_axis(gathered, share(from, len)).len()),
    );
    let (sent, mut received) =
        (Vec::from_iter(outgoing.iter().flatten().copied()), vec![Value::ZERO; result.len()]);
    line.alltoallv_into(&sent, &send_counts, &mut received, &receive_counts).await?;

    let mut received = received.into_iter();
    for from in 0..line.size() {
        result
            .slice_axis_mut(gathered, share(from, len))
            .iter_mut()
            .zip(&mut received)
            .for_each(|(to, from)| *to = from);
    }
    Ok(result)
}
