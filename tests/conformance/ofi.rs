//! Jobs over libfabric whose NICs fail, and hosts that have a fabric and cannot use it.

use std::{fs, os::unix::fs::symlink};

use rankwire::internals::transport_to;
use rankwire_testkit::*;

use crate::rdma::{join_and_talk_over, traffic, traffic_until, warnings};

const ONLY_OFI: (&str, &str) = ("RANKWIRE_TRANSPORTS", "ofi");
const OFI_OR_TCP: (&str, &str) = ("RANKWIRE_TRANSPORTS", "ofi,tcp");
const SHORT_TIMEOUT: (&str, &str) = ("RANKWIRE_PEER_TIMEOUT", "4s");
const PROVIDER: &str = "RANKWIRE_OFI_PROVIDER";

/// Goes through the stages, each until the pair has so many rails.
async fn follow(stages: &[usize]) -> Result<()> {
    let world = rankwire::init().await?;
    for (stage, &rails) in stages.iter().enumerate() {
        let count = async || Result::<_>::Ok(world.route(1 - world.rank()).await?.rails().len());
        println!("stage {stage}: {}", world.route(1 - world.rank()).await?);
        traffic_until(&world, async || Ok(count().await? == rails)).await?;
        traffic(&world).await?;
        mark(&format!("stage-{stage}-{}", world.rank()));
    }
    world.close().await
}

fn reach(job: &mut Processes, stage: usize) {
    job.until(|job| {
        (0..2).all(|rank| job.is_marked(&format!("stage-{stage}-{rank}"))).then_some(())
    });
}

#[test]
#[ignore = "needs libfabric"]
fn four_nics_are_used_and_each_may_be_lost_and_return() {
    as_rank(follow(&[4, 3, 4, 2]));
    let mut job = Processes::of(2);
    let lost = job.folder().to_owned();
    let common =
        [ONLY_OFI, SHORT_TIMEOUT, (PROVIDER, "strict"), strict_layer(), ("STRICT_NICS", "4")];
    job.start(0, &common);
    job.start(1, &[&common[..], &[("STRICT_LOST", lost.to_str().unwrap())]].concat());
    reach(&mut job, 0);
    job.mark("nic0");
    reach(&mut job, 1);
    let [warning] = &warnings(&job, 2)[..] else { panic!("not one warning") };
    assert_says(
        warning,
        &["nic0 (strict)", "moves to nic1 (strict), nic2 (strict), nic3 (strict)"],
    );
    fs::remove_file(lost.join("nic0")).unwrap();
    reach(&mut job, 2);
    job.mark("nic1");
    job.mark("nic3");
    job.expect_success(0..2);
}

#[test]
#[ignore = "needs libfabric and root"]
fn two_interfaces_each_carry_half_and_one_may_go_down() {
    as_rank(follow(&[2, 1, 2]));
    Network::of(2, |network| {
        network.add_cable("eth1", [0, 1]);
        for host in 0..2 {
            network.run_on(host, &format!("ip address add 10.78.0.{}/24 dev eth1", host + 1));
            network.run_on(host, "ip link set eth1 up");
        }
        // The kernel takes a moment to call it running, and libfabric lists no other.
        while (0..2).any(|host| !network.run_on(host, "ip link show eth1").contains("state UP")) {
            std::thread::yield_now();
        }
        let interface = ("RANKWIRE_INTERFACES", "eth0");
        let mut job =
            network.start(&[0, 1], &[ONLY_OFI, SHORT_TIMEOUT, (PROVIDER, "tcp"), interface]);
        reach(&mut job, 0);
        let table = network.run_on(0, "cat /proc/self/net/dev");
        let [first, second] = ["eth0:", "eth1:"].map(|name| {
            let mut words = table.split_whitespace().skip_while(|&word| word != name);
            words.nth(1).unwrap().parse::<f64>().unwrap()
        });
        assert!((0.4..0.6).contains(&(first / (first + second))), "{first} and {second} bytes");
        network.run_on(1, "ip link set eth1 down");
        reach(&mut job, 1);
        network.run_on(1, "ip link set eth1 up");
        job.expect_success(0..2);
    });
}

