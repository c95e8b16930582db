//! Starts one rank.

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader};
use std::path::{self, Path};
use std::process::{Child, Command, Stdio};

use anyhow::{Result, anyhow, ensure};
use rankwire_base::settings::inheritance;

use crate::os::{self, Limit, Stream};
use crate::run::job::{Program, Wrapper};
use crate::run::protocol::Assignment;
use crate::run::topology::Topology;
use crate::run::wire::Text;
use crate::run::{binding, limits, program_path};

pub struct Spawner {
    pub assignment: Assignment,
    /// The ranks of this machine, in rising order.
    neighbours: Vec<usize>,
    /// By local rank.
    cpus: Vec<Vec<usize>>,
    descriptor_limit: Limit,
}

/// Finds what can be found wrong before any host has started a rank. Returns this host's cores.
pub fn check(assignment: &Assignment) -> Result<Topology> {
    let is_here =
        |program: &&Program| assignment.ranks.iter().any(|rank| program.ranks.contains(rank));
    for Text(directory) in
        assignment.job.programs.iter().filter(is_here).flat_map(|program| &program.directory)
    {
        ensure!(
            Path::new(directory).is_dir(),
            "--wdir {}: there is no such directory; create it, or name another",
            directory.display()
        );
    }
    let topology = assignment.job.binding.topology()?;
    assignment.job.binding.assign(&topology, assignment.ranks.len())?;
    Ok(topology)
}

/// A variable as the child of `command` will have it.
fn variable(command: &Command, name: &str) -> Option<OsString> {
    let given = command.get_envs().find(|(known, _)| *known == name);
    given.map_or_else(|| env::var_os(name), |(_, value)| value.map(OsStr::to_owned))
}

impl Spawner {
    pub fn new(
        assignment: Assignment,
        topology: &Topology,
        neighbours: Vec<usize>,
    ) -> Result<Self> {
        let descriptor_limit = limits::prepare_agent(assignment.ranks.len())?;
        let cpus = assignment.job.binding.assign(topology, neighbours.len())?;
        Ok(Self { assignment, neighbours, cpus, descriptor_limit })
    }

    fn local_rank(&self, rank: usize) -> usize {
        // A replacement may come from a host that is lost.
        self.neighbours.partition_point(|&other| other < rank).min(self.neighbours.len() - 1)
    }

    fn program_of(&self, rank: usize) -> &Program {
        let programs = &self.assignment.job.programs;
        &programs[programs.partition_point(|program| program.ranks.end <= rank)]
    }

    /// The line of `--report-bindings`.
    pub fn describe_binding(&self, rank: usize) -> String {
        format!("rank {rank}: {}", binding::describe(&self.cpus[self.local_rank(rank)]))
    }

    /// With a `root`, it is a newcomer in the place of `rank`. Also returns its stdout, which may
    /// carry its stderr too.
    pub fn spawn(&self, rank: usize, root: Option<&str>) -> Result<(Child, PipeReader)> {
        let wrapper = Wrapper::of(&self.assignment.job.wrappers, rank);
        self.start(rank, root).map_err(|error| match wrapper {
            Some(wrapper) => anyhow!(
                "cannot run `{}` of --wrap: {error}; install it, or give its path",
                wrapper.words[0]
            ),
            None => self.explain(rank, &error),
        })
    }

    fn start(&self, rank: usize, root: Option<&str>) -> io::Result<(Child, PipeReader)> {
        let (stdout, writer) = io::pipe()?;
        let stderr =
            if self.assignment.one_terminal { writer.try_clone()?.into() } else { Stdio::piped() };
        let mut command = self.command(rank, root)?;
        let child = os::child::spawn_rank(
            command.stdout(writer).stderr(stderr),
            &self.cpus[self.local_rank(rank)],
            self.descriptor_limit,
        )?;
        Ok((child, stdout))
    }

    fn command(&self, rank: usize, root: Option<&str>) -> io::Result<Command> {
        let (job, program, local_rank) =
            (&self.assignment.job, self.program_of(rank), self.local_rank(rank));
        let given: HashMap<_, _> =
            job.env.iter().chain(&program.env).map(|(name, value)| (&*name.0, &value.0)).collect();
        let search_path = given
            .get(OsStr::new("PATH"))
            .map_or_else(|| env::var_os("PATH"), |&path| Some(path.clone()));
        let directory = program.directory.as_ref().map(|it| path::absolute(&it.0)).transpose()?;
        let search_path = search_path.unwrap_or_default();
        let locate = |name: &OsStr| program_path::locate(name, &search_path, directory.as_deref());
        let path = locate(&program.path.0);
        let mut command = match Wrapper::of(&job.wrappers, rank) {
            Some(Wrapper { words, .. }) => {
                let mut wrapper = Command::new(locate(words[0].as_ref()));
                wrapper.args(&words[1..]).arg(path);
                wrapper
            }
            None => Command::new(path),
        };
        let has_terminal = self.assignment.terminals.contains(&Stream::Stderr);
        command
            .args(&program.args)
            // That of a job round this one.
            .env_remove("RANKWIRE_TRACE")
            .envs(given)
            .env("RANKWIRE_RANK", rank.to_string())
            .env("RANKWIRE_SIZE", job.size().to_string())
            .env("RANKWIRE_LOCAL_RANK", local_rank.to_string())
            .env_remove("RANKWIRE_TERMINAL")
            .envs(has_terminal.then_some(("RANKWIRE_TERMINAL", "1")))
            .stdin(match job.input_rank == Some(rank) && root.is_none() {
                true if self.assignment.inherits_input => Stdio::inherit(),
                true => Stdio::piped(),
                false => Stdio::null(),
            });
        if let Some(root) = root {
            command
                .env("RANKWIRE_RANK", "new")
                .env("RANKWIRE_REPLACES", rank.to_string())
                .env("RANKWIRE_ROOT", root);
        }
        let record = inheritance::record(|name| variable(&command, name));
        command.env(inheritance::RECORD, record);
        if let Some(directory) = &directory {
            command.current_dir(directory).env("PWD", directory);
        }

        Ok(command)
    }

    fn explain(&self, rank: usize, error: &io::Error) -> anyhow::Error {
        use io::ErrorKind::{NotFound, OutOfMemory, PermissionDenied, WouldBlock};

        let path = Path::new(&self.program_of(rank).path);
        let program = path.display();
        let searched = program_path::is_bare(path.as_os_str());
        let is_remote = self.assignment.directory.is_some();
        let problem = match error.kind() {
            NotFound if searched && path.is_file() => {
                format!(
                    "it is not in PATH, and the file here is not executable; run `chmod +x {program}`"
                )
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
