//! The hosts `h1` and `h2`: namespaces on a bridge, in an outer one, `login`, that reaches nothing else.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Finished, Launch, RANKWIRE, wait_until};
use crate::run::reports::{Report, Reports, serve_if_rank};

const INSIDE: &str = "LAUNCHER_TEST_INSIDE";
const SECONDS: &str = "300";
pub const HOSTS: [&str; 2] = ["h1", "h2"];
const NAMES: &str = "127.0.0.1 localhost\n10.77.0.1 h1\n10.77.0.2 h2\n10.77.0.254 login\n";
pub const BENCH: [&str; 8] = [RANKWIRE, "bench", "allreduce", "-b", "8", "-e", "8", "--json"];

pub struct Testbed {
    folder: TempDir,
    /// The processes that keep the hosts' namespaces alive.
    keepers: Vec<u32>,
}

/// Starts the current test again in new namespaces, where it runs `test`. All ends with them.
pub fn on_two_hosts(test: impl FnOnce(&Testbed)) {
    serve_if_rank();
    if env::var_os(INSIDE).is_none() {
        let scratch = tempfile::tempdir().unwrap();
        let output = Command::new("timeout")
            .args(["--signal=KILL", SECONDS, "unshare", "-numpf", "--mount-proc", "--kill-child"])
            // As the first process, the shell reaps orphans.
            .args(["bash", "-c", r#""$@"; exit $?"#, "init"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--ignored", "--nocapture"])
            .envs([(INSIDE, "1".as_ref()), ("TMPDIR", scratch.path())])
            .env("XDG_CONFIG_HOME", scratch.path())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
    assert_eq!(parent_id(), 1, "the machine's own network must be left alone");
    let mut testbed = Testbed { folder: tempfile::tempdir().unwrap(), keepers: Vec::new() };
    fs::write(testbed.path("hosts"), NAMES).unwrap();
    fs::write(testbed.path("nsswitch.conf"), "passwd: files\ngroup: files\nhosts: files\n")
        .unwrap();
    testbed.shell(
        "login",
        "hostname login; mount -t tmpfs none /run; mkdir /run/sshd
        mount --bind hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf
        ip link set lo up; ip link add switch up type bridge; ip address add 10.77.0.254/24 dev switch",
    );
    HOSTS.into_iter().for_each(|host| testbed.add_host(host));
    test(&testbed);
}

/// The folder that `tests/slow` has installed `library` in.
pub fn installed(library: &str) -> PathBuf {
    PathBuf::from(env::var_os("LAUNCHER_TEST_PEERS").expect("run `tests/slow launchers`"))
        .join(library)
}

impl Testbed {
    #[allow(clippy::zombie_processes, reason = "they end with the outer namespace")]
    fn add_host(&mut self, host: &str) {
        let keeper =
            Command::new("unshare").args(["-num", "sleep", "infinity"]).spawn().unwrap().id();
        wait_until("a host", || {
            fs::read_to_string(format!("/proc/{keeper}/comm")).unwrap() == "sleep\n"
        });
        self.keepers.push(keeper);
        let number = self.keepers.len();
        self.shell(
            "login",
            &format!("ip link add port{number} type veth peer name eth0 netns {keeper}; ip link set port{number} master switch up"),
        );
        self.shell(
            host,
            &format!("hostname {host}; ip link set lo up; ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up"),
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The arguments with which `nsenter` runs a command on `host`, in the caller's directory.
    fn entering(&self, host: &str) -> Vec<String> {
        let keeper = HOSTS.iter().position(|known| *known == host).map(|index| self.keepers[index]);
        let target = keeper.unwrap_or(std::process::id());
        ["--net", "--uts", "--target", &target.to_string()].map(String::from).into()
    }

    pub fn launch_on(&self, host: &str) -> Launch {
        Launch::new("nsenter").with(|command| command.args(self.entering(host)))
    }

    fn script(&self, host: &str, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command
            .arg("--mount")
            .args(self.entering(host))
            .args(["sh", "-ec", &format!("cd \"$0\"; {script}")])
            .arg(self.folder.path());
        command.stdin(Stdio::null());
        command
    }

    /// Runs `script` in the testbed's folder, and returns its output if it succeeds.
    pub fn try_shell(&self, host: &str, script: &str) -> Result<String, String> {
        let output = self.script(host, script).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub fn shell(&self, host: &str, script: &str) -> String {
        self.try_shell(host, script).unwrap_or_else(|errors| panic!("{script}: {errors}"))
    }

    /// Starts a server. What it prints is shown if the test fails.
    #[allow(clippy::zombie_processes, reason = "they end with the outer namespace")]
    pub fn serve(&self, host: &str, script: &str) {
        let log = File::options().create(true).append(true).open(self.path("servers.log")).unwrap();
        self.script(host, script).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    }

    /// Starts sshd on both hosts, and returns a client named `ssh` that logs in there.
    pub fn start_ssh(&self) -> PathBuf {
        self.shell(
            "login",
            r#"for key in host_key id; do ssh-keygen -q -t ed25519 -N '' -f $key; done
            echo "* $(cat host_key.pub)" > known_hosts
            printf '#!/bin/sh\nexec /usr/bin/ssh -F %s/ssh_config "$@"\n' "$PWD" > ssh; chmod +x ssh
            printf '%s\n' "IdentityFile $PWD/id" "IdentitiesOnly yes" "IdentityAgent none" \
                "UserKnownHostsFile $PWD/known_hosts" "SendEnv LAUNCH_TEST_DIRECTORY" \
                "Host alias" "HostName h1" > ssh_config"#,
        );
        for host in HOSTS {
            self.serve(
                host,
                &format!(
                    "mkdir {host}; exec /usr/sbin/sshd -D -e -f /dev/null -h $PWD/host_key \
                     -o AuthorizedKeysFile=$PWD/id.pub -o StrictModes=no -o PidFile=none -o UsePAM=no \
                     -o AcceptEnv=LAUNCH_TEST_DIRECTORY \
                     -o \"SetEnv=HOME=$PWD/{host} XDG_CONFIG_HOME=$XDG_CONFIG_HOME TMPDIR=$TMPDIR\""
                ),
            );
            wait_until("sshd", || TcpStream::connect((host, 22)).is_ok());
        }
        self.path("ssh")
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = fs::read_to_string(self.path("servers.log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the servers said:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

/// Runs reporting ranks under `launcher`, and checks that rank r runs on `hosts[r]`.
#[track_caller]
pub fn expect_job(launcher: Launch, hosts: &[&str]) {
    let reports = Reports::new();
    launcher.with(|command| command.args(reports.rank())).start().settle().expect_code(0);
    expect_places(reports, hosts);
}

#[track_caller]
pub fn expect_places(reports: Reports, hosts: &[&str]) {
    let expected = hosts.iter().enumerate().map(|(rank, host)| {
        let lower = hosts[..rank].iter().filter(|other| *other == host).count();
        Report { host: host.to_string(), local_rank: [lower; 2] }
    });
    assert_eq!(reports.read(hosts.len()), expected.collect::<Vec<_>>());
}

/// Checks that `rankwire bench` joins the launcher's job of `size` ranks, and starts none.
#[track_caller]
pub fn expect_bench(launcher: Launch, size: usize) {
    expect_one_bench_report(
        &launcher.with(|command| command.args(BENCH)).start().settle().expect_code(0),
        size,
    );
}

#[track_caller]
pub fn expect_one_bench_report(job: &Finished, size: usize) {
    let report: Value = serde_json::from_str(job.text()).unwrap();
    assert_eq!(report["ranks"], size, "{report}");
}
