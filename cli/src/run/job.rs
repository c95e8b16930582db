//! What to run, and how.

use std::env;
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rankwire_base::settings::Variables;
use serde::{Deserialize, Serialize};

use super::binding::Binding;
use super::wire::Text;

/// A variable's name and value.
pub type Variable = (Text, Text);

/// Long enough for most checkpoints, and what Kubernetes and Slurm allow by default.
pub const GRACE: Duration = Duration::from_secs(30);

/// A job, apart from its hosts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Job {
    /// In the order of their ranks. Never empty.
    pub programs: Vec<Program>,
    pub wrappers: Vec<Wrapper>,
    /// For every rank.
    pub env: Vec<Variable>,
    pub binding: Binding,
    pub reports_bindings: bool,
    /// Whether the other ranks run on after one fails.
    pub keep_going: bool,
    /// How many lost ranks are replaced.
    pub respawns: usize,
    /// Whether lines carry their rank even where they do not go to a terminal.
    pub labels: bool,
    /// Where the ranks' timeline goes.
    #[serde(skip)]
    pub trace: Option<PathBuf>,
    /// Where each rank's output is kept too.
    #[serde(skip)]
    pub output_dir: Option<PathBuf>,
    /// The rank that reads the launcher's standard input.
    pub input_rank: Option<usize>,
    /// That rank, if the user talks to its wrapper.
    pub prompting_rank: Option<usize>,
    /// How long processes get to end by themselves.
    pub grace: Duration,
    /// How long the job may take.
    pub timeout: Option<Duration>,
}

/// What some of the ranks run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Program {
    pub ranks: Range<usize>,
    /// A path, or a name to look up in `PATH`.
    pub path: Text,
    pub args: Vec<Text>,
    pub env: Vec<Variable>,
    /// Where it runs, if not in the launcher's working directory.
    pub directory: Option<Text>,
}

/// A command, such as a debugger, that some ranks' program is handed to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wrapper {
    pub ranks: Vec<Range<usize>>,
    /// Never empty.
    pub words: Vec<String>,
}

impl Wrapper {
    /// Whether it is gdb or lldb, under any of their names.
    pub fn is_debugger(&self) -> bool {
        let name = Path::new(&self.words[0]).file_stem().unwrap_or_default().to_string_lossy();
        name.split('-').any(|part| ["gdb", "lldb", "cgdb", "rocgdb"].contains(&part))
    }

    /// The last of `all` that is for `rank`.
    pub fn of(all: &[Self], rank: usize) -> Option<&Self> {
        all.iter().rfind(|wrapper| wrapper.ranks.iter().any(|ranks| ranks.contains(&rank)))
    }
}

impl Job {
    /// This very command, as `ranks` ranks. They learn by `--to-terminal` where their output leads.
    pub fn of_this_command(ranks: usize, binding: Binding) -> Result<Self> {
        let to_terminal = io::stdout().is_terminal().then(|| "--to-terminal".into());
        let program = Program {
            ranks: 0..ranks,
            path: env::current_exe().context("cannot find this program's own file")?.into(),
            args: env::args_os().skip(1).chain(to_terminal).map(Text).collect(),
            ..Program::default()
        };
        Ok(Self { programs: vec![program], binding, grace: GRACE, ..Self::default() })
    }

    /// The settings that the ranks will have.
    pub fn variables(&self) -> Variables {
        let mut variables = Variables::from_environment();
        let given = self.env.iter().cloned().map(|(name, value)| (name.0, value.0));
        variables.extend(Variables::among(given));
        variables
    }

    pub fn size(&self) -> usize {
        self.programs.last().map_or(0, |program| program.ranks.end)
    }
}
