//! The program on every system. The ranks are this test binary, and no shell is involved.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{self, Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rankwire::prelude::*;
use rankwire_testkit::{assert_says, exit, slowdown};
use tempfile::TempDir;

const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");
/// Every rank connects there, so that the end of the connection shows its own.
const WATCH: &str = "ANYWHERE_WATCH";

struct Job {
    launcher: Child,
    folder: TempDir,
    watch: TcpListener,
    deadline: Instant,
}

/// The arguments that have this binary run the current test.
fn this_test() -> [String; 3] {
    [thread::current().name().unwrap(), "--exact", "--nocapture"].map(String::from)
}

/// In a rank, runs `main` and exits with its status.
fn as_rank(main: impl AsyncFnOnce(usize) -> i32) {
    let (Ok(watch), Ok(rank)) = (env::var(WATCH), env::var("RANKWIRE_RANK")) else { return };
    std::mem::forget(TcpStream::connect(watch).unwrap());
    // The test runner has left its line unfinished.
    println!();
    exit(
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(main(rank.parse().unwrap())),
    );
}

fn linger() -> ! {
    thread::sleep(Duration::from_secs(600));
    process::exit(1)
}

impl Job {
    fn start(
        program: &str,
        words: &[&str],
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let (folder, watch) = (
            TempDir::with_prefix("naïve 作業 ").unwrap(),
            TcpListener::bind("127.0.0.1:0").unwrap(),
        );
        let (mut command, output) =
            (Command::new(program), File::create(folder.path().join("output")).unwrap());
        command
            .args(words)
            .current_dir(&folder)
            .env(WATCH, watch.local_addr().unwrap().to_string())
            .env("XDG_CONFIG_HOME", folder.path());
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        watch.set_nonblocking(true).unwrap();
        Self {
            launcher: adjust(&mut command).spawn().unwrap(),
            folder,
            watch,
            deadline: Instant::now() + Duration::from_secs(60) * slowdown(),
        }
    }

    /// Runs the current test as ranks.
    fn of(options: &[&str], adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        Self::start(RANKWIRE, &[&["run"], options].concat(), |command| {
            adjust(command.arg(env::current_exe().unwrap()).args(this_test()))
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("output")).unwrap()).into()
    }

    fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = attempt(self) {
                return found;
            }
            assert!(
                Instant::now() < self.deadline,
                "the job ran past its time limit:\n{}",
                self.output()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn await_files(&mut self, names: &[&str]) {
        self.until(|job| names.iter().all(|name| job.path(name).exists()).then_some(()));
    }

    /// Waits for the launcher, and for the end of so many `processes`.
    fn finish(&mut self, processes: usize) -> ExitStatus {
        let status = self.until(|job| job.launcher.try_wait().unwrap());
        for _ in 0..processes {
            let (mut connection, _) = self
                .watch
                .accept()
                .unwrap_or_else(|_| panic!("a process has not started:\n{}", self.output()));
            connection.set_nonblocking(true).unwrap();
            self.until(|_| {
                (!connection.read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock))
                    .then_some(())
            });
        }
        status
    }

    #[track_caller]
    fn expect(&mut self, processes: usize, code: i32, phrases: &[&str]) {
        assert_eq!(self.finish(processes).code(), Some(code), "{}", self.output());
        assert_says(&self.output(), phrases);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = (self.launcher.kill(), self.launcher.wait());
    }
}

#[test]
fn ranks_share_memory_and_leave_a_trace() {
    as_rank(async |rank| {
        let world = rankwire::init().await.unwrap();
        let mut buffer = world.alloc::<u32>(1 << 20).unwrap();
        buffer.fill(rank as u32);
        world.allreduce(&mut buffer, Sum).await.unwrap();
        println!(
            "sum {} over {}",
            buffer[999_999],
            world.route((rank + 1) % 3).await.unwrap().transport()
        );
        world.barrier().await.and(world.close().await).is_err().into()
    });
    let mut job = Job::of(&["-n", "3", "--label", "--trace", "spür.json"], |it| it);
    job.expect(3, 0, &["[0] sum 3 over shm", "[1] sum 3 over shm", "[2] sum 3 over shm"]);
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&fs::read(job.path("spür.json")).unwrap()).unwrap();
    assert_eq!(events.iter().filter(|event| event["name"] == "allreduce").count(), 3);
}

