//! The uneven collectives into the caller's memory. Their sweep runs with that of the others, in `uneven.rs`.

use rankwire::{Result, op::from_fn, prelude::*};

use crate::{
    harness::{assert_bits, assert_fails, block_until, fold, job, noise},
    sweep::{Case, Memory},
    uneven::part,
};

pub async fn check_counted(world: Comm, cases: Vec<Case>) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut memory = Memory::new(&world, &cases, 12)?;
    for case in &cases {
        let (comm, what) = (case.comm(&world), |name| (name, rank, size, case));
        let count = |from, to| part(case, from, to).len() / 2;
        let words = |from, to| noise::<u32>(case.seed + to, from, count(from, to));
        let [sent_by, sent_to] = [true, false].map(|by| {
            move |it| {
                Vec::from_iter(
                    (0..size).map(|other| if by { words(it, other) } else { words(other, it) }),
                )
            }
        });
        let counts = |blocks: &[Vec<u32>]| Vec::from_iter(blocks.iter().map(Vec::len));

        let (outgoing, incoming) = (sent_by(rank), sent_to(rank));
        let (src, dst) = memory.load(case, &outgoing.concat(), incoming.concat().len());
        comm.alltoallv_into(src, &counts(&outgoing), dst, &counts(&incoming)).await?;
        assert_bits(dst, &incoming.concat(), what("alltoallv_into"));

        let all = sent_to(0);
        let (src, dst) = memory.load(case, &all[rank], all.concat().len());
        comm.allgatherv_into(src, dst, &counts(&all)).await?;
        assert_bits(dst, &all.concat(), what("allgatherv_into"));

        let inputs =
            Vec::from_iter((0..size).map(|from| noise::<u32>(case.seed, from, all.concat().len())));
        let own = all[..rank].concat().len()..all[..=rank].concat().len();
        let (src, dst) = memory.load(case, &inputs[rank], own.len());
        comm.reduce_scatterv(src, dst, &counts(&all), WrappingSum).await?;
        assert_bits(dst, &fold(&inputs, u32::wrapping_add)[own.clone()], what("reduce_scatterv"));
        let ends = |first: u32, last: u32| first & !0xffff | last & 0xffff;
        comm.reduce_scatterv(src, dst, &counts(&all), from_fn(ends)).await?;
        assert_bits(dst, &fold(&inputs, ends)[own], what("reduce_scatterv in rank order"));

        let whole = noise::<u32>(case.seed, 0, case.block * size);
        let (_, buf) = memory.load::<u32>(case, &[], whole.len());
        buf[rank * case.block..][..case.block]
            .copy_from_slice(&whole[rank * case.block..][..case.block]);
        comm.allgather_in_place(buf).await?;
        assert_bits(buf, &whole, what("allgather_in_place"));

        for &root in case.roots.iter().take(2) {
            let given = |blocks: &[_]| {
                if rank == root || rank % 2 == 1 { counts(blocks) } else { Vec::new() }
            };
            let all = sent_to(root);
            let expected = if rank == root { all.concat() } else { vec![0xdead_beef] };
            let (src, dst) = memory.load(case, &all[rank], expected.len());
            comm.gatherv_into(src, dst, &given(&all), root).await?;
            assert_bits(dst, &expected, what("gatherv_into"));

            let all = sent_by(root);
            let (src, dst) = memory.load(
                case,
                &if rank == root { all.concat() } else { Vec::new() },
                all[rank].len(),
            );
            comm.scatterv_into(src, &given(&all), dst, root).await?;
            assert_bits(dst, &all[rank], what("scatterv_into"));
        }
    }
    Ok(())
}

