//! Starts launchers under a time limit, and checks that they leave no process.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// Every process of a test inherits this variable, whose value is the test's own directory.
const MARK: &str = "LAUNCH_TEST_DIRECTORY";
/// Shell functions for the ranks' scripts.
const PRELUDE: &str =
    r#"rank=$RANKWIRE_RANK; await() { until [ -e "$1" ]; do sleep 0.02; done; }; "#;

/// A command with a working directory of its own, where its output is also kept.
pub struct Launch {
    pub command: Command,
    directory: TempDir,
}

impl Launch {
    pub fn new(program: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| File::create(directory.path().join(name)).unwrap();
        let mut command = Command::new(program);
        command.current_dir(&directory).env(MARK, directory.path()).env_remove("RANKWIRE_PORTS");
        // The made-up names of hosts must reach no name server.
        command.env("RES_OPTIONS", "attempts:0");
        command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        Self { command, directory }
    }

    /// `rankwire` with `words`, which are split at spaces.
    pub fn rankwire(words: &str) -> Self {
        Self::new(RANKWIRE).with(|command| command.args(words.split_whitespace()).process_group(0))
    }

    /// A job whose ranks run `script`, which can use `$rank` and `await FILE`.
    pub fn script(options: &str, script: &str) -> Self {
        Self::rankwire(&format!("run {options} sh -c"))
            .with(|command| command.arg(format!("{PRELUDE}{script}")))
    }

    /// A shell that runs `script`, in which `$0` is the launcher.
    pub fn shell(script: &str) -> Self {
        Self::new("bash").with(|command| command.args(["-c", script, RANKWIRE]))
    }

    /// A job whose ranks run the test `name` of this binary, which tells by [`rank`] that it is one.
    pub fn test_as_ranks(options: &str, name: &str) -> Self {
        Self::rankwire(&format!("run {options}")).with(|command| {
            command.arg(env::current_exe().unwrap()).args(["--exact", name, "--nocapture"])
        })
    }

    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    pub fn write(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn start(mut self) -> Running {
        Running { child: self.command.spawn().unwrap(), directory: self.directory }
    }

    pub fn run(self) -> Finished {
        self.start().finish()
    }
}

pub struct Running {
    pub child: Child,
    directory: TempDir,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn create(&self, name: &str) {
        File::create(self.path(name)).unwrap();
    }

    /// Waits until the file holds a whole line, and returns that.
    pub fn await_line(&self, name: &str) -> String {
        let line =
            || Some(fs::read_to_string(self.path(name)).ok()?.split_once('\n')?.0.to_owned());
        let mut found = None;
        wait_until(&format!("a line in {name}"), || {
            found = line();
            found.is_some()
        });
        found.unwrap()
    }

    pub fn await_pid(&self, name: &str) -> Pid {
        Pid::from_raw(self.await_line(name).parse().unwrap()).unwrap()
    }

    /// The live processes that descend from this launch.
    pub fn processes(&self) -> Vec<Pid> {
        let mark = format!("{MARK}={}", self.directory.path().display());
        let is_marked = |process: &Path| {
            let environment = fs::read(process.join("environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
        };
        let entries =
            fs::read_dir("/proc").unwrap().flatten().filter(|entry| is_marked(&entry.path()));
        entries
            .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
            .collect()
    }

    /// As [`Self::finish`], where a process on another host may outlive the launcher by a moment.
    pub fn settle(mut self) -> Finished {
        wait_until("the end of all processes", || {
            self.child.try_wait().unwrap().is_some() && self.processes().is_empty()
        });
        self.finish()
    }

    /// Waits for the exit, and checks that no process outlives it.
    pub fn finish(mut self) -> Finished {
        wait_until("the launcher's exit", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.processes(), [], "processes are left");
        Finished {
            status: self.child.wait().unwrap(),
            stdout: fs::read(self.path("stdout")).unwrap(),
            stderr: String::from_utf8_lossy(&fs::read(self.path("stderr")).unwrap()).into_owned(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for process in self.processes() {
            let _ = kill_process(process, Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "stderr: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn expect_death_by_ctrl_c(self) -> Self {
        assert_eq!(self.status.signal(), Some(Signal::INT.as_raw()), "stderr: {}", self.stderr);
        self
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.text().lines().collect();
        lines.sort_unstable();
        lines
    }

    /// The launcher's own lines, without their prefix.
    pub fn notices(&self) -> Vec<&str> {
        self.stderr.lines().filter_map(|line| line.strip_prefix("rankwire: ")).collect()
    }

    /// Checks for a failure with one message of the launcher, which holds all of `phrases`.
    #[track_caller]
    pub fn expect_error(self, phrases: &[&str]) {
        let this = self.expect_code(1);
        let [notice] = this.notices()[..] else {
            panic!("not exactly one message: {}", this.stderr)
        };
        assert!(
            phrases.iter().all(|phrase| notice.contains(phrase)),
            "{phrases:?} not all in: {notice}"
        );
    }
}

/// This process's rank, if [`Launch::test_as_ranks`] started it.
pub fn rank() -> Option<usize> {
    env::var_os(MARK).map(|_| env::var("RANKWIRE_RANK").unwrap().parse().unwrap())
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIME_LIMIT, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A field of `/proc/PID/status`.
pub fn process_status(pid: Pid, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .unwrap()
        .trim()
        .to_owned()
}
