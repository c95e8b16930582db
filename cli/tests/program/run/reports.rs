//! Ranks that join a job under any launcher, and write down what they found.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use rankwire::Sum;
use tempfile::TempDir;

/// Makes the test a rank, and names the folder for its report.
const FOLDER: &str = "RANK_REPORTS";
/// If set, the first attempt's rank 0 fails after joining, and its other ranks hang.
pub const FAIL_ONCE: &str = "RANK_FAILS_ONCE";

pub struct Reports(TempDir);

#[derive(Debug, PartialEq)]
pub struct Report {
    pub host: String,
    /// Before and after `init`.
    pub local_rank: [usize; 2],
}

/// In a rank, this does the rank's work and exits. A test calls it first.
pub fn serve_if_rank() {
    let Some(folder) = env::var_os(FOLDER).map(std::path::PathBuf::from) else { return };
    let work = async {
        let before = rankwire::local_rank();
        let sizes = rankwire::local(3, |world| async move { Ok(world.size()) }).await?;
        assert_eq!((sizes, rankwire::local_rank()), (vec![3; 3], before));
        if env::var_os("RANKWIRE_ROOT").is_none() {
            // The ways to find rank 0 keep state, and must not lead to the first job again.
            rankwire::init().await?.close().await?;
        }
        let world = rankwire::init().await?;
        let (rank, size) = (world.rank(), world.size());
        let is_first_attempt = !folder.join("failed").exists();
        assert_eq!(
            world.allreduce_value(rank as u64 + 1, Sum).await?,
            (size * (size + 1) / 2) as u64
        );
        if env::var_os(FAIL_ONCE).is_some() && is_first_attempt {
            File::create(folder.join("failed"))?;
            thread::sleep(Duration::from_secs(if rank == 0 { 0 } else { 600 }));
            process::exit(7);
        }
        let has_descriptor =
            Command::new("sh").args(["-c", r#"[ -e "/proc/$$/fd/${PMI_FD:-none}" ]"#]).status()?;
        assert!(size == 1 || has_descriptor.code() == Some(1), "a child has inherited PMI_FD");
        let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
        let line = format!("{size} {} {before} {}", host.trim(), rankwire::local_rank());
        File::create_new(folder.join(rank.to_string()))?.write_all(line.as_bytes())?;
        world.close().await
    };
    if let Err(error) = rankwire::block_on(work) {
        eprintln!("{error}");
        process::exit(1);
    }
    process::exit(0);
}

impl Reports {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// The command line of a rank. It needs no variable from its launcher's caller.
    pub fn rank(&self) -> Vec<OsString> {
        let folder = format!("{FOLDER}={}", self.0.path().display());
        let test = thread::current().name().unwrap().to_owned();
        let start = ["env".into(), folder.into(), env::current_exe().unwrap().into()];
        let flags = ["--exact", &test, "--include-ignored", "--nocapture"].map(OsString::from);
        start.into_iter().chain(flags).collect()
    }

    #[allow(dead_code, reason = "only torchrun restarts a job")]
    pub fn has_failed_once(&self) -> bool {
        self.0.path().join("failed").exists()
    }

    /// By rank. Checks that all `size` ranks have been in one job.
    #[track_caller]
    pub fn read(self, size: usize) -> Vec<Report> {
        let read = |rank: usize| {
            let line = fs::read_to_string(self.0.path().join(rank.to_string()));
            let line = line.unwrap_or_else(|_| panic!("rank {rank} has not reported"));
            let words: Vec<_> = line.split(' ').collect();
            assert_eq!(words[0], size.to_string());
            Report {
                host: words[1].into(),
                local_rank: [2, 3].map(|index| words[index].parse().unwrap()),
            }
        };
        (0..size).map(read).collect()
    }
}
