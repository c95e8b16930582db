//! Jobs over RDMA in the guest of `tests/softroce-vm`, on ports that are lossy, failing or missing.
//!
//! These change the guest's network, so no other test may run beside them.

use rankwire::internals::{Algorithm, transport_to};

use crate::harness::*;
use rankwire_testkit::guest::Guest;

on_transports!(collectives, Job::of(3), {
    #[ignore = "needs tests/softroce-vm"] rdma: Transport::RDMA,
    #[ignore = "needs libfabric"]
    ofi: Transport::OFI,
});

const DEVICES: &str = "RANKWIRE_RDMA_DEVICES";
const ONLY_RDMA: (&str, &str) = ("RANKWIRE_TRANSPORTS", "rdma");
const RDMA_OR_TCP: (&str, &str) = ("RANKWIRE_TRANSPORTS", "rdma,tcp");

/// Runs one collective on `block` bytes per pair, in a `Buffer` or else a `Vec`.
async fn check(group: &Comm, collective: Collective, block: usize, in_buffer: bool) -> Result<()> {
    let (rank, len) = (group.rank(), block * group.size());
    let inputs: Vec<_> = (0..group.size()).map(|rank| pattern(len, rank + block)).collect();
    let (mut private, mut buffer) = (vec![0; 2 * len], group.alloc::<u8>(2 * len)?);
    let memory = if in_buffer { &mut buffer[..] } else { &mut private[..] };
    memory[..len].copy_from_slice(&inputs[rank]);
    collective.call(group, memory).await?;
    assert!(collective.is_right(memory, rank, &inputs), "{collective:?} of {block} bytes per pair");
    Ok(())
}

async fn collectives(world: Comm) -> Result<()> {
    use Collective::*;
    let [pipeline, pairwise] =
        [Algorithm::Ring, Algorithm::Pairwise].map(|algorithm| forced(&world, algorithm, None));
    for collective in [Allreduce, ReduceScatter, Scan, Broadcast, Allgather, Alltoall] {
        for block in [1, 5000, 40 * KIB] {
            check(&world, collective, block, false).await?;
        }
        for (group, in_buffer) in [(&pipeline, false), (&pipeline, true), (&pairwise, true)] {
            check(group, collective, 300 * KIB + 1, in_buffer).await?;
        }
    }
    let (rank, size) = (world.rank(), world.size());
    let part = |from: usize, to: usize| pattern(70 * KIB * from + to, from * size + to);
    let incoming: Vec<_> = (0..size).map(|from| part(from, rank)).collect();
    let outgoing: Vec<_> = (0..size).map(|to| part(rank, to)).collect();
    assert!(world.alltoallv(&outgoing).await? == incoming);
    assert!(world.scatterv(&outgoing, 2).await? == incoming[2]);
    assert!(world.gatherv(&outgoing[1], 1).await? == (rank == 1).then_some(incoming));
    let mut sums = vec![rank as u32 + 1; 100 * KIB];
    world.reduce(&mut sums, Sum, 0).await?;
    assert!(sums.iter().all(|&sum| sum == if rank == 0 { 6 } else { rank as u32 + 1 }));
    let half = world.split(rank % 2, 0).await?;
    assert_eq!(half.allgather_values(&rank).await?, [&[0, 2][..], &[1]][rank % 2]);
    half.close().await
}

/// Messages both ways and an allreduce, of about 2 MiB in each direction.
pub async fn traffic(world: &Comm) -> Result<()> {
    let ((tx, rx), peer) = (world.channel::<[u8]>("traffic")?, 1 - world.rank());
    let mut buffer = world.alloc::<u8>(MIB)?;
    for (seed, len) in [1, 5000, 200 * KIB, MIB, 0, 17].into_iter().enumerate() {
        fill(&mut buffer[..len], seed);
        let ((), message) = tokio::try_join!(tx.send(peer, &buffer[..len]), rx.recv_from(peer))?;
        assert_pattern(&message, len, seed);
    }
    check(world, Collective::Allreduce, 400 * KIB, false).await
}

/// Goes on until both ranks are `done`.
pub async fn traffic_until(world: &Comm, done: impl AsyncFn() -> Result<bool>) -> Result<()> {
    while world.allreduce_value(u8::from(done().await?), Min).await? == 0 {
        traffic(world).await?;
    }
    Ok(())
}

pub async fn join_and_talk_over(transport: &str) -> Result<()> {
    let world = rankwire::init().await?;
    traffic(&world).await?;
    assert_eq!(transport_to(&world, 1 - world.rank()), Some(transport));
    meet(&world, "checked");
    world.close().await
}

