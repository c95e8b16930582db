//! Conjugate gradients on an unstructured sparse matrix: `rankwire run -n 4 --example sparse`.
//!
//! The matrix is that of a network of springs, and each rank owns some of its rows. No rank knows beforehand who
//! has springs to its nodes: `exchange` delivers those, and a plan of ghosts then serves each product.

use std::{collections::BTreeMap, ops::Range};

use clap::{Parser, value_parser};
use rankwire::{Error, Result, prelude::*};

/// The solver stops when the residual has shrunk by this factor.
const TOLERANCE: f64 = 1e-12;
/// Each node draws so many springs, to nodes at most `REACH` ahead.
const SPRINGS: usize = 3;
const REACH: usize = 200;
/// The stiffness that ties each node to its place, which makes the matrix positive definite.
const ANCHOR: f64 = 0.01;

/// Finds the displacements of a random network of springs from its forces, and compares them with the true ones.
#[derive(Parser)]
struct Args {
    /// Nodes of the network
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    nodes: u32,
    /// Gives up after this many iterations
    #[arg(long, default_value_t = 10_000)]
    max_iterations: usize,
}

/// This rank's rows. A column counts through its own nodes, and then through its ghosts.
struct Matrix {
    rows: Vec<Vec<(usize, f64)>>,
    plan: Ghosts<f64>,
    ghosts: Vec<f64>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let nodes = args.nodes as usize;
    let world = rankwire::init().await?;
    let grid = world.grid([0], [false]).await?;
    let blocks =
        Vec::from_iter((0..world.size()).map(|rank| grid.block_of(rank, [nodes])[0].clone()));
    let own = blocks[world.rank()].clone();

    let springs = assemble(&world, &blocks, nodes).await?;
    let pull = |node: usize, other: usize| stiffness(node, other) * (truth(node) - truth(other));
    let forces = own.clone().zip(&springs).map(|(node, others)| {
        others.iter().fold(ANCHOR * truth(node), |sum, &other| sum + pull(node, other))
    });
    let forces = forces.collect();
    let mut matrix = Matrix::new(&world, &blocks, &springs).await?;
    let (solution, iterations) = solve(&world, &mut matrix, forces, args.max_iterations).await?;

    let errors = own.clone().zip(&solution).map(|(node, found)| (found - truth(node)).abs());
    let (error, rank) = world.max_loc(errors.max_by(f64::total_cmp).unwrap_or(0.0)).await?;
    if error > 1e-7 || error.is_nan() {
        return Err(Error::other(format!("a displacement on rank {rank} is off by {error:e}")));
    }
    let terms =
        own.zip(&solution).map(|(node, found)| found.to_bits().wrapping_mul(2 * node as u64 + 1));
    let checksum = world.allreduce_value(terms.fold(0, u64::wrapping_add), WrappingSum).await?;
    if world.rank() == 0 {
        println!("iterations: {iterations}");
        println!("error: {error:.1e}");
        println!("checksum: {checksum:016x}");
    }
    world.close().await
}

fn truth(node: usize) -> f64 {
    (node * node % 23) as f64 / 11.0 - 1.0
}

fn stiffness(node: usize, other: usize) -> f64 {
    1.0 + ((node + other) % 7) as f64
}

fn owner(blocks: &[Range<usize>], node: usize) -> usize {
    blocks.partition_point(|block| block.end <= node)
}

/// For each of this rank's nodes, those at the far ends of its springs, in order.
async fn assemble(world: &Comm, blocks: &[Range<usize>], nodes: usize) -> Result<Vec<Vec<usize>>> {
    let (own, mut ends) = (&blocks[world.rank()], BTreeMap::<usize, Vec<[usize; 2]>>::new());
    for node in own.clone() {
        let mut random = fastrand::Rng::with_seed(node as u64);
        for other in (0..SPRINGS).map(|_| (node + random.usize(1..=REACH)) % nodes) {
            ends.entry(world.rank()).or_default().push([node, other]);
            ends.entry(owner(blocks, other)).or_default().push([other, node]);
        }
    }
    let parts = Vec::from_iter(ends.iter().map(|(&to, ends)| (to, &ends[..])));
    let mut springs = vec![Vec::new(); own.len()];
    for [node, other] in world.exchange(&parts).await?.into_iter().flat_map(|(_, ends)| ends) {
        springs[node - own.start].push(other);
    }
    // A row then adds up in the same order on any number of ranks.
    springs.iter_mut().for_each(|others| others.sort_unstable());
    Ok(springs)
}

