//! Hundreds of ranks on one machine, and what each takes of it. `tests/slow` runs these.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{harness::*, strangers::sockets_of};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Its private pages, and the whole of each shared segment that it writes, whether touched or not.
fn own_memory() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let segments = maps.lines().filter(|line| line.contains(" rw-s ")).map(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    });
    memory_status("RssAnon:") + segments.sum::<usize>()
}

/// Joins. What the process has until then grows with the test binary, and is not the library's.
async fn join() -> Result<(Comm, usize)> {
    let before = own_memory();
    Ok((rankwire::init().await?, before))
}

/// Prints this rank's figures while every link is still open, and leaves.
async fn report_and_close(world: Comm, before: usize) -> Result<()> {
    println!("figures {} {}", own_memory() - before, sockets_of(std::process::id()));
    world.barrier().await?;
    world.close().await
}

fn start(size: usize, wrapper: &[&str]) -> Processes {
    let mut job = Processes::new(size, Transport::SHM.loopback, TIME_LIMIT);
    for rank in 0..size {
        job.start_under(wrapper, rank, &[]);
    }
    job
}

/// Runs a job, and returns the most memory and the most sockets of any rank.
fn figures(size: usize, wrapper: &[&str]) -> [usize; 2] {
    let mut job = start(size, wrapper);
    job.expect_success(0..size);
    let figure = |process, index| -> usize {
        let output = job.output(process);
        assert!(!output.contains("WARN"), "{output}");
        let mut words = output.split_whitespace().skip_while(|&word| word != "figures");
        words.nth(index).unwrap().parse().unwrap()
    };
    [1, 2].map(|index| (0..size).map(|process| figure(process, index)).max().unwrap())
}

#[test]
#[ignore = "starts 256 processes"]
fn a_rank_needs_little_memory_and_logarithmically_many_sockets() {
    as_rank(async {
        let (world, before) = join().await?;
        for len in [1, 64 * KIB] {
            let mut sums = vec![1u32; len];
            world.allreduce(&mut sums, Sum).await?;
            assert!(sums.iter().all(|&sum| sum as usize == world.size()));
        }
        report_and_close(world, before).await
    });
    for size in [8usize, 64, 256] {
        let begun = Instant::now();
        let [memory, sockets] = figures(size, &[]);
        println!(
            "{size} ranks join, allreduce and close in {:.2?}, each with at most {:.1} MiB and {sockets} sockets",
            begun.elapsed(),
            memory as f64 / MIB as f64
        );
        assert!(memory < 16 * MIB);
        // Beside the links: the listener, and the signal pipes of the two runtimes.
        assert!(sockets <= 2 * size.ilog2() as usize + 8);
    }
}

/// Its blocks are too long to travel by way of other ranks, so every pair is linked.
async fn alltoall() -> Result<()> {
    const BLOCK: usize = 8 * KIB;
    let (world, before) = join().await?;
    let (rank, size) = (world.rank(), world.size());
    let sent: Vec<_> = (0..size).flat_map(|to| pattern(BLOCK, rank * size + to)).collect();
    let mut received = vec![0; sent.len()];
    world.alltoall(&sent, &mut received).await?;
    for (from, block) in received.chunks(BLOCK).enumerate() {
        assert_pattern(block, BLOCK, from * size + rank);
    }
    drop((sent, received));
    report_and_close(world, before).await
}

#[test]
#[ignore = "starts 128 processes"]
fn memory_is_one_pool_and_a_little_for_each_peer_in_use() {
    /// As docs/troubleshooting.md gives them.
    const FIXED: usize = 4 * MIB + 768 * KIB;
    const PER_PEER: usize = 160 * KIB;
    as_rank(alltoall());
    for size in [8, 32, 128] {
        let [memory, sockets] = figures(size, &["prlimit", "--nofile=256:"]);
        println!(
            "{size} ranks that are all linked take {:.1} MiB each",
            memory as f64 / MIB as f64
        );
        assert!(sockets >= size, "not every pair is linked");
        assert!(memory <= FIXED + (size - 1) * PER_PEER);
    }
}

/// The test above has a soft limit, which a rank raises.
#[test]
#[ignore = "starts 128 processes"]
fn a_hard_limit_on_descriptors_is_an_error_that_says_how_many_are_needed() {
    as_rank(alltoall());
    let mut job = start(128, &["prlimit", "--nofile=32:32"]);
    job.expect((0..128).map(|process| (process, Ending::Status(1))));
    for output in (0..128).map(|process| job.output(process)) {
        let error = output.lines().find(|line| line.starts_with("Error:")).unwrap();
        assert_says(&error, &["needs 160 descriptors", "the limit is 32", "ulimit -n"]);
    }
}
