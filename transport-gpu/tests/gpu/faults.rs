//! Ranks that die, bits that flip, and calls that cannot be right.

use rankwire::{cuda, prelude::*};

use crate::{
    checks::{channels::transfer, hazards::killed_peer, rig::Kind},
    job::Job,
};

fn large_copies(job: Job) -> Job {
    job.set("CUDA_STANDIN_FAULT_MIN_BYTES", 1000)
}

#[test]
fn a_peer_killed_during_a_copy_is_named_and_the_rest_go_on() {
    let job = large_copies(Job::of(3)).set_on(2, "CUDA_STANDIN_KILL_AT_COPY", 17).losing(2);
    job.run(async |rig| killed_peer(rig, drop).await);
}

fn killed_in_a_message(victim: usize) {
    let job = large_copies(Job::of(2)).set("RANKWIRE_BUFFER", 0).set_on(
        victim,
        "CUDA_STANDIN_KILL_AT_COPY",
        3,
    );
    job.losing(victim).run(async |rig| {
        let error = transfer(rig, [Kind::Pool; 2], 20 << 20, 1, false).await.unwrap_err();
        let error: rankwire::Error = error.downcast()?;
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(victim)), "{error}");
        Ok(())
    });
}

#[test]
fn a_sender_killed_during_a_copy_is_named() {
    killed_in_a_message(0);
}

#[test]
fn a_receiver_killed_during_a_copy_is_named() {
    killed_in_a_message(1);
}

fn flipping(copy: usize) -> Job {
    large_copies(Job::of(2)).set("RANKWIRE_VERIFY", 1).set("RANKWIRE_BUFFER", 0).set_on(
        0,
        "CUDA_STANDIN_FLIP_AT_COPY",
        copy,
    )
}

fn flipped_in_a_collective(copy: usize) {
    flipping(copy).run(async |rig| {
        let (group, mut slice) =
            (rig.world.duplicate().await?, rig.stream.alloc_zeros::<u32>(2000)?);
        let error = group.allreduce(&mut slice, Sum).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Transport);
        assert!(error.to_string().contains("failed its checksum"), "{error}");
        Ok(())
    });
}

/// An allreduce makes four copies on each of two ranks.
mod a_bit_that_flips_is_an_error {
    macro_rules! copies {
        ($($name:ident: $copy:literal,)*) => {$(
            #[test]
            fn $name() {
                super::flipped_in_a_collective($copy);
            }
        )*};
    }

    copies! {
        on_the_way_to_the_bounce_buffer: 1,
        in_the_peers_piece: 2,
        in_the_own_result: 3,
        in_the_peers_result: 4,
    }
}

#[test]
fn a_bit_that_flips_in_a_message_names_the_pair_the_path_and_the_offset() {
    flipping(2).run(async |rig| {
        let outcome = transfer(rig, [Kind::Pool; 2], 9 << 20, 1, false).await;
        if rig.world.rank() == 1 {
            let text = outcome.unwrap_err().to_string();
            // The stand-in flips a bit in the middle of the copy, which has the last MiB.
            let parts = ["rank 1 on", "from rank 0 on", "over gpu (ipc)", "offset 8912896"];
            assert!(parts.iter().all(|part| text.contains(part)), "{text}");
        }
        Ok(())
    });
}

#[test]
fn buffers_on_two_devices_are_refused() {
    Job::of(1).set("CUDA_STANDIN_DEVICES", 2).run(async |rig| {
        let src = rig.stream.alloc_zeros::<f32>(4)?;
        let mut dst = cuda::context(1)?.default_stream().alloc_zeros::<f32>(4)?;
        let error =
            rig.world.duplicate().await?.allreduce_into(&src, &mut dst, Sum).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("different devices"), "{error}");
        assert_eq!(cuda::context(2).unwrap_err().kind(), ErrorKind::InvalidArgument);
        Ok(())
    });
}

#[test]
fn a_device_that_is_full_fails_the_call_on_every_rank() {
    Job::of(2).set_on(1, "CUDA_STANDIN_MEMORY_MIB", 1).run(async |rig| {
        let mut slice = rig.stream.alloc_zeros::<f32>(4)?;
        let error = rig.world.duplicate().await?.allreduce(&mut slice, Sum).await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Transport, Some(1)));
        assert!(error.to_string().contains("OUT_OF_MEMORY"), "{error}");
        Ok(())
    });
}