pub fn warnings(processes: &Processes, size: usize) -> Vec<String> {
    let outputs: String = (0..size).map(|process| processes.output(process)).collect();
    outputs.lines().filter(|line| line.contains("WARN")).map(str::to_owned).collect()
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn traffic_is_striped_and_survives_each_port_with_one_warning() {
    as_rank(async {
        let world = rankwire::init().await?;
        for stage in ["both", "one", "none"] {
            traffic(&world).await?;
            mark(&format!("{stage}-{}", world.rank()));
            // The port goes down somewhere in this traffic.
            traffic_until(&world, async || Ok(read_mark(stage).is_some())).await?;
        }
        world.close().await
    });
    let (mut guest, mut processes) = (Guest::enter(), Processes::of(2));
    let before = [0, 2].map(|port| (port, guest.bytes_sent(port)));
    for (rank, devices) in ["rxe0,rxe2", "rxe1,rxe3"].into_iter().enumerate() {
        processes.start(rank, &[ONLY_RDMA, (DEVICES, devices)]);
    }
    let reach = |processes: &mut Processes, stage: &str| {
        processes.until(|job| job.is_marked(&format!("{stage}-0")).then_some(()));
        warnings(processes, 2)
    };
    assert_eq!(reach(&mut processes, "both"), [""; 0]);
    let [first, second] = before.map(|(port, before)| (guest.bytes_sent(port) - before) as f64);
    assert!((0.4..0.6).contains(&(first / (first + second))), "{first} and {second} bytes");

    guest.unplug(0);
    processes.mark("both");
    let [warning] = &reach(&mut processes, "one")[..] else { panic!("not one warning") };
    assert_says(warning, &["rxe0:1", "rxe1:1", "moves to rxe2:1"]);

    guest.unplug(2);
    processes.mark("one");
    reach(&mut processes, "none");
    processes.mark("none");
    processes.expect_success(0..2);
    let [_, warning] = &warnings(&processes, 2)[..] else { panic!("not two warnings") };
    assert_says(warning, &["rxe2:1", "moves to TCP"]);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn two_percent_of_the_packets_are_lost() {
    as_rank(join_and_talk_over("rdma"));
    let (mut guest, mut processes) = (Guest::enter(), Processes::of(2));
    let before = guest.count("completer_retry_err");
    for rank in 0..2 {
        guest.lose(rank, 2);
    }
    for (rank, device) in ["rxe0", "rxe1"].into_iter().enumerate() {
        processes.start(rank, &[ONLY_RDMA, (DEVICES, device)]);
    }
    processes.expect_success(0..2);
    assert!(guest.count("completer_retry_err") > before, "no packet was sent again");
    assert_eq!(warnings(&processes, 2), [""; 0]);
}

/// Returns the one warning of a job whose rank 1 may lock so many bytes.
fn warning_under_limit(limit: usize, devices: [&str; 2]) -> String {
    let (_guest, mut processes) = (Guest::enter(), Processes::of(2));
    let limit = format!("--memlock={limit}");
    let wrapper = ["prlimit", &limit, "setpriv", "--bounding-set", "-ipc_lock"];
    processes.start(0, &[RDMA_OR_TCP, (DEVICES, devices[0])]);
    processes.start_under(&wrapper, 1, &[RDMA_OR_TCP, (DEVICES, devices[1])]);
    processes.expect_success(0..2);
    let [warning] = &warnings(&processes, 2)[..] else { panic!("not one warning") };
    warning.clone()
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_low_locked_memory_limit_is_a_visible_fall_back() {
    as_rank(join_and_talk_over("tcp"));
    let phrases = ["tcp", "limit is 8192 KiB", "needs 8584 KiB", "ulimit -l"];
    assert_says(&warning_under_limit(8 * MIB, ["rxe0", "rxe1"]), &phrases);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn with_just_the_limit_that_was_asked_for_a_buffer_is_copied() {
    as_rank(join_and_talk_over("rdma"));
    assert_says(
        &warning_under_limit(8584 * KIB, ["rxe0", "rxe1"]),
        &["Buffer", "copied", "limit is 8584 KiB"],
    );
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn only_some_pairs_have_rdma() {
    as_rank(async {
        let world = rankwire::init().await?;
        check(&world, Collective::Alltoall, 300 * KIB, true).await?;
        check(&world, Collective::Allreduce, 300 * KIB, true).await?;
        for peer in (0..3).filter(|&peer| peer != world.rank()) {
            let expected = if peer.max(world.rank()) == 2 { "tcp" } else { "rdma" };
            assert_eq!(transport_to(&world, peer), Some(expected));
        }
        meet(&world, "checked");
        world.close().await
    });
    let (_guest, mut processes) = (Guest::enter(), Processes::of(3));
    let hide = "mount -t tmpfs none /dev/infiniband && mount -t tmpfs none /sys/class/infiniband";
    let script = format!("{hide} && exec \"$@\"");
    processes.start(0, &[RDMA_OR_TCP, (DEVICES, "rxe0")]);
    processes.start(1, &[RDMA_OR_TCP, (DEVICES, "rxe1")]);
    processes.start_under(&["unshare", "--mount", "sh", "-c", &script, "sh"], 2, &[RDMA_OR_TCP]);
    processes.expect_success(0..3);
    let [warning] = &warnings(&processes, 3)[..] else { panic!("not one warning") };
    assert_says(warning, &["tcp", "no device"]);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_limit_that_is_too_low_for_all_ports_leaves_some() {
    as_rank(join_and_talk_over("rdma"));
    let warning = warning_under_limit(12 * MIB, ["rxe0", "rxe1,rxe3"]);
    assert_says(&warning, &["uses 1 of its 2 ports", "limit is 12288 KiB", "ulimit -l"]);
}
