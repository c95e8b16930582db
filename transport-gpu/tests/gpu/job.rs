//! Runs a test's ranks as processes: the test binary starts itself again, for that one test.

use std::{
    env,
    fs::File,
    io::{Read, Seek},
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rankwire::Comm;
use rankwire_cuda_standin::{Counters, library_folder};
use socket2::{Domain, Socket, Type};

use crate::checks::rig::Rig;

/// A test binary that finds no such test succeeds too.
const DONE: &str = "the rank has run";
const LIMIT: Duration = Duration::from_secs(240);
/// Past the length at which staged and mapped ranks cut a call differently.
const LONGEST: usize = 300_001;

pub struct Job {
    ranks: usize,
    /// Each for one rank, or for all.
    variables: Vec<(Option<usize>, &'static str, String)>,
    driver: fn() -> PathBuf,
    victim: Option<usize>,
}

struct Process(Child, File);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn counters() -> Counters {
    rankwire_cuda_standin::counters().expect("the stand-in is loaded")
}

impl Job {
    /// On one device. A synchronisation of the whole device aborts a rank.
    pub fn of(ranks: usize) -> Self {
        let job = Self { ranks, variables: Vec::new(), driver: library_folder, victim: None };
        job.set("CUDA_STANDIN_DEVICES", 1).set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", 0)
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((None, name, value.to_string()));
        self
    }

    pub fn set_on(mut self, rank: usize, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name, value.to_string()));
        self
    }

    pub fn driver(self, driver: fn() -> PathBuf) -> Self {
        Self { driver, ..self }
    }

    /// This rank must be killed.
    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    /// Returns what the ranks printed.
    pub fn run(self, rank: impl AsyncFnOnce(&Rig) -> Result<()>) -> String {
        let survives = self.victim.is_none();
        self.run_bare(async |world| {
            let rig = Rig::new(world, LONGEST).await?;
            rank(&rig).await?;
            if survives {
                rig.world.barrier().await?;
            }
            Ok(())
        })
    }

    /// Likewise, without a device.
    pub fn run_bare(self, rank: impl AsyncFnOnce(Comm) -> Result<()>) -> String {
        if env::var_os("RANKWIRE_RANK").is_some() {
            rankwire::block_on(async { rank(rankwire::init().await?).await }).unwrap();
            println!("{DONE}");
            std::process::exit(0);
        }
        // Bound but not listening, so that no other job gets the port.
        let port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        port.set_reuse_address(true).unwrap();
        port.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let root = port.local_addr().unwrap().as_socket().unwrap();
        let mut processes: Vec<_> = (0..self.ranks).map(|rank| self.start(rank, root)).collect();

        let (deadline, mut printed, mut failed) = (
            Instant::now() + LIMIT * if env::var_os("SOFTROCE_GUEST").is_some() { 5 } else { 1 },
            String::new(),
            false,
        );
        for (rank, Process(child, output)) in processes.iter_mut().enumerate() {
            let status = wait(child, deadline);
            let expected = (self.victim != Some(rank)).then_some(0);
            failed |= status.is_none_or(|status| status.code() != expected);
            printed += &format!("rank {rank} ended with {status:?}\n");
            output.rewind().and_then(|()| output.read_to_string(&mut printed)).unwrap();
        }
        assert!(!failed && !printed.contains(rankwire_cuda_standin::VIOLATION), "{printed}");
        assert_eq!(printed.matches(DONE).count(), self.ranks - usize::from(self.victim.is_some()));
        printed
    }

    fn start(&self, rank: usize, root: SocketAddr) -> Process {
        let output = tempfile::tempfile().unwrap();
        let own = self.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
        let child = Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                thread::current().name().unwrap(),
                "--include-ignored",
                "--nocapture",
            ])
            .env_clear()
            .env("LD_LIBRARY_PATH", (self.driver)())
            .envs([("RANKWIRE_RANK", rank.to_string()), ("RANKWIRE_SIZE", self.ranks.to_string())])
            .envs([("RANKWIRE_ROOT", root.to_string()), ("RANKWIRE_SECRET", root.to_string())])
            .envs(own.map(|(_, name, value)| (name, value)))
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap())
            .spawn();
        Process(child.unwrap(), output)
    }
}

fn wait(child: &mut Child, deadline: Instant) -> Option<ExitStatus> {
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    child.try_wait().unwrap()
}
