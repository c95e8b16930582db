//! Starts one rank.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Rlimit};

use super::binding;
use crate::os;
use crate::run::limits;
use crate::run::protocol::{Assignment, Bind};

pub struct Spawner {
    assignment: Assignment,
    socket_name: String,
    /// By rank; empty if the ranks are not bound.
    cpus: HashMap<usize, Vec<usize>>,
    descriptor_limit: Rlimit,
}

/// A started rank, and the agent's ends of its pipes.
pub struct RankProcess {
    pub pid: Pid,
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    /// `None` if it shares the pipe of `stdout`.
    pub stderr: Option<OwnedFd>,
}

impl Spawner {
    pub fn new(assignment: Assignment, socket_name: &str) -> Result<Self> {
        let descriptor_limit = limits::prepare_agent(assignment.ranks.len())?;
        let cores = match assignment.bind {
            Bind::Cores => {
                os::cores::usable().context("cannot find the usable cores; try `--bind none`")?
            }
            Bind::None => Vec::new(),
        };
        let shares = binding::share(&cores, assignment.ranks.len());
        let cpus = assignment.ranks.iter().copied().zip(shares).collect();
        Ok(Self { assignment, socket_name: socket_name.to_owned(), cpus, descriptor_limit })
    }

    pub fn spawn(&self, rank: usize) -> Result<RankProcess> {
        self.start(rank).map_err(|error| self.explain(rank, &error))
    }

    fn start(&self, rank: usize) -> io::Result<RankProcess> {
        let (stdout, writer) = io::pipe()?;
        let stderr =
            if self.assignment.one_terminal { writer.try_clone()?.into() } else { Stdio::piped() };
        let mut child = self.command(rank).stdout(writer).stderr(stderr).spawn()?;
        Ok(RankProcess {
            pid: Pid::from_child(&child),
            stdin: child.stdin.take().map(OwnedFd::from),
            stdout: stdout.into(),
            stderr: child.stderr.take().map(OwnedFd::from),
        })
    }

    fn command(&self, rank: usize) -> Command {
        let job = &self.assignment;
        let local_rank = job.ranks.partition_point(|&other| other < rank);
        let mut command = Command::new(&job.program);
        command
            .args(&job.args)
            .envs(job.env.iter().map(|(name, value)| (name, value)))
            .env("RANKWIRE_RANK", rank.to_string())
            .env("RANKWIRE_SIZE", job.size.to_string())
            .env("RANKWIRE_LOCAL_RANK", local_rank.to_string())
            .env("RANKWIRE_LAUNCHER", &self.socket_name)
            .env_remove("RANKWIRE_TERMINAL")
            .envs(job.stderr_is_terminal.then_some(("RANKWIRE_TERMINAL", "1")))
            .stdin(if rank == 0 { Stdio::piped() } else { Stdio::null() })
            // A script's `kill 0` then reaches neither the other ranks nor the agent.
            .process_group(0);
        // The last resort, for when the launcher and the agent are killed together.
        os::child::die_with_parent(&mut command);
        os::child::limit_descriptors(&mut command, self.descriptor_limit);
        if let Some(cpus) = self.cpus.get(&rank) {
            os::child::bind_to(&mut command, cpus);
        }
        command
    }

    fn explain(&self, rank: usize, error: &io::Error) -> anyhow::Error {
        use io::ErrorKind::{NotFound, OutOfMemory, PermissionDenied, WouldBlock};

        let path = Path::new(&self.assignment.program);
        let program = path.display();
        let searched = !path.as_os_str().as_encoded_bytes().contains(&b'/');
        let is_remote = self.assignment.directory.is_some();
        let problem = match error.kind() {
            NotFound if searched && path.is_file() => {
                format!("it is not in PATH; write `./{program}`")
            }
            NotFound if searched && is_remote => {
                "it is not in that host's PATH; give its path, or pass on yours with -x PATH".into()
            }
            NotFound if searched => {
                "it is not in PATH; give its path, or build it with --bin or --example".into()
            }
            NotFound if path.is_file() => {
                "its interpreter is missing; check its `#!` line or its loader".into()
            }
            NotFound if is_remote => {
                "no such file; copy it to the same path there, or use a shared folder".into()
            }
            NotFound => "no such file; check the path, or build it with --bin or --example".into(),
            PermissionDenied if path.is_dir() => "it is a directory; name a program".into(),
            PermissionDenied => "permission denied; make it executable with `chmod +x`".into(),
            WouldBlock | OutOfMemory => {
                format!(
                    "{error} at rank {rank}; start fewer ranks, or allow more processes (`ulimit -u`)"
                )
            }
            _ => error.to_string(),
        };
        anyhow!("cannot run `{program}`: {problem}")
    }
}
