//! Conjugate gradients in three dimensions: `rankwire run -n 4 --example poisson`.
//!
//! Each rank owns a block of the cube. An iteration needs one halo exchange, to apply the matrix,
//! and two allreduces, for the dot products.

#![allow(clippy::reversed_empty_ranges, reason = "in `s![1..-1]`, -1 counts from the end")]

use clap::{Parser, value_parser};
use ndarray::{Array3, Zip, s};
use rankwire::{Error, Result, prelude::*};

/// The solver stops when the residual has shrunk by this factor.
const TOLERANCE: f64 = 1e-10;

/// This rank's block, inside one layer of ghosts.
type Field = Array3<f64>;

/// Solves Poisson's equation, -∇²u = x + 2y + 3z, in the unit cube with u = 0 on its surface.
#[derive(Parser)]
struct Args {
    /// Unknowns along each side of the cube
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..=1024))]
    points: u16,
    /// Gives up after this many iterations
    #[arg(long, default_value_t = 10_000)]
    max_iterations: usize,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let side = usize::from(args.points);
    let world = rankwire::init().await?;
    let grid = world.grid([0; 3], [false; 3]).await?;
    let block = grid.block([side; 3]);
    let padded = block.each_ref().map(|range| range.len() + 2);
    let mut halo = grid.halo::<f64>(padded, 1, Corners::No).await?;

    let spacing = 1.0 / (side + 1) as f64;
    let mut source = Field::zeros(padded);
    for ((i, j, k), value) in source.slice_mut(s![1..-1, 1..-1, 1..-1]).indexed_iter_mut() {
        let position = |axis: usize, index| (block[axis].start + index + 1) as f64 * spacing;
        *value = spacing * spacing * (position(0, i) + 2.0 * position(1, j) + 3.0 * position(2, k));
    }

    let (solution, iterations) = solve(&world, &mut halo, source, args.max_iterations).await?;

    let unknowns = side.pow(3) as f64;
    let sum = solution.slice(s![1..-1, 1..-1, 1..-1]).sum();
    let mean = world.allreduce_value(sum, Sum).await? / unknowns;
    let mean_square = dot(&world, &solution, &solution).await? / unknowns;
    if world.rank() == 0 {
        println!("iterations: {iterations}");
        println!("mean: {mean:.9e}");
        println!("mean square: {mean_square:.9e}");
    }
    world.close().await
}

/// Returns the solution, and the number of iterations that it took.
async fn solve(
    world: &Comm,
    halo: &mut Halo<f64>,
    source: Field,
    max_iterations: usize,
) -> Result<(Field, usize)> {
    let (mut solution, mut product) = (Field::zeros(source.dim()), Field::zeros(source.dim()));
    let (mut direction, mut residual) = (source.clone(), source);
    let mut squared_norm = dot(world, &residual, &residual).await?;
    let goal = squared_norm * TOLERANCE * TOLERANCE;

    for iteration in 1..=max_iterations {
        halo.start(&direction)?.finish(&mut direction).await?;
        negative_laplacian(&direction, &mut product);

        let step = squared_norm / dot(world, &direction, &product).await?;
        solution.scaled_add(step, &direction);
        residual.scaled_add(-step, &product);

        let previous = squared_norm;
        squared_norm = dot(world, &residual, &residual).await?;
        // Every rank gets the same bits from an allreduce, so all stop in the same iteration.
        if squared_norm <= goal {
            return Ok((solution, iteration));
        }
        let kept = squared_norm / previous;
        direction.zip_mut_with(&residual, |direction, rest| *direction = rest + kept * *direction);
    }
    Err(Error::other(format!(
        "no convergence in {max_iterations} iterations: raise --max-iterations"
    )))
}

/// The seven-point stencil. Ghosts outside the cube stay 0, which is the boundary condition.
fn negative_laplacian(u: &Field, product: &mut Field) {
    for ((i, j, k), value) in product.slice_mut(s![1..-1, 1..-1, 1..-1]).indexed_iter_mut() {
        let (i, j, k) = (i + 1, j + 1, k + 1);
        *value = 6.0 * u[[i, j, k]]
            - (u[[i - 1, j, k]] + u[[i + 1, j, k]])
            - (u[[i, j - 1, k]] + u[[i, j + 1, k]])
            - (u[[i, j, k - 1]] + u[[i, j, k + 1]]);
    }
}

/// The dot product over the whole cube. It leaves out the ghosts, which other ranks count.
async fn dot(world: &Comm, a: &Field, b: &Field) -> Result<f64> {
    let own = s![1..-1, 1..-1, 1..-1];
    let part = Zip::from(a.slice(own)).and(b.slice(own)).fold(0.0, |sum, a, b| sum + a * b);
    world.allreduce_value(part, Sum).await
}