impl Matrix {
    async fn new(world: &Comm, blocks: &[Range<usize>], springs: &[Vec<usize>]) -> Result<Self> {
        let own = &blocks[world.rank()];
        let mut foreign =
            Vec::from_iter(springs.iter().flatten().copied().filter(|node| !own.contains(node)));
        foreign.sort_unstable();
        foreign.dedup();
        let column = |node: usize| {
            foreign
                .binary_search(&node)
                .map_or_else(|_| node - own.start, |ghost| own.len() + ghost)
        };
        let row = |(node, others): (usize, &Vec<usize>)| {
            others.iter().map(|&other| (column(other), stiffness(node, other))).collect()
        };
        let needs = Vec::from_iter(
            foreign
                .iter()
                .map(|&node| (owner(blocks, node), node - blocks[owner(blocks, node)].start)),
        );
        Ok(Self {
            rows: own.clone().zip(springs).map(row).collect(),
            plan: world.ghosts(&needs).await?,
            ghosts: vec![0.0; needs.len()],
        })
    }

    async fn multiply(&mut self, vector: &[f64], product: &mut [f64]) -> Result<()> {
        self.plan.fill(vector, &mut self.ghosts).await?;
        let at = |column: usize| {
            *vector.get(column).unwrap_or_else(|| &self.ghosts[column - vector.len()])
        };
        for ((row, own), product) in self.rows.iter().zip(vector).zip(product) {
            *product = row.iter().fold(ANCHOR * own, |sum, &(column, stiffness)| {
                sum + stiffness * (own - at(column))
            });
        }
        Ok(())
    }
}

/// Returns the solution, and the number of iterations that it took.
async fn solve(
    world: &Comm,
    matrix: &mut Matrix,
    forces: Vec<f64>,
    max_iterations: usize,
) -> Result<(Vec<f64>, usize)> {
    let (mut solution, mut product) = (vec![0.0; forces.len()], vec![0.0; forces.len()]);
    let (mut direction, mut residual) = (forces.clone(), forces);
    let mut squared_norm = dot(world, &residual, &residual).await?;
    let goal = squared_norm * TOLERANCE * TOLERANCE;
    for iteration in 1..=max_iterations {
        matrix.multiply(&direction, &mut product).await?;
        let step = squared_norm / dot(world, &direction, &product).await?;
        solution.iter_mut().zip(&direction).for_each(|(it, direction)| *it += step * direction);
        residual.iter_mut().zip(&product).for_each(|(it, product)| *it -= step * product);

        let previous = squared_norm;
        squared_norm = dot(world, &residual, &residual).await?;
        if squared_norm <= goal {
            return Ok((solution, iteration));
        }
        let kept = squared_norm / previous;
        direction.iter_mut().zip(&residual).for_each(|(it, rest)| *it = rest + kept * *it);
    }
    Err(Error::other(format!(
        "no convergence in {max_iterations} iterations: raise --max-iterations"
    )))
}

/// The dot product, with the same bits on any number of ranks. Its terms are added as integers, in units of a
/// tiny share of the largest.
async fn dot(world: &Comm, a: &[f64], b: &[f64]) -> Result<f64> {
    let terms = || a.iter().zip(b).map(|(a, b)| a * b);
    let largest = world.allreduce_value(terms().map(f64::abs).fold(0.0, f64::max), Max).await?;
    let unit = (largest / (1u64 << 62) as f64).max(f64::MIN_POSITIVE);
    let units: i128 = terms().map(|term| i128::from((term / unit) as i64)).sum();
    Ok(world.allreduce_value(units, Sum).await? as f64 * unit)
}
