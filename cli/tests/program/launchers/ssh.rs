//! `rankwire run` over OpenSSH.

use std::fs;

use crate::harness::{Launch, wait_until};
use crate::launchers::testbed::{HOSTS, Testbed, expect_job, on_two_hosts};
use crate::run::remote_jobs::Remote;

fn over_ssh(test: impl FnOnce(&Testbed, Remote)) {
    on_two_hosts(|testbed| {
        let ssh = testbed.start_ssh();
        test(testbed, Remote(&|| Launch::rankwire("run --ssh").with(|command| command.arg(&ssh))));
    });
}

macro_rules! with_openssh {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs root and sshd"]
        fn $name() {
            over_ssh(|_, remote| remote.$name());
        }
    )*};
}

with_openssh! {
    words_travel_as_data
    the_secret_is_on_no_command_line
    lines_stay_whole
    input_goes_to_rank_0
    input_that_the_rank_does_not_read_stays
    a_warning_to_every_process_leaves_the_job_running
    a_hosts_leftovers_wait_for_the_other_hosts
    a_failed_rank_is_named_with_its_host
    nothing_is_left
    keeping_going_survives_a_lost_host
    lost_ranks_are_replaced_on_their_hosts
    ctrl_z_stops_every_host
    the_trace_holds_every_hosts_calls
}

#[test]
#[ignore = "needs root and sshd"]
fn ranks_find_each_other_whatever_their_hosts_are_called() {
    over_ssh(|testbed, remote| {
        // As with Docker: a bridge that leads nowhere, with one address on all hosts, listed first.
        for (index, host) in HOSTS.into_iter().enumerate() {
            testbed.shell(
                host,
                &format!(
                    "ip address flush dev eth0; ip address add 172.17.0.1/16 dev eth0 scope link
                    ip address add 10.77.0.{}/24 dev eth0",
                    index + 1
                ),
            );
        }
        let hostfile = "alias slots=2\nroot@10.77.0.2:2\nlocalhost\nalias\n";
        expect_job(
            remote.run("--hostfile hosts").write("hosts", hostfile),
            &["h1", "h1", "h2", "h2", "login", "h1"],
        );
        expect_job(remote.run("--hosts localhost,h2"), &["login", "h2"]);
        expect_job(remote.run("--hosts h2:2"), &["h2", "h2"]);
    });
}

#[test]
#[ignore = "needs root and sshd"]
fn each_obstacle_is_named_with_its_host_and_remedy() {
    over_ssh(|testbed, remote| {
        let expect = |launch: Launch, phrases: &[&str]| {
            let job = launch.start().settle();
            assert_eq!(job.text(), "", "a rank has started");
            job.expect_error(phrases);
        };
        expect(
            remote.run("--hosts h1,nowhere echo"),
            &["on nowhere", "Could not resolve", "Check the name"],
        );
        expect(
            remote.run("--hosts h1,10.77.0.9 echo"),
            &["on 10.77.0.9", "No route to host", "runs sshd"],
        );
        expect(
            remote.run("--hosts h2 --remote-rankwire /absent echo"),
            &["on h2", "/absent", "Install rankwire"],
        );

        // This folder is empty on h2.
        testbed.shell("login", "mkdir -p own/work; cp /bin/true own/solver");
        testbed.shell("h2", "mount -t tmpfs none own");
        let launch =
            remote.run("--hosts h1,h2").with(|command| command.arg(testbed.path("own/solver")));
        expect(launch, &["on h2", "own/solver", "no such file", "copy it"]);
        let launch = remote
            .run("--hosts h1,h2 echo")
            .with(|command| command.current_dir(testbed.path("own/work")));
        expect(launch, &["on h2", "cannot enter the working directory", "own/work"]);

        fs::write(testbed.path("h2/.bashrc"), "echo Welcome to h2").unwrap();
        let job = remote.run("--hosts h1,h2 echo rank").run().expect_code(0);
        assert_eq!(job.text(), "rank\nrank\n");
        assert!(
            job.stderr.contains("on h2: a shell start-up file prints `Welcome to h2`"),
            "{}",
            job.stderr
        );

        fs::write(testbed.path("id.pub"), "").unwrap();
        expect(remote.run("--hosts h1 echo"), &["on h1", "Permission denied", "ssh-copy-id h1"]);
        fs::write(testbed.path("known_hosts"), "").unwrap();
        expect(
            remote.run("--hosts h1 echo"),
            &["Host key verification failed", "Run `ssh h1` once"],
        );
    });
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_that_falls_silent_ends_the_job() {
    on_two_hosts(|testbed| {
        // These win over the launcher's own, slower options.
        let ssh = format!(
            "{} -oServerAliveInterval=2 -oServerAliveCountMax=2",
            testbed.start_ssh().display()
        );
        let remote = Remote(&|| Launch::rankwire("run --ssh").with(|command| command.arg(&ssh)));
        let mut job = remote.script("--hosts h1,h2", "echo > ready$rank; exec sleep 600").start();
        job.await_line("ready1");
        testbed.shell("login", "ip link set port2 nomaster");
        wait_until("the launcher's exit", || job.child.try_wait().unwrap().is_some());
        // The host now learns that the connection was closed, and cleans up.
        testbed.shell("login", "ip link set port2 master switch");
        job.settle().expect_error(&["lost the connection to h2", "not responding"]);
    });
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_under_two_spellings_is_one_host() {
    over_ssh(|testbed, remote| {
        expect_job(remote.run("--hosts h1,alias,root@10.77.0.1,h2"), &["h1", "h1", "h1", "h2"]);
        let script = "grep Cpus_allowed_list /proc/self/status";
        let cores = |hosts| {
            remote.script(&format!("--bind-to hwthread -H {hosts}"), script).run().expect_code(0)
        };
        assert_eq!(cores("h1,alias").sorted_lines(), cores("h1:2").sorted_lines());

        testbed.shell("login", "echo 10.77.0.254 head.example.org >> hosts");
        let launch = Launch::rankwire("run --ssh false --hosts head.example.org,10.77.0.254,login");
        expect_job(launch, &["login"; 3]);
    });
}

#[test]
#[ignore = "needs root and sshd"]
fn forty_hosts_behind_one_jump_host_all_log_in() {
    over_ssh(|testbed, remote| {
        // A second sshd, on another port, that drops logins sooner than by default.
        testbed.serve(
            "h1",
            "exec /usr/sbin/sshd -D -e -f /dev/null -p 2222 -h $PWD/host_key -o MaxStartups=4 \
             -o AuthorizedKeysFile=$PWD/id.pub -o StrictModes=no -o PidFile=none -o UsePAM=no",
        );
        wait_until("sshd", || std::net::TcpStream::connect(("h1", 2222)).is_ok());
        testbed.shell(
            "login",
            r#"printf '%s\n' 'Host n*' 'HostName h2' "ProxyCommand $PWD/ssh -p 2222 -W %h:22 h1" >> ssh_config"#,
        );
        let job = remote.script("--hosts n[1-40]", "echo $rank").start().settle().expect_code(0);
        assert_eq!(job.text().lines().count(), 40);
        assert!(testbed.shell("login", "cat servers.log").contains("MaxStartups"));

        let launch =
            remote.script("--hostfile hosts", "echo ${SSH_CONNECTION##* } $RANKWIRE_INTERFACES");
        let job = launch.write("hosts", "h1 port=2222 ifhn=h1").run().expect_code(0);
        assert_eq!(job.text(), "2222 10.77.0.1\n");
    });
}
