//! Test hosts `h0`, `h1`, ..: network namespaces on two bridges, in an outer one that reaches nothing.

use std::{
    env, fs,
    process::{self, Command},
    thread,
};

use crate::harness::{Finished, Launch, RANKWIRE, wait_until};

const INSIDE: &str = "DOCTOR_TEST_INSIDE";

pub struct Testbed {
    /// The processes that keep the hosts' namespaces alive.
    keepers: Vec<String>,
}

/// Starts the current test again in new namespaces, where it runs `test`. All ends with them.
///
/// Host `n` has `eth0` at 10.77.0.`n + 1`.
#[allow(clippy::zombie_processes, reason = "they end with the outer namespace")]
pub fn on_hosts(count: usize, test: impl FnOnce(&Testbed)) {
    if env::var_os(INSIDE).is_none() {
        let output = Command::new("timeout")
            .args(["--signal=KILL", "180", "unshare", "-numpf", "--mount-proc", "--kill-child"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--ignored", "--nocapture"])
            .env(INSIDE, "1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        print!("{text}");
        return assert!(output.status.success() && text.contains("1 passed"));
    }
    assert_eq!(process::id(), 1, "the machine's own network must be left alone");
    let mut testbed = Testbed { keepers: Vec::new() };
    for host in 0..count {
        let keeper = Command::new("unshare").args(["-nu", "sleep", "infinity"]).spawn().unwrap();
        let name = format!("/proc/{}/comm", keeper.id());
        wait_until("a host", || fs::read_to_string(&name).unwrap() == "sleep\n");
        testbed.keepers.push(keeper.id().to_string());
        testbed.shell(host, &format!("hostname h{host}; ip link set lo up"));
    }
    testbed.add_network(0);
    test(&testbed);
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Testbed {
    /// Gives each host `eth<number>`, in 10.77.`number`.0/24.
    pub fn add_network(&self, number: usize) {
        let outside = |script: String| succeed(Command::new("sh").args(["-ec", &script]));
        outside(format!("ip link add switch{number} up type bridge"));
        for (host, keeper) in self.keepers.iter().enumerate() {
            let (port, device) = (format!("port{number}-{host}"), format!("eth{number}"));
            outside(format!(
                "ip link add {port} type veth peer name {device} netns {keeper}
                ip link set {port} master switch{number} up"
            ));
            let address = format!("10.77.{number}.{}/24", host + 1);
            self.shell(
                host,
                &format!("ip address add {address} dev {device}; ip link set {device} up"),
            );
        }
        // The kernel takes up to a second to notice a carrier.
        for keeper in &self.keepers {
            wait_until("a carrier", || {
                let show = ["-n", "-t", keeper, "ip", "link", "show", &format!("eth{number}")];
                let shown = Command::new("nsenter").args(show).output().unwrap().stdout;
                String::from_utf8_lossy(&shown).contains("state UP")
            });
        }
    }

    pub fn shell(&self, host: usize, script: &str) {
        succeed(Command::new("nsenter").args([
            "-n",
            "-u",
            "-t",
            &self.keepers[host],
            "sh",
            "-ec",
            script,
        ]));
    }

    /// Adds an nftables rule for the packets that come in to `host`.
    pub fn filter(&self, host: usize, rule: &str) {
        let chain = "add chain inet faults in { type filter hook input priority 0; }";
        self.shell(
            host,
            &format!("nft 'add table inet faults; {chain}; add rule inet faults in {rule}'"),
        );
    }

    pub fn doctor_on(&self, host: usize, options: &str) -> Launch {
        Launch::new("nsenter").with(|command| {
            command.args(["-n", "-u", "-t", &self.keepers[host], RANKWIRE, "doctor"]);
            command.args(options.split_whitespace())
        })
    }

    /// The ranks of a job with rank `r` on `placement[r]`, which begins with host 0.
    pub fn ranks(&self, placement: &[usize], options: &str) -> Vec<Launch> {
        let rank = |(rank, &host): (usize, &usize)| {
            self.doctor_on(host, options).with(|command| {
                command.env("RANKWIRE_RANK", rank.to_string());
                command.env("RANKWIRE_SIZE", placement.len().to_string());
                command.envs([("RANKWIRE_ROOT", "10.77.0.1:7000"), ("RANKWIRE_SECRET", "test")]);
                command.env("RANKWIRE_PEER_TIMEOUT", "3s")
            })
        };
        placement.iter().enumerate().map(rank).collect()
    }
}

/// Returns rank 0's outcome. The others must succeed in silence on stdout.
pub fn run(ranks: impl IntoIterator<Item = Launch>) -> Finished {
    let running: Vec<_> = ranks.into_iter().map(Launch::start).collect();
    let mut finished = running.into_iter().map(|rank| rank.finish());
    let root = finished.next().unwrap();
    println!("{}", root.text());
    finished.for_each(|other| assert_eq!(other.expect_code(0).text(), ""));
    root
}
