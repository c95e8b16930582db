//! Settings that are wrong, or that differ between ranks.

use rankwire::internals::transport_to;

use crate::harness::*;

#[test]
fn a_bad_value_names_its_variable() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    for (name, value) in [
        ("RANKWIRE_RANK", "2"),
        ("RANKWIRE_SIZE", "many"),
        ("RANKWIRE_ROOT", "127.0.0.1"),
        ("RANKWIRE_ROOT", ""),
        ("RANKWIRE_TRANSPORTS", "pigeon"),
        ("RANKWIRE_INTERFACES", "127.0.0.0/99"),
        ("RANKWIRE_PORTS", "9-1"),
        ("RANKWIRE_ENCRYPT", "perhaps"),
        ("RANKWIRE_JOIN_TIMEOUT", "soon"),
        ("RANKWIRE_PEER_TIMEOUT", "-1"),
        ("RANKWIRE_BUFFER", "lots"),
        ("RANKWIRE_LOG", "rankwire=loud"),
        ("RANKWIRE_LOG", "verbose"),
    ] {
        let process = job.start(0, &[(name, value)]);
        job.expect_error(process, &["[InvalidArgument]", name, value]);
    }
}

#[test]
fn a_near_miss_of_a_name_is_an_error_with_the_right_one() {
    as_rank(join_and_sum());
    let mut job = Processes::of(1);
    for (typed, meant) in [
        ("RANKWIRE_BUFER", "RANKWIRE_BUFFER"),
        ("RANKWIRE_ENCRYPTION", "RANKWIRE_ENCRYPT"),
        ("RANKWIRE_TRANSPORT", "RANKWIRE_TRANSPORTS"),
        ("RANKWIRE_encrypt", "RANKWIRE_ENCRYPT"),
    ] {
        let process = job.start(0, &[(typed, "1")]);
        job.expect_error(process, &["[InvalidArgument]", typed, meant]);
    }
}

#[test]
fn a_name_that_is_like_none_is_a_warning() {
    as_rank(join_and_sum());
    let mut job = Processes::of(1);
    let process = job.start(0, &[("RANKWIRE_CHECKOUT_DIRECTORY", "/src")]);
    job.expect_success([process]);
    assert_says(&job.output(process), &["RANKWIRE_CHECKOUT_DIRECTORY"]);
}

#[test]
fn the_builder_overrides_the_environment() {
    as_rank(async {
        let world = rankwire::builder().rank(0).size(1).buffer(MIB).init().await?;
        assert_eq!((world.rank(), world.size()), (0, 1));
        world.close().await
    });
    let mut job = Processes::of(4);
    let process = job.start(3, &[("RANKWIRE_BUFFER", "lots")]);
    job.expect_success([process]);
}

#[test]
fn no_transport_in_common_is_an_error_on_both_ranks() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    for (rank, allowed) in ["shm", "tcp"].into_iter().enumerate() {
        job.start(rank, &[("RANKWIRE_TRANSPORTS", allowed)]);
    }
    for process in 0..2 {
        job.expect_error(process, &["RANKWIRE_TRANSPORTS", "shm", "tcp", "rank 0", "rank 1"]);
    }
}

#[test]
fn each_pair_takes_the_best_transport_that_both_allow() {
    as_rank(async {
        let world = rankwire::init().await?;
        let (tx, _rx) = world.channel::<u8>("links")?;
        for peer in (0..3).filter(|&peer| peer != world.rank()) {
            tx.send(peer, &0).await?;
            let best = if peer == 2 || world.rank() == 2 { "tcp" } else { "shm" };
            assert_eq!(transport_to(&world, peer), Some(best));
        }
        let mut shared = world.alloc::<u32>(MIB)?;
        shared.fill(1);
        world.allreduce(&mut shared, Sum).await?;
        assert!(shared.iter().all(|&sum| sum == 3));
        world.close().await
    });
    let mut job = Processes::of(3);
    for (rank, allowed) in ["", "tcp,shm", "tcp"].into_iter().enumerate() {
        job.start(rank, &[("RANKWIRE_TRANSPORTS", allowed)]);
    }
    job.expect_success(0..3);
}

#[cfg(all(target_os = "linux", not(rankwire_portable)))]
#[test]
fn a_pair_that_cannot_share_memory_falls_back_and_says_so_once() {
    as_rank(async {
        refuse_system_call(libc::SYS_memfd_create);
        join_and_sum().await
    });
    let mut job = Processes::of(2);
    let ranks = [0, 1].map(|rank| job.start(rank, &[]));
    job.expect_success(ranks);
    let output = job.output(0) + &job.output(1);
    assert_eq!(output.matches("fall back to tcp: not shm").count(), 1);
}
