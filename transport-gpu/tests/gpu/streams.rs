//! Calls on a stream, where a peer, the device or its driver does not play along.

use std::{thread, time::Duration};

use rankwire::{cuda, prelude::*};
use rankwire_cli::gpu_checks::{hazards::killed_peer, rig::same, streams};

use crate::job::Job;

fn die_after(delay: Duration) {
    thread::spawn(move || {
        thread::sleep(delay);
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) }
    });
}

#[test]
fn a_peer_killed_during_a_call_is_named_and_the_rest_go_on() {
    Job::of(3)
        .losing(2)
        .run(async |rig| killed_peer(&rig.enqueueing(), |call| die_after(call / 2)).await);
}

#[test]
fn a_peer_that_dies_between_its_call_and_its_kernel_releases_every_stream() {
    Job::of(4).set_on(3, "CUDA_STANDIN_DELAY_MS", 150).losing(3).run(async |rig| {
        let (queued, mut slice) =
            (rig.world.on_stream(&rig.stream)?, rig.stream.alloc_zeros::<f32>(9)?);
        queued.allreduce(&mut slice, Sum)?;
        queued.finished().await?;
        let (tx, rx) = rig.world.channel::<[f32]>("never")?;
        rig.world.barrier().await?;
        (0..10).try_for_each(|_| queued.allreduce(&mut slice, Sum))?;
        queued.recv_into(&rx, 3, &mut slice)?;
        if rig.world.rank() == 3 {
            die_after(Duration::from_millis(100));
        }
        rig.stream.synchronize()?;
        let error = queued.finished().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(3)), "{error}");
        drop(tx);
        Ok(())
    });
}

#[test]
fn a_kernel_that_faults_fails_the_call_on_every_rank() {
    Job::of(2).set_on(1, "CUDA_STANDIN_FAULTING_KERNELS", 1).run(async |rig| {
        let queued = rig.world.duplicate().await?.on_stream(&rig.stream)?;
        queued.allreduce(&mut rig.stream.alloc_zeros::<f32>(9)?, Sum)?;
        let error = queued.finished().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Transport, Some(1)));
        assert!(error.to_string().contains("LAUNCH_FAILED"), "{error}");
        Ok(())
    });
}

#[test]
fn a_driver_that_waits_for_the_kernel_costs_only_the_fast_path_of_that_call() {
    Job::of(2).set("CUDA_STANDIN_SYNCHRONIZING_CALLS", 1).run(async |rig| {
        let (queued, mut slice) =
            (rig.world.on_stream(&rig.stream)?, rig.stream.clone_htod(&[1u32; 1001])?);
        let mut reasons = Vec::new();
        for _ in 0..2 {
            queued.allreduce(&mut slice, Sum)?;
            queued.finished().await?;
            reasons.push(rankwire::internals::last_algorithm(&rig.world).unwrap().1);
            thread::sleep(Duration::from_millis(200));
        }
        assert!(
            reasons[0].contains("not every rank") && reasons[1].contains("kernels"),
            "{reasons:?}"
        );
        same(&rig.stream.clone_dtoh(&slice)?, &[4; 1001], "two sums")
    });
}

#[test]
fn a_buffer_of_another_stream_is_ordered_on_both() {
    Job::of(2).set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", 1).run(async |rig| {
        let others = [rig.stream.context().new_stream()?, rig.stream.context().new_stream()?];
        // SAFETY: only the library's own ordering is to hold.
        unsafe { rig.stream.context().disable_event_tracking() };
        let mut slices =
            [rig.stream.clone_htod(&[1u32; 9000])?, others[0].clone_htod(&[1u32; 9000])?];
        for round in 0..8 {
            rig.world.on_stream(&others[round / 2 % 2])?.allreduce(&mut slices[round % 2], Sum)?;
        }
        for slice in &slices {
            same(&slice.stream().clone_dtoh(slice)?, &[16; 9000], "four sums")?;
        }
        Ok(rig.world.on_stream(&others[1])?.finished().await?)
    });
}

#[test]
fn ranks_of_one_process_need_a_stream_each() {
    Job::of(1).set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", 2).run_bare(async |_| {
        let rank = async |world: Comm| {
            let context = cuda::context(0)?;
            let (own, common) = (context.new_stream().unwrap(), context.default_stream());
            let (queued, mut slice) = (world.on_stream(&own)?, own.clone_htod(&[1u32; 5]).unwrap());
            queued.allreduce(&mut slice, Sum)?;
            queued.finished().await?;
            assert_eq!(own.clone_dtoh(&slice).unwrap(), [2; 5]);
            let queued = world.on_stream(&common)?;
            let error = queued.allreduce(&mut slice, Sum).and(queued.finished().await).unwrap_err();
            assert!(error.to_string().contains("a stream of its own"), "{error}");
            common.synchronize().unwrap();
            Ok(())
        };
        Ok(rankwire::local(2, rank).await.map(drop)?)
    });
}

#[test]
fn messages_longer_than_the_buffer_are_swapped() {
    Job::of(2).set("RANKWIRE_BUFFER", "64KiB").run(streams::messages);
}