/// Runs two ranks on a host whose kernel shows a device with that `driver`, and returns their warnings.
fn on_a_host_with(
    class: &str,
    driver: &str,
    wrapper: &[&str],
    variables: &[(&str, &str)],
) -> Vec<String> {
    let mut job = Processes::of(2);
    let classes = job.folder().join("class");
    let device = classes.join(class).join("first/device");
    fs::create_dir_all(&device).unwrap();
    symlink(format!("../../../bus/pci/drivers/{driver}"), device.join("driver")).unwrap();
    let wrapper = [&with_mounted(classes.to_str().unwrap(), "/sys/class")[..], wrapper].concat();
    for rank in 0..2 {
        job.start_under(&wrapper, rank, &[&[OFI_OR_TCP], variables].concat());
    }
    job.expect_success(0..2);
    warnings(&job, 2)
}

#[track_caller]
fn assert_one(warnings: Vec<String>, phrases: &[&str]) {
    let [warning] = &warnings[..] else { panic!("not one warning: {warnings:?}") };
    assert_says(warning, phrases);
}

#[test]
#[ignore = "needs libfabric and root"]
fn a_host_with_efa_uses_it_unasked_and_the_route_names_each_nic() {
    as_rank(async {
        let world = rankwire::init().await?;
        traffic(&world).await?;
        assert_says(&world.route(1 - world.rank()).await?, &["ofi", "nic0 (efa)", "nic1 (efa)"]);
        meet(&world, "checked");
        world.close().await
    });
    assert_eq!(on_a_host_with("infiniband", "efa", &[], &[strict_layer()]), [""; 0]);
}

#[test]
#[ignore = "needs libfabric and root"]
fn a_fabric_that_cannot_be_used_is_one_warning_with_a_remedy() {
    as_rank(join_and_talk_over("tcp"));
    for (class, driver, name, provider) in [
        ("infiniband", "efa", "EFA", "efa"),
        ("infiniband", "hfi1", "Omni-Path", "opx"),
        ("cxi", "cxi_ss1", "Slingshot", "cxi"),
    ] {
        assert_one(
            on_a_host_with(class, driver, &[], &[]),
            &["tcp", name, &format!("fi_info -p '{provider}'")],
        );
    }

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    let no_library = [("LD_LIBRARY_PATH", folder.path().to_str().unwrap())];
    assert_one(
        on_a_host_with("infiniband", "efa", &[], &no_library),
        &["EFA", "cannot be loaded", "Install libfabric"],
    );

    let (limit, poor) = (["prlimit", "--memlock=65536"], [strict_layer(), ("STRICT_POOR", "1")]);
    assert_one(
        on_a_host_with("infiniband", "efa", &limit, &poor),
        &["limit is 64 KiB", "ulimit -l"],
    );
}

#[test]
#[ignore = "needs libfabric and root"]
fn a_host_with_another_device_never_loads_libfabric() {
    as_rank(async {
        join_and_talk_over("tcp").await?;
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so"));
        Ok(())
    });
    assert_eq!(on_a_host_with("infiniband", "mlx5_core", &[], &[]), [""; 0]);
}

on_transports!(loading_libfabric_leaves_the_signals_alone, Job::of(2).set(PROVIDER, "tcp").set("RANKWIRE_RDMA_DEVICES", "lo"), {
    #[ignore = "needs libfabric"]
    ofi: Transport::OFI,
});

async fn loading_libfabric_leaves_the_signals_alone(world: Comm) -> Result<()> {
    traffic(&world).await?;
    assert_eq!(transport_to(&world, 1 - world.rank()), Some("ofi"));
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    let caught = u64::from_str_radix(caught.trim(), 16).unwrap();
    assert_eq!(
        [libc::SIGINT, libc::SIGTERM, libc::SIGABRT].map(|signal| caught >> (signal - 1) & 1),
        [0; 3]
    );
    Ok(())
}