#[test]
fn arguments_variables_and_paths_arrive_as_they_were_typed() {
    const WORDS: [&str; 7] = [
        "two words",
        "",
        "\"quoted\"",
        r"C:\ends with\",
        "100%PATH%$HOME",
        "é 日本 🦀",
        "a&b|c^d*",
    ];
    as_rank(async |_| {
        assert_eq!(Vec::from_iter(env::args().skip(4)), WORDS);
        assert_eq!(env::var("GIVEN").unwrap(), "ß=\"ü\"");
        fs::write("seen", env::current_exe().unwrap().file_stem().unwrap().as_encoded_bytes())
            .is_err()
            .into()
    });
    let folder = TempDir::with_prefix("färg ").unwrap();
    fs::copy(
        env::current_exe().unwrap(),
        folder.path().join(format!("prøve{}", env::consts::EXE_SUFFIX)),
    )
    .unwrap();
    let options = [
        "run",
        "-n",
        "1",
        "-x",
        "GIVEN=ß=\"ü\"",
        "--wdir",
        folder.path().to_str().unwrap(),
        "prøve",
    ];
    Job::start(RANKWIRE, &options, |command| command.args(this_test()).args(WORDS)).expect(
        1,
        0,
        &[],
    );
    assert_eq!(fs::read_to_string(folder.path().join("seen")).unwrap(), "prøve");
}

#[test]
fn a_failed_rank_ends_the_others_and_gives_the_status() {
    as_rank(async |rank| {
        let _world = rankwire::init().await.unwrap();
        if rank == 1 {
            process::exit(env::var("STATUS").unwrap().parse().unwrap())
        } else {
            linger()
        }
    });
    let wide: &[_] =
        if cfg!(windows) { &[(256, "256"), (0xC000_0005_u32 as i32, "0xC0000005")] } else { &[] };
    for &(code, shown) in [(3, "3")].iter().chain(wide) {
        let mut job =
            Job::of(&["-n", "3", "--grace", "2s"], |it| it.env("STATUS", code.to_string()));
        job.expect(3, code, &[&format!("rank 1 exited with status {shown}")]);
    }
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    as_rank(async |rank| {
        // The helper is left an orphan, and nobody calls `init`.
        if rank < 4 {
            drop(
                Command::new(env::current_exe().unwrap())
                    .args(this_test())
                    .env("RANKWIRE_RANK", (rank + 2).to_string())
                    .spawn()
                    .unwrap(),
            );
        }
        File::create(format!("running{rank}")).unwrap();
        if rank / 2 == 1 { 0 } else { linger() }
    });
    let mut job = Job::of(&["-n", "2"], |it| it);
    job.await_files(&["running0", "running1", "running4", "running5"]);
    job.launcher.kill().unwrap();
    assert!(!job.finish(6).success());
}

#[test]
fn ctrl_c_reaches_every_rank_which_may_finish_its_checkpoint() {
    as_rank(async |rank| {
        let mut pressed = Box::pin(tokio::signal::ctrl_c());
        assert!(futures_util::FutureExt::now_or_never(&mut pressed).is_none());
        File::create(format!("running{rank}")).unwrap();
        pressed.await.unwrap();
        thread::sleep(Duration::from_millis(300));
        println!("saved {rank}");
        0
    });
    let mut job = ctrl_c::start();
    job.await_files(&["running0", "running1"]);
    ctrl_c::press(&mut job);
    assert!(ctrl_c::has_ended(job.finish(2)), "{}", job.output());
    assert_says(&job.output(), &["saved 0", "saved 1", "SIGINT"]);
}

#[cfg(unix)]
mod ctrl_c {
    use super::*;

    pub fn start() -> Job {
        Job::of(&["-n", "2"], |it| it)
    }

    pub fn press(job: &mut Job) {
        rankwire_testkit::signal(job.launcher.id(), libc::SIGINT);
    }

    pub fn has_ended(status: ExitStatus) -> bool {
        std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGINT)
    }
}

/// Only a process of the launcher's console can press the key. So the test starts itself on a new one.
#[cfg(windows)]
mod ctrl_c {
    use std::os::windows::process::CommandExt;

    use windows_sys::Win32::{
        Foundation::STATUS_CONTROL_C_EXIT,
        System::{Console::*, Threading::CREATE_NO_WINDOW},
    };

    use super::*;

