//! Jobs on test hosts whose network has a fault.

use serde_json::json;

use crate::doctor::reading::*;
use crate::doctor::terminal::on_a_terminal;
use crate::doctor::testbed::{on_hosts, run};

#[test]
#[ignore = "needs root and network namespaces"]
fn interfaces_are_those_of_the_namespace() {
    on_hosts(1, |hosts| {
        hosts.shell(
            0,
            "ip link set eth0 mtu 1400; ip link add near type veth peer name far; ip link set near up",
        );
        let host = report(hosts.doctor_on(0, "--json").run(), 0);
        let interface = |name| items(&host["interfaces"]).find(|own| own["name"] == name).unwrap();
        let eth0 = interface("eth0");
        assert_eq!([&eth0["state"], &eth0["mtu"]], [&json!("up"), &json!(1400)]);
        assert_eq!(eth0["speed_mbits"], 10_000, "what a veth claims");
        assert_eq!(eth0["addresses"][0], json!({"ip": "10.77.0.1", "prefix": 24, "allowed": true}));
        assert_eq!(
            [&interface("near")["state"], &interface("far")["state"]],
            ["no_carrier", "down"]
        );
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_blocked_pair_fails_and_the_rest_are_measured() {
    on_hosts(3, |hosts| {
        hosts.filter(1, "ip saddr 10.77.0.3 drop");
        hosts.filter(2, "ip saddr 10.77.0.2 drop");
        let report = report(run(hosts.ranks(&[0, 1, 2, 1], "--json")), 1);
        assert_eq!(flagged(&report, "broken"), [[1, 2], [2, 3]]);
        let words = ["rank 1 on h1", "rank 2 on h2", "10.77.0.3:", "RANKWIRE_PORTS"];
        expect_words(&pair(&report, [1, 2])["error"], &words);
        (1..4).for_each(|rank| expect_working(&report, [0, rank], "tcp"));
        expect_working(&report, [1, 3], "shm");
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_rank_that_loses_large_packets_to_rank_0_reports_through_another() {
    on_hosts(3, |hosts| {
        hosts.filter(0, "ip saddr 10.77.0.2 meta length > 1000 drop");
        let report = report(run(hosts.ranks(&[0, 1, 2], "--json")), 1);
        assert_eq!(flagged(&report, "broken"), [[0, 1]]);
        expect_words(&pair(&report, [0, 1])["error"], &["MTU"]);
        expect_working(&report, [1, 2], "tcp");
        assert_eq!(report["hosts"][1]["name"], "h1");
    });
}

#[test]
#[ignore = "needs root, network namespaces and tc"]
fn a_rate_limited_host_is_slow() {
    on_hosts(3, |hosts| {
        hosts.shell(2, "tc qdisc add dev eth0 root tbf rate 16mbit burst 16kb latency 200ms");
        let report = report(run(hosts.ranks(&[0, 1, 2], "--json")), 0);
        let slow = flagged(&report, "slow");
        assert!(slow.contains(&[0, 2]) && slow.contains(&[1, 2]), "{slow:?}");
        // 2 MB/s, and a burst's worth for nothing.
        let limited = pair(&report, [0, 2])["bandwidth_gbs"][1].as_f64().unwrap();
        assert!(limited < 0.0025, "{limited}");
    });
}

#[test]
#[ignore = "needs root and network namespaces"]
fn a_fall_back_on_one_host_is_flagged_there_alone() {
    on_hosts(2, |hosts| {
        let mut ranks = hosts.ranks(&[0, 0, 1, 1], "--json");
        let confined = refusing(ranks.pop().unwrap(), libc::SYS_memfd_create);
        let report = report(run(ranks.into_iter().chain([confined])), 0);
        assert_eq!(flagged(&report, "fallback"), [[2, 3]]);
        expect_words(&pair(&report, [2, 3])["fallback"], &["not shm", "rank 3 on h1"]);
        expect_working(&report, [0, 1], "shm");
    });
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn a_second_interface_is_flagged_only_while_it_is_unused() {
    on_hosts(2, |hosts| {
        hosts.add_network(1);
        let examine = |interfaces| {
            let ranks = hosts.ranks(&[0, 1], "--json").into_iter();
            let ranks =
                ranks.map(|rank| rank.with(|own| own.env("RANKWIRE_INTERFACES", interfaces)));
            report(run(ranks), 0)
        };
        let both = examine("");
        assert_eq!(items(&pair(&both, [0, 1])["rails"][0]).count(), 2);
        assert!(flagged(&both, "unused_interface").is_empty());

        let expect_unused = |report, remedy| {
            let [problem] = problems(&report, "unused_interface")[..] else { panic!("{report}") };
            expect_words(&problem["detail"], &["eth1 on h0 and eth1 on h1", "only eth0"]);
            expect_words(&problem["remedy"], &[remedy]);
        };
        expect_unused(examine("eth0"), "RANKWIRE_INTERFACES");
        (0..2).for_each(|host| hosts.filter(host, "iif eth1 drop"));
        expect_unused(examine(""), "firewall");
    });
}

#[test]
#[ignore = "needs root, network namespaces and tc"]
fn a_larger_job_is_summarised_by_host() {
    on_hosts(2, |hosts| {
        // Narrow links get short bursts, which spares the processor.
        let narrow = "ip link set lo mtu 1500
            for own in lo eth0; do tc qdisc add dev $own root tbf rate 64mbit burst 16kb latency 1s; done";
        (0..2).for_each(|host| hosts.shell(host, narrow));
        let placement: Vec<_> = (0..13).map(|rank| rank / 7).collect();
        let ranks = hosts.ranks(&placement, "").into_iter();
        let ranks = ranks.map(|rank| {
            rank.with(|own| {
                own.env_remove("RANKWIRE_PEER_TIMEOUT").env("RANKWIRE_TRANSPORTS", "tcp")
            })
        });
        let finished = run(ranks).expect_code(0);
        let text = finished.text().split_whitespace().collect::<Vec<_>>().join(" ");
        for words in [
            "transport h0 h1 h0, ranks 0-6 tcp tcp h1, ranks 7-12 tcp tcp",
            "tcp within a host 36 36",
            "tcp between hosts 42 42",
            "78 pairs checked",
        ] {
            assert!(text.contains(words), "{words}");
        }
    });
}

#[test]
#[ignore = "needs root, network namespaces and tc"]
fn a_long_run_shows_its_progress_on_a_terminal() {
    on_hosts(1, |hosts| {
        // No run can end within the bar's delay at this rate.
        hosts.shell(0, "ip link set lo mtu 1500");
        hosts.shell(0, "tc qdisc add dev lo root tbf rate 4mbit burst 16kb latency 1s");
        let launch = hosts.doctor_on(0, "-n 2").with(|own| own.env("RANKWIRE_TRANSPORTS", "tcp"));
        let shown = on_a_terminal(launch);
        assert!(
            shown.contains("0/1 timing pairs") && shown.contains("1 pair checked"),
            "{shown:?}"
        );
    });
}
