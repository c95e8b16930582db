//! The bytes that collectives put on the wire between two test hosts. `tests/slow` runs these.

use std::{
    fs,
    io::{self, Write},
};

use rankwire::{internals::Algorithm, op::from_fn};

use crate::harness::*;

const PAYLOAD: usize = 16 * MIB;
/// For packet headers, acknowledgements and what TCP sends again.
const OVERHEAD: f64 = 1.1;
const ROW: &str = "| ";

#[derive(Clone, Copy, Debug)]
enum Call {
    Allreduce,
    AllreduceMany,
    AllreduceF16,
    AllreduceFromFn,
    Reduce,
    ReduceScatter,
    Broadcast,
    Allgather,
    Allgatherv,
}

impl Call {
    /// Makes the call on [`PAYLOAD`] bytes in all, or nearly, and checks its result.
    async fn make(self, group: &Comm) -> Result<()> {
        let (rank, size) = (group.rank(), group.size());
        let (block, term) = (PAYLOAD / 4 / size, rank as u32 + 1);
        let (mut all, mut own) = (vec![term; block * size], vec![term; block]);
        let is = |values: &[u32], expected: usize| values.iter().all(|&v| v == expected as u32);
        let total = size * (size + 1) / 2;
        let is_right = match self {
            Self::Allreduce => group.allreduce(&mut all, Sum).await.map(|()| is(&all, total))?,
            Self::AllreduceMany => {
                let mut parts: Vec<_> = all.chunks_mut(100_003).collect();
                group.allreduce_many(&mut parts, Sum).await?;
                is(&all, total)
            }
            Self::AllreduceF16 => {
                let mut halves = vec![f16::from_f32(term as f32); PAYLOAD / 2];
                group.allreduce(&mut halves, Sum).await?;
                let total = f16::from_f32(total as f32);
                halves.iter().all(|&sum| sum == total)
            }
            Self::AllreduceFromFn => {
                group.allreduce(&mut all, from_fn(|_: u32, last| last)).await?;
                is(&all, size)
            }
            Self::Reduce => {
                group.reduce(&mut all, Sum, 0).await?;
                is(&all, if rank == 0 { total } else { rank + 1 })
            }
            Self::ReduceScatter => {
                group.reduce_scatter(&all, &mut own, Sum).await.map(|()| is(&own, total))?
            }
            Self::Broadcast => group.broadcast(&mut all, 0).await.map(|()| is(&all, 1))?,
            Self::Allgather => {
                group.allgather(&own, &mut all).await?;
                all.chunks(block).zip(1..).all(|(values, term)| is(values, term))
            }
            Self::Allgatherv => {
                let blocks = group.allgatherv(&own).await?;
                blocks
                    .iter()
                    .zip(1..)
                    .all(|(values, term)| values.len() == block && is(values, term))
            }
        };
        assert!(is_right, "{self:?} is wrong");
        Ok(())
    }

    /// How many times the payload crosses the network.
    async fn crossings(self, group: &Comm) -> Result<f64> {
        let before = bytes_on_the_wire();
        group.barrier().await?;
        self.make(group).await?;
        group.barrier().await?;
        let crossed = bytes_on_the_wire() - before;
        group.barrier().await?;
        Ok(crossed as f64 / PAYLOAD as f64)
    }
}

/// Each call, with the crossings that it needs by hosts, and at least when it goes flat.
async fn compare(group: &Comm, order: &str, calls: &[(Call, f64, Option<f64>)]) -> Result<()> {
    for &(call, least, flat_least) in calls {
        let by_hosts = call.crossings(group).await?;
        assert!((0.999 * least..OVERHEAD * least).contains(&by_hosts), "{call:?}: {by_hosts}");
        let mut flat = "-".to_owned();
        if let Some(least) = flat_least {
            let algorithm = match call {
                Call::AllreduceFromFn | Call::Reduce | Call::ReduceScatter => Algorithm::Pairwise,
                Call::Broadcast => Algorithm::Tree,
                _ => Algorithm::Ring,
            };
            let crossings = call.crossings(&forced(group, algorithm, None)).await?;
            assert!(crossings >= least, "{call:?} by {algorithm:?}: {crossings}");
            flat = format!("{crossings:.3}");
        }
        println!("{ROW}{call:?} | {order} | {by_hosts:.3} | {flat} |");
    }
    Ok(())
}

/// Runs the test's ranks, and shows the first one's rows.
fn run_and_show(name: &str, placement: &[usize]) {
    // The hosts' output stays in their namespace.
    let path = format!("{}/{name}.md", env!("CARGO_TARGET_TMPDIR"));
    Network::of(2, |network| {
        let mut job = network.start(placement, &[]);
        job.expect_success(0..placement.len());
        let output = job.output(0);
        let rows: String =
            output.split_inclusive('\n').filter(|row| row.starts_with(ROW)).collect();
        fs::write(&path, rows).unwrap();
    });
    let heading = "| payloads on the wire | ranks | by hosts | flat |\n| --- | --- | --- | --- |";
    let table = format!("\n{heading}\n{}\n", fs::read_to_string(path).unwrap());
    // Unlike `println!`, this is not hidden when the test passes.
    io::stdout().write_all(table.as_bytes()).unwrap();
}

// A ring of 8 puts 7/8 of the payload through each of its links in each phase.

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_with_ranks_in_blocks_exchange_the_least() {
    use Call::*;
    as_rank(async {
        let calls = [
            (Allreduce, 2.0, Some(3.5)),
            (AllreduceMany, 2.0, None),
            // The partial results are `f32`.
            (AllreduceF16, 3.0, Some(5.25)),
            (AllreduceFromFn, 2.0, Some(8.0)),
            (Reduce, 1.0, Some(4.5)),
            (ReduceScatter, 1.0, Some(4.0)),
            (Broadcast, 1.0, Some(1.0)),
            (Allgather, 1.0, Some(1.75)),
        ];
        compare(&rankwire::init().await?, "4 + 4 in blocks", &calls).await
    });
    run_and_show("blocks", &[0, 0, 0, 0, 1, 1, 1, 1]);
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_with_ranks_in_turn_exchange_the_least_in_subgroups_too() {
    use Call::*;
    as_rank(async {
        let world = rankwire::init().await?;
        let calls = [
            (Allreduce, 2.0, Some(14.0)),
            (Reduce, 1.0, Some(4.5)),
            (ReduceScatter, 1.0, Some(4.0)),
            (Broadcast, 1.0, Some(7.0)),
            (Allgather, 1.0, Some(7.0)),
            (Allgatherv, 1.0, None),
        ];
        compare(&world, "4 + 4 round-robin", &calls).await?;

        let is_left_out = [1, 7].contains(&world.rank());
        let group = world.split(is_left_out.into(), world.size() - world.rank()).await?;
        if !is_left_out {
            let calls = [(Allreduce, 2.0, None), (Broadcast, 1.0, None), (Allgather, 1.0, None)];
            compare(&group, "4 + 2, a subgroup in reverse", &calls).await?;
        }
        world.barrier().await
    });
    run_and_show("round-robin", &[0, 1, 0, 1, 0, 1, 0, 1]);
}
