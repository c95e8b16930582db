//! Test hosts: network namespaces on a bridge, inside an outer namespace that reaches nothing else.

use std::{
    process::{self, Child, Command},
    time::Duration,
};

use super::{Processes, Transport, marks::FOLDER};

/// On the first host. The namespace is new, so the port is free.
const ROOT: &str = "10.77.0.1:7000";

/// The hosts are called `host0`, `host1` and so on. They end with the outer namespace.
pub struct Network {
    /// The processes that keep the hosts' namespaces alive.
    hosts: Vec<Child>,
}

fn run(words: &[&str]) -> String {
    let output = Command::new(words[0]).args(&words[1..]).output();
    let output = output.unwrap_or_else(|error| panic!("{}: {error}. Run tests/slow", words[0]));
    assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn run_line(line: &str) -> String {
    run(&line.split(' ').collect::<Vec<_>>())
}

impl Network {
    /// Starts the current test again as the first process of new namespaces, where it runs `test`.
    pub fn of(hosts: usize, test: impl FnOnce(&Self)) {
        Self::within(2 * Processes::TIME_LIMIT, hosts, test);
    }

    /// Likewise, with another time limit. Lines of the test that begin with `report` are passed on.
    pub fn within(time_limit: Duration, hosts: usize, test: impl FnOnce(&Self)) {
        const INSIDE: &str = "CONFORMANCE_NETWORK";
        if std::env::var_os(INSIDE).is_none() {
            let mut outer = Processes::new(1, Transport::SHM.loopback, time_limit);
            let wrapper =
                ["env", "-u", FOLDER, "unshare", "-numpf", "--mount-proc", "--kill-child"];
            let inside = outer.start_under(&wrapper, 0, &[(INSIDE, "1")]);
            outer.expect_success([inside]);
            outer
                .output(inside)
                .lines()
                .filter(|line| line.starts_with("report"))
                .for_each(|line| println!("{line}"));
            return super::assert_says(&outer.output(inside), &["1 passed"]);
        }
        assert_eq!(process::id(), 1, "the machine's own network must be left alone");
        run_line("ip link set lo up");
        run_line("ip link add switch up type bridge");
        let mut network = Self { hosts: Vec::new() };
        (0..hosts).for_each(|_| network.add_host());
        test(&network);
    }

    fn add_host(&mut self) {
        let host = self.hosts.len();
        let name = format!("host{host}");
        let mut keeper = Command::new("sleep");
        super::os::become_host(keeper.arg("infinity"), name);
        self.hosts.push(keeper.spawn().unwrap());
        let id = self.hosts[host].id();
        run_line(&format!("ip link add port{host} type veth peer name eth0 netns {id}"));
        run_line(&format!("ip link set port{host} master switch up"));
        self.run_on(host, &format!("ip address add 10.77.0.{}/24 dev eth0", host + 1));
        self.run_on(host, "ip link set eth0 up");
        self.run_on(host, "ip link set lo up");
    }

    /// Joins two hosts directly, by interfaces called `name` that are down.
    pub fn add_cable(&self, name: &str, hosts: [usize; 2]) {
        let [first, second] = hosts.map(|host| self.hosts[host].id());
        run_line(&format!(
            "ip link add {name} netns {first} type veth peer name {name} netns {second}"
        ));
    }

    fn entering(&self, host: usize) -> String {
        format!("nsenter --net --uts --target {}", self.hosts[host].id())
    }

    pub fn run_on(&self, host: usize, line: &str) -> String {
        run_line(&format!("{} {line}", self.entering(host)))
    }

    /// Starts one rank on each host in `placement`, which begins with host 0.
    pub fn start(&self, placement: &[usize], variables: &[(&str, &str)]) -> Processes {
        let mut job = Processes::of(placement.len());
        for (rank, &host) in placement.iter().enumerate() {
            let entering = self.entering(host);
            let wrapper: Vec<_> = entering.split(' ').collect();
            job.start_under(&wrapper, rank, &[variables, &[("RANKWIRE_ROOT", ROOT)]].concat());
        }
        job
    }

    /// Starts one rank of `job` on `host`, through a `wrapper` that may be empty.
    pub fn start_rank(
        &self,
        job: &mut Processes,
        host: usize,
        rank: usize,
        wrapper: &[&str],
        variables: &[(&str, &str)],
    ) -> usize {
        let entering = self.entering(host);
        let wrapper: Vec<_> = entering.split(' ').chain(wrapper.iter().copied()).collect();
        job.start_under(&wrapper, rank, &[&[("RANKWIRE_ROOT", ROOT)], variables].concat())
    }

    /// From now on, the packets between hosts that match an nftables `condition` vanish.
    pub fn drop_packets(&self, condition: &str) {
        for host in 0..self.hosts.len() {
            self.run_on(host, "nft add table inet faults");
            self.run_on(
                host,
                "nft add chain inet faults in { type filter hook input priority 0 ; }",
            );
            self.run_on(
                host,
                &format!("nft add rule inet faults in iif eth0 {condition} counter drop"),
            );
        }
    }

    pub fn dropped_packets(&self) -> usize {
        let on_host = |host| {
            let rules = self.run_on(host, "nft list table inet faults");
            let count = rules.split_whitespace().skip_while(|&word| word != "packets").nth(1);
            count.unwrap().parse::<usize>().unwrap()
        };
        (0..self.hosts.len()).map(on_host).sum()
    }
}

/// What this rank's host has sent and received. With two hosts, that is all that crossed.
pub fn bytes_on_the_wire() -> u64 {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    let counters: Vec<u64> = row.split_whitespace().map(|word| word.parse().unwrap()).collect();
    counters[0] + counters[8]
}
