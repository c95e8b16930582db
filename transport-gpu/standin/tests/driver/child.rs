//! Runs a part of the current test in another process.

use std::{
    env,
    os::unix::process::ExitStatusExt,
    process::{Command, Output},
};

use rankwire_cuda_standin::{VIOLATION, library_folder};

const ROLE: &str = "STANDIN_TEST_ROLE";
/// Tells a child that came to its end from one that ran no test.
const FINISHED: i32 = 77;

/// Runs this test again, where `play` then picks the role.
pub fn command(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(ROLE, role);
    command
}

/// If this process has the role, runs `body` and exits.
pub fn play(role: &str, body: impl FnOnce()) {
    if env::var(ROLE).is_ok_and(|given| given == role) {
        unsafe {
            libc::alarm(60);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        }
        body();
        std::process::exit(FINISHED);
    }
}

pub struct Ending(pub Output);

/// The names of the settings lack their prefix, except for those that start with `CUDA_` or `LD_`.
pub fn run(settings: &[(&str, &str)], body: impl FnOnce()) -> Ending {
    play("case", body);
    let mut command = command("case");
    command.env("LD_LIBRARY_PATH", library_folder()).env_remove("CUDA_VISIBLE_DEVICES");
    for (name, value) in settings {
        let is_whole = name.starts_with("CUDA_") || name.starts_with("LD_");
        command
            .env(if is_whole { name.to_string() } else { format!("CUDA_STANDIN_{name}") }, value);
    }
    Ending(command.output().unwrap())
}

impl Ending {
    fn report(&self) -> String {
        format!("{}\n{}", self.0.status, String::from_utf8_lossy(&self.0.stderr))
    }

    #[track_caller]
    pub fn passes(self) {
        assert_eq!(self.0.status.code(), Some(FINISHED), "{}", self.report());
    }

    #[track_caller]
    pub fn dies_of(&self, signal: i32) {
        assert_eq!(self.0.status.signal(), Some(signal), "{}", self.report());
    }

    #[track_caller]
    pub fn is_caught(&self, words: &str) {
        self.dies_of(libc::SIGABRT);
        let report = self.report();
        let says_so = |line: &str| line.starts_with(VIOLATION) && line.contains(words);
        assert!(report.lines().any(says_so), "no violation says {words:?}: {report}");
    }
}
