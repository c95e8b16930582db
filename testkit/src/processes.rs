//! Starts the processes of one job, waits for them, and leaves none behind.

use std::{
    env,
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rankwire_base::settings::Variables;
use rankwire_core::launchers::{RootPort, Scope};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{Transport, assert_says, marks::FOLDER, os};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Status(i32),
    Signal(i32),
}

impl Ending {
    pub const SUCCESS: Self = Self::Status(0);
    pub const KILLED: Self = Self::Signal(os::SIGKILL);

    fn of(status: ExitStatus) -> Self {
        os::killer(status).map_or_else(|| Self::Status(status.code().unwrap()), Self::Signal)
    }
}

/// A root address on `loopback`, and what keeps its port from others.
pub fn reserve_port(loopback: IpAddr) -> (SocketAddr, Box<dyn Send + Sync>) {
    if !cfg!(target_os = "linux") {
        let port = RootPort::reserve(&Variables::default(), Scope::Host).unwrap();
        return (SocketAddr::new(loopback, port.root().port), Box::new(port));
    }
    let any_port = SocketAddr::new(loopback, 0);
    let reservation = Socket::new(Domain::for_address(any_port), Type::STREAM, None).unwrap();
    rankwire_base::os::reuse_address(&reservation).unwrap();
    reservation.bind(&any_port.into()).expect("the tests need 127.0.0.1 and ::1");
    // Bound and never listening: Linux gives the port to nobody else, yet rank 0 can bind it.
    (reservation.local_addr().unwrap().as_socket().unwrap(), Box::new(reservation))
}