#[test]
fn counts_that_disagree_are_a_mismatch_on_every_rank() {
    for (size, each) in [(2, 3), (2, 100_000), (5, 3), (5, 100_000)] {
        job(size, |world| async move {
            let (rank, last, mismatch) = (world.rank(), size - 1, ErrorKind::Mismatch);
            let (even, block, all) = (vec![each; size], vec![1u8; each], vec![1u8; each * size]);
            // The last rank's counts have the same sum.
            let mut odd = even.clone();
            if rank == last {
                (odd[0], odd[last]) = (each + 1, each - 1);
            }
            let (mut dst, own) = (vec![0u8; each * size], odd[rank]);
            let outcome =
                world.duplicate().await?.allgatherv_into(&block[..own], &mut dst, &odd).await;
            assert_fails(outcome, mismatch, &["on the counts", "the counts are [", file!()]);
            let outcome =
                world.duplicate().await?.reduce_scatterv(&all, &mut dst[..own], &odd, Max).await;
            assert_fails(outcome, mismatch, &["on the counts"]);
            let outcome =
                world.duplicate().await?.alltoallv_into(&all, &even, &mut dst, &odd).await;
            assert_fails(outcome, mismatch, &["on the counts", &format!("{each} elements")]);
            dst.fill(0);

            let (mut more, words) = (even.clone(), [each, each + 1].map(|it| it.to_string()));
            more[0] += usize::from(rank == last);
            let mut room = vec![0u8; more.iter().sum()];
            let outcome =
                world.duplicate().await?.alltoallv_into(&all, &even, &mut room, &more).await;
            assert_fails(outcome, mismatch, &[&words[0], &words[1], &format!("rank {last}")]);
            let outcome = world.duplicate().await?.gatherv_into(&block, &mut dst, &more, 0).await;
            assert_fails(outcome, mismatch, &["has others"]);
            let outcome = world
                .duplicate()
                .await?
                .gatherv_into(&block[..own], &mut dst, if rank == 0 { &even } else { &[] }, 0)
                .await;
            assert_fails(
                outcome,
                mismatch,
                &[&format!("sends {} elements", each - 1), &format!("expects {each}")],
            );
            let outcome = world
                .duplicate()
                .await?
                .scatterv_into(&all, if rank == 0 { &even } else { &[] }, &mut dst[..own], 0)
                .await;
            assert_fails(outcome, mismatch, &[&format!("expects {}", each - 1)]);
            assert!(!dst.contains(&1), "something was written");
            let outcome = world.duplicate().await?.allgather_in_place(&mut dst[..own * size]).await;
            assert_fails(outcome, mismatch, &["on the length"]);
            Ok(())
        });
    }
}

#[test]
fn counts_that_cannot_be_right_are_refused_and_break_nothing() {
    job(2, |world| async move {
        let (src, mut dst, invalid) = ([1i8; 4], [0i8; 4], ErrorKind::InvalidArgument);
        assert_fails(
            world.alltoallv_into(&src, &[4], &mut dst, &[2, 2]).await,
            invalid,
            &["`send_counts` has 1 entries"],
        );
        assert_fails(
            world.alltoallv_into(&src, &[2, 2], &mut dst, &[5, usize::MAX]).await,
            invalid,
            &["the sum of `receive_counts`"],
        );
        assert_fails(
            world.allgatherv_into(&src[..1], &mut dst, &[2, 2]).await,
            invalid,
            &["`src` has 1 elements, and must have 2"],
        );
        assert_fails(world.gatherv_into(&src, &mut dst, &[], 2).await, invalid, &["root 2"]);
        assert_fails(world.allgather_in_place(&mut dst[..3]).await, invalid, &["a multiple of 2"]);
        let (buffers, outcome) =
            world.start_alltoallv_into(src, &[usize::MAX; 2], dst, &[2, 2]).recover().await;
        assert_fails(outcome, invalid, &["`src` has 4"]);
        assert_eq!(buffers, (src, dst));
        let outcome = world.reduce_scatterv(&[100i8; 2], &mut dst[..1], &[1, 1], Sum).await;
        assert_fails(outcome, ErrorKind::Overflow, &[]);
        world.barrier().await
    });
}

#[test]
fn started_all_to_alls_advance_by_themselves() {
    job(3, |world| async move {
        let (rank, len) = (world.rank(), 50_000);
        let even = world.start_alltoall(vec![rank as u8; 3 * len], vec![9; 3 * len]);
        let uneven = world.start_alltoallv_into(
            vec![rank as u8; 3 * rank * len],
            &[rank * len; 3],
            vec![9; 3 * len],
            &[0, len, 2 * len],
        );
        block_until(|| even.is_done() && uneven.is_done());
        assert!(even.await?.1 == [0, 1, 2].map(|from| vec![from; len]).concat());
        assert!(uneven.await?.1 == [1, 2, 2].map(|from| vec![from; len]).concat());
        Ok(())
    });
}
