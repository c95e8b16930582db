//! Starts the ranks of an example. Cargo does not build the launcher for this package's tests.

use std::{
    env,
    fmt::Debug,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    process::{Child, Command, ExitStatus, Stdio},
    str::FromStr,
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// What the ranks left behind, in rank order.
#[derive(Debug)]
pub struct Outcome {
    pub statuses: Vec<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The value on the line `label: value`.
    #[track_caller]
    pub fn value<T: FromStr<Err: Debug>>(&self, label: &str) -> T {
        let value = self.stdout.lines().find_map(|line| line.strip_prefix(&format!("{label}: ")));
        value.unwrap_or_else(|| panic!("no `{label}` in {self:?}")).parse().unwrap()
    }

    /// The numbers on the line `label: [1, 2, 3]`.
    #[track_caller]
    pub fn list(&self, label: &str) -> Vec<usize> {
        let list: String = self.value(label);
        list.trim_matches(['[', ']']).split(", ").map(|item| item.parse().unwrap()).collect()
    }

    #[cfg(target_os = "linux")]
    pub fn successes(&self) -> usize {
        self.statuses.iter().filter(|status| status.success()).count()
    }

    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.statuses.iter().all(ExitStatus::success), "{self:?}");
    }
}

/// Runs a job that must succeed.
#[track_caller]
pub fn run(example: &str, ranks: usize, args: &[&str]) -> Outcome {
    let outcome = launch(example, ranks, args, |_, _| {});
    outcome.assert_success();
    outcome
}

/// Runs a job whose rank 0 must end with an error that mentions `cause`.
#[track_caller]
pub fn assert_refused(example: &str, args: &[&str], cause: &str) {
    let outcome = launch(example, 2, args, |_, _| {});
    assert!(matches!(outcome.statuses[0].code(), Some(1 | 2)), "{outcome:?}");
    assert!(outcome.stderr.contains(cause) && !outcome.stderr.contains("panicked"), "{outcome:?}");
}

/// Runs a job to its end. `adjust` may change each rank's command.
pub fn launch(
    example: &str,
    ranks: usize,
    args: &[&str],
    adjust: impl Fn(usize, &mut Command),
) -> Outcome {
    supervise(example, ranks, args, adjust, |_| {})
}

/// Runs a job, and for each `(lines, rank)` kills that rank once the job has printed so many lines.
///
/// The ranks print to a pipe that holds one line, so the job cannot run ahead of the kills. Only Linux has one.
#[cfg(target_os = "linux")]
pub fn launch_and_kill(
    example: &str,
    ranks: usize,
    args: &[&str],
    kills: &[(usize, usize)],
) -> Outcome {
    use std::os::unix::process::ExitStatusExt;

    use rustix::pipe::{self, PipeFlags};

    let (reader, writer) = pipe::pipe_with(PipeFlags::DIRECT | PipeFlags::CLOEXEC).unwrap();
    pipe::fcntl_setpipe_size(&writer, 1).unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    let (mut stdout, mut pending) = (String::new(), kills.iter().peekable());
    let redirect = |_, command: &mut Command| _ = command.stdout(writer.try_clone().unwrap());
    let outcome = supervise(example, ranks, args, redirect, |processes| {
        let mut line = [0; pipe::PIPE_BUF];
        while let Ok(len) = rustix::io::read(&reader, &mut line) {
            stdout += str::from_utf8(&line[..len]).unwrap();
            while let Some(&(_, rank)) =
                pending.next_if(|(lines, _)| *lines <= stdout.lines().count())
            {
                processes[rank].0.kill().unwrap();
                processes[rank].0.wait().unwrap();
            }
        }
    });
    for &(_, rank) in kills {
        assert_eq!(outcome.statuses[rank].signal(), Some(9), "{stdout}{outcome:?}");
    }
    Outcome { stdout, ..outcome }
}

/// `watch` is called again and again, for the last time after all ranks have ended.
fn supervise(
    example: &str,
    ranks: usize,
    args: &[&str],
    adjust: impl Fn(usize, &mut Command),
    mut watch: impl FnMut(&mut [Process]),
) -> Outcome {
    let (_reservation, root) = reserve_port();
    let secret = format!("{:032x}", fastrand::u128(..));
    let folder = tempfile::tempdir().unwrap();
    let log = |stream: &str, rank: usize| folder.path().join(format!("{stream}-{rank}"));
    let read = |stream| -> String {
        (0..ranks).map(|rank| fs::read_to_string(log(stream, rank)).unwrap()).collect()
    };

    let mut processes: Vec<Process> = (0..ranks)
        .map(|rank| {
            let mut command = command(example);
            command
                .args(args)
                .env("RANKWIRE_RANK", rank.to_string())
                .env("RANKWIRE_SIZE", ranks.to_string())
                .env("RANKWIRE_ROOT", root.to_string())
                .env("RANKWIRE_SECRET", &secret)
                .stdin(Stdio::null())
                .stdout(File::create(log("stdout", rank)).unwrap())
                .stderr(File::create(log("stderr", rank)).unwrap());
            adjust(rank, &mut command);
            Process(command.spawn().unwrap())
        })
        .collect();

    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        let statuses = processes.iter_mut().map(|process| process.0.try_wait().unwrap());
        let statuses = statuses.collect();
        watch(&mut processes);
        if let Some(statuses) = statuses {
            return Outcome { statuses, stdout: read("stdout"), stderr: read("stderr") };
        }
        assert!(
            Instant::now() < deadline,
            "{example} {args:?} on {ranks} ranks did not end:\n{}",
            read("stderr")
        );
        thread::sleep(Duration::from_millis(10));
    }
}

/// The example's program, free of any settings that the tests have inherited.
fn command(example: &str) -> Command {
    // This program is in `deps/`, which lies beside `examples/`.
    let tests = env::current_exe().unwrap();
    let program = tests
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(example)
        .with_extension(env::consts::EXE_EXTENSION);
    assert!(
        program.exists(),
        "{} is missing: run `cargo test` without a target flag such as --test, so that it is built",
        program.display()
    );
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"RANKWIRE_") {
            command.env_remove(name);
        }
    }
    command
}

/// A socket that is bound and never listens keeps its port from others, yet on Linux lets rank 0 bind it.
fn reserve_port() -> (Option<Socket>, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (cfg!(target_os = "linux").then_some(socket), address)
}

/// A rank that does not outlive its test.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