/// How many times slower than a real machine this one is said to be, as an emulated guest is.
pub fn slowdown() -> u32 {
    env::var("CONFORMANCE_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap())
}

/// A short peer timeout grows with the slowdown. A long one gives way to `CONFORMANCE_LONG_TIMEOUT`.
fn stretched(name: &str, value: &str) -> String {
    if (name, value) == ("RANKWIRE_PEER_TIMEOUT", "10m") {
        return std::env::var("CONFORMANCE_LONG_TIMEOUT").unwrap_or_else(|_| value.to_owned());
    }
    match value.strip_suffix("ms").and_then(|millis| millis.parse::<u32>().ok()) {
        Some(millis) if name == "RANKWIRE_PEER_TIMEOUT" => format!("{}ms", millis * slowdown()),
        _ => value.to_owned(),
    }
}

/// Processes are numbered in the order of their start. If the test fails, all their output is shown.
pub struct Processes {
    size: usize,
    reservation: (SocketAddr, Box<dyn Send + Sync>),
    folder: TempDir,
    children: Vec<Child>,
    deadline: Instant,
}

impl Processes {
    pub const SECRET: &str = "conformance";
    pub const TIME_LIMIT: Duration = Duration::from_secs(60);

    pub fn of(size: usize) -> Self {
        Self::new(size, Transport::SHM.loopback, Self::TIME_LIMIT)
    }

    pub fn new(size: usize, loopback: IpAddr, time_limit: Duration) -> Self {
        let reservation = reserve_port(loopback);
        let (folder, deadline) =
            (TempDir::new().unwrap(), Instant::now() + time_limit * slowdown());
        Self { size, reservation, folder, children: Vec::new(), deadline }
    }

    pub fn root(&self) -> SocketAddr {
        self.reservation.0
    }

    /// Holds the marks, and is the processes' `XDG_CONFIG_HOME`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn output_path(&self, process: usize) -> PathBuf {
        self.folder().join(format!("output-{process}"))
    }

    /// Starts the current test again as `rank`, and returns the process's number.
    pub fn start(&mut self, rank: usize, variables: &[(&str, &str)]) -> usize {
        self.start_under(&[], rank, variables)
    }

    /// Likewise, through a `wrapper` such as `nsenter`.
    pub fn start_under(
        &mut self,
        wrapper: &[&str],
        rank: usize,
        variables: &[(&str, &str)],
    ) -> usize {
        let output = File::create(self.output_path(self.children.len())).unwrap();
        let mut words = wrapper.iter().map(PathBuf::from).chain([env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        // The test runner names each test's thread after it.
        command.arg(thread::current().name().unwrap());
        command.args(["--exact", "--include-ignored", "--nocapture", "--quiet"]);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"RANKWIRE_") {
                command.env_remove(name);
            }
        }
        command
            .env(FOLDER, self.folder())
            .env("XDG_CONFIG_HOME", self.folder())
            .env("RANKWIRE_RANK", rank.to_string())
            .env("RANKWIRE_SIZE", self.size.to_string())
            .env("RANKWIRE_ROOT", self.root().to_string())
            .env("RANKWIRE_SECRET", Self::SECRET)
            .envs(variables.iter().map(|&(name, value)| (name, stretched(name, value))))
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output);
        os::prepare_rank(&mut command);
        // Now and then Wine fails to start a process, with ERROR_INTERNAL_ERROR.
        let child = command
            .spawn()
            .or_else(|it| if it.raw_os_error() == Some(1359) { command.spawn() } else { Err(it) });
        self.children.push(child.unwrap_or_else(|error| panic!("{command:?}: {error}")));
        self.children.len() - 1
    }

    pub fn id(&self, process: usize) -> u32 {
        self.children[process].id()
    }

    pub fn output(&self, process: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.output_path(process)).unwrap()).into_owned()
    }

    pub fn mark(&self, name: &str) {
        fs::write(self.folder().join(name), "").unwrap();
    }

    pub fn is_marked(&self, name: &str) -> bool {
        self.folder().join(name).exists()
    }

    /// Repeats `attempt` until it gives something, within the time limit.
    #[track_caller]
    pub fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = attempt(self) {
                return found;
            }
            assert!(Instant::now() < self.deadline, "the job ran past its time limit");
            thread::sleep(Duration::from_millis(3));
        }
    }

    /// Under Wine, a process that kills itself can hang on a lock of a thread that it has just ended.
    fn finish_dying(&self, process: usize) {
        let mark = self.folder().join(format!("dying-{}", self.id(process)));
        let Ok(marked) = fs::metadata(&mark).and_then(|it| it.modified()) else { return };
        if marked.elapsed().is_ok_and(|age| age > Duration::from_secs(3)) {
            let _ = fs::remove_file(mark);
            eprintln!("process {process} hangs while it kills itself");
            os::signal(self.id(process), os::SIGKILL);
        }
    }

    /// Whether `process` has ended. It must have done so as `expected`.
    fn has_ended(&mut self, process: usize, expected: Ending) -> bool {
        let Some(status) = self.children[process].try_wait().unwrap() else {
            self.finish_dying(process);
            return false;
        };
        assert_eq!(Ending::of(status), expected, "how process {process} ended");
        self.mark(&format!("ended-{process}"));
        true
    }

    /// Waits for all the listed processes, and fails as soon as one ends in another way.
    pub fn expect(&mut self, endings: impl IntoIterator<Item = (usize, Ending)>) {
        let mut running: Vec<_> = endings.into_iter().collect();
        self.until(|job| {
            running.retain(|&(process, ending)| !job.has_ended(process, ending));
            running.is_empty().then_some(())
        });
    }

    pub fn expect_success(&mut self, processes: impl IntoIterator<Item = usize>) {
        self.expect(processes.into_iter().map(|process| (process, Ending::SUCCESS)));
    }

    /// Waits for `process` to return an error that has these phrases.
    #[track_caller]
    pub fn expect_error(&mut self, process: usize, phrases: &[&str]) {
        self.expect([(process, Ending::Status(1))]);
        assert_says(&self.output(process), phrases);
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        let statuses: Vec<_> = self.children.iter_mut().map(Child::try_wait).collect();
        for child in &mut self.children {
            let _ = child.kill();
        }
        for (process, status) in statuses.into_iter().enumerate() {
            let _ = self.children[process].wait();
            if thread::panicking() {
                let state = status.ok().flatten().map_or("running".into(), |end| end.to_string());
                eprintln!("--- process {process} ({state}) ---\n{}", self.output(process).trim());
            }
        }
    }
}
