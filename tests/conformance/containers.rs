//! Ranks in containers of one host. `tests/slow` runs those that need root.

use std::{fs, time::Duration};

use rankwire::internals::is_crowded;

use crate::{harness::processor_time, harness::*, hosts::check_traffic};

/// Every pair must share memory, also for buffers that are read in place.
async fn check_shared_memory() -> Result<()> {
    let world = rankwire::init().await?;
    check_traffic(&world).await?;
    let mut shared = world.alloc::<u32>(4 * MIB)?;
    shared.fill(1);
    world.allreduce(&mut shared, Sum).await?;
    assert!(shared.iter().all(|&sum| sum as usize == world.size()));
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        assert_eq!(world.route(peer).await?.transport(), "shm");
    }
    world.close().await
}

fn run_under(wrappers: &[&[&str]]) {
    let mut job = Processes::of(wrappers.len());
    for (rank, wrapper) in wrappers.iter().enumerate() {
        job.start_under(wrapper, rank, &[]);
    }
    job.expect_success(0..wrappers.len());
}

#[test]
#[ignore = "needs root"]
fn a_tiny_and_full_dev_shm_has_no_effect() {
    as_rank(async {
        let refusal = fs::write("/dev/shm/more", [0]).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::StorageFull);
        check_shared_memory().await
    });
    const FILLING: &str = r#"mount -t tmpfs -o size=1m tiny /dev/shm &&
        head -c 1M /dev/zero > /dev/shm/filler && exec "$@""#;
    run_under(&[&["unshare", "--mount", "sh", "-c", FILLING, "sh"][..]; 3]);
}

/// Two of them are process 1, so a rank that trusted a process id would read the wrong memory.
#[test]
#[ignore = "needs root"]
fn ranks_in_other_pid_and_user_namespaces_share_memory() {
    as_rank(check_shared_memory());
    let own_ids = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];
    run_under(&[&[], &own_ids, &own_ids, &["unshare", "--user", "--map-root-user"]]);
}

/// This counts the rank's own processor time, which other programs on the machine do not add to.
#[test]
fn eight_ranks_on_two_cores_give_the_core_away() {
    const BARRIERS: u32 = 200;
    /// A waiter that kept its core would spend a slice of the scheduler on each round of a barrier.
    const SHORTEST_SLICE: Duration = Duration::from_micros(750);
    as_rank(async {
        keep_to_cores(2);
        let world = rankwire::init().await?;
        assert!(is_crowded(&world));
        world.barrier().await?;
        let before = processor_time();
        for _ in 0..BARRIERS {
            world.barrier().await?;
        }
        let each = (processor_time() - before) / BARRIERS;
        assert!(each < SHORTEST_SLICE, "a barrier takes {each:?} of processor time");
        world.close().await
    });
    run_under(&[&[][..]; 8]);
}

/// The ranks see a stand-in for `/sys/fs/cgroup`, so the machine's own groups are left alone.
#[test]
#[ignore = "needs root"]
fn ranks_under_a_quota_of_one_core_give_it_away_though_each_has_its_own() {
    as_rank(async {
        let world = rankwire::init().await?;
        assert_eq!(is_crowded(&world).to_string(), std::env::var("CROWDED").unwrap());
        world.barrier().await?;
        world.close().await
    });
    assert!(std::thread::available_parallelism().unwrap().get() >= 2, "this needs two cores");
    for (quota, crowded) in [("100000", "true"), ("200000", "false")] {
        let (mut job, groups) = (Processes::of(2), tempfile::tempdir().unwrap());
        fs::create_dir(groups.path().join("cpu")).unwrap();
        for (file, text) in [
            ("cpu.max", format!("{quota} 100000\n")),
            ("cpu/cpu.cfs_quota_us", format!("{quota}\n")),
            ("cpu/cpu.cfs_period_us", "100000\n".into()),
        ] {
            fs::write(groups.path().join(file), text).unwrap();
        }
        let wrapper = with_mounted(groups.path().to_str().unwrap(), "/sys/fs/cgroup");
        let ranks = [0, 1].map(|rank| job.start_under(&wrapper, rank, &[("CROWDED", crowded)]));
        job.expect_success(ranks);
    }
}