    pub fn start() -> Job {
        let own = env::current_exe().unwrap();
        if env::var_os(WATCH).is_none() {
            return Job::start(own.to_str().unwrap(), &[], |it| {
                it.args(this_test()).creation_flags(CREATE_NO_WINDOW).stdin(Stdio::piped())
            });
        }
        extern "system" fn outlive(_: u32) -> i32 {
            1
        }
        // SAFETY: the handler touches nothing.
        unsafe { SetConsoleCtrlHandler(Some(outlive), 1) };
        let mut launcher = Command::new(RANKWIRE)
            .args(["run", "-n", "2"])
            .arg(own)
            .args(this_test())
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        io::stdin().read_line(&mut String::new()).unwrap();
        // SAFETY: the call takes no memory.
        assert_ne!(unsafe { GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0) }, 0);
        process::exit(launcher.wait().unwrap().code().unwrap())
    }

    pub fn press(job: &mut Job) {
        job.launcher.stdin = None;
    }

    pub fn has_ended(status: ExitStatus) -> bool {
        status.code() == Some(STATUS_CONTROL_C_EXIT)
    }
}

#[test]
fn input_goes_to_one_rank_and_long_output_arrives_whole() {
    as_rank(async |rank| {
        let length = io::stdin().read_to_end(&mut Vec::new()).unwrap();
        println!("{}\nrank {rank} has read {length}", rank.to_string().repeat(300_000));
        0
    });
    let mut job = Job::of(&["-n", "2", "--stdin", "1"], |it| it.stdin(Stdio::piped()));
    job.launcher.stdin.take().unwrap().write_all(&vec![0x1a; 200_000]).unwrap();
    job.expect(2, 0, &["rank 0 has read 0\n", "rank 1 has read 200000\n"]);
    assert_eq!(
        job.output()
            .lines()
            .filter(|line| ["0", "1"].iter().any(|digit| *line == digit.repeat(300_000)))
            .count(),
        2
    );
}

#[test]
fn a_rank_that_never_joins_is_named() {
    as_rank(async |rank| {
        if rank == 0 {
            rankwire::init().await.inspect_err(|error| eprintln!("{error}")).is_err().into()
        } else {
            0
        }
    });
    Job::of(&["-n", "2"], |it| it).expect(2, 1, &["rank 1 has ended without joining"]);
}

#[test]
fn status_finds_the_job_of_its_directory() {
    as_rank(async |rank| {
        let world = rankwire::init().await.unwrap();
        File::create(format!("running{rank}")).unwrap();
        while rank == 1 && !fs::exists("seen").unwrap() {
            thread::sleep(Duration::from_millis(10));
        }
        world.barrier().await.is_err().into()
    });
    let mut job = Job::of(&["-n", "2"], |it| it);
    job.await_files(&["running0", "running1"]);
    job.until(|job| {
        let status =
            Command::new(RANKWIRE).arg("status").current_dir(&job.folder).output().unwrap();
        assert!(status.status.success(), "{status:?}");
        String::from_utf8_lossy(&status.stdout).contains("barrier").then_some(())
    });
    File::create(job.path("seen")).unwrap();
    job.expect(2, 0, &[]);
}

#[test]
fn bench_and_doctor_start_their_own_ranks() {
    Job::start(
        RANKWIRE,
        &["bench", "allreduce", "-n", "2", "-b", "8", "-e", "8", "--iters", "3"],
        |it| it,
    )
    .expect(0, 0, &["algbw"]);
    let rule: &[_] = if cfg!(windows) { &["netsh advfirewall"] } else { &[] };
    Job::start(RANKWIRE, &["doctor"], |it| it).expect(
        0,
        0,
        &[&["passes descriptors"], rule].concat(),
    );
    Job::start(RANKWIRE, &["doctor", "-n", "2"], |it| it).expect(0, 0, &["shm"]);
}

#[test]
fn a_new_secret_is_private_and_a_file_for_all_is_not() {
    let folder = TempDir::new().unwrap();
    let [private, ordinary] = ["a/private", "ordinary"].map(|name| folder.path().join(name));
    rankwire_base::os::create_private(&private).unwrap().write_all(b"secret").unwrap();
    assert!(rankwire_base::os::is_private(&private).unwrap());
    assert_eq!(fs::read(&private).unwrap(), b"secret");
    File::create(&ordinary).unwrap();
    rankwire_testkit::open_to_all(&ordinary);
    assert!(!rankwire_base::os::is_private(&ordinary).unwrap());
}
