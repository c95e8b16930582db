//! Writes each host's part of a job.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rankwire_core::launchers::Scope;

use super::hosts::Host;
use super::job::Job;
use super::protocol::Assignment;
use super::token;
use super::trace::Trace;
use crate::os::{self, Stream};

impl Assignment {
    /// What the parts of all `hosts` are made from, by [`Self::for_host`].
    pub fn common(job: &Job, hosts: &[Host], trace: Option<&Trace>) -> Result<Self> {
        let mut env = Vec::new();
        if !job.wrappers.is_empty() {
            // A debugger may wait at its prompt before the program has even started.
            env.push(("RANKWIRE_JOIN_TIMEOUT".into(), "off".into()));
        }
        env.extend(job.env.iter().cloned());
        env.extend([
            ("RANKWIRE_SECRET".into(), token::random_hex::<32>()?.into()),
            ("RANKWIRE_JOB".into(), token::random_hex::<8>()?.into()),
        ]);
        // Another host's agent overrides this with a file of its own.
        env.extend(trace.map(|trace| ("RANKWIRE_TRACE".into(), trace.path().into())));
        let has_remote = hosts.iter().any(|host| !host.address.is_local);
        Ok(Self {
            ranks: Vec::new(),
            job: Job { env, ..job.clone() },
            scope: if hosts.len() == 1 { Scope::Host } else { Scope::Network },
            interface: None,
            // A rank is outside the terminal's job control, so in the background it would take the shell's keys.
            inherits_input: !io::stdin().is_terminal() || os::input::is_in_foreground(),
            directory: has_remote.then(working_directory).transpose()?.map(Into::into),
            trace_header: trace.map(|trace| trace.header.clone()),
            terminals: Stream::terminals(),
            one_terminal: io::stdout().is_terminal()
                && os::files::streams_are_merged()
                && job.output_dir.is_none(),
        })
    }

    pub fn for_host(&self, host: &Host) -> Self {
        let mut own = Self {
            ranks: host.ranks.clone(),
            interface: host.address.interface.clone(),
            inherits_input: self.hands_input_over(host),
            ..self.clone()
        };
        if host.address.is_local {
            (own.directory, own.trace_header) = (None, None);
        } else {
            let settings = env::vars_os().filter(|(name, _)| {
                name.as_encoded_bytes().starts_with(b"RANKWIRE_") && name != "RANKWIRE_TRACE"
            });
            own.job.env = settings.map(|(name, value)| (name.into(), value.into())).collect();
            own.job.env.extend(self.directory.clone().map(|directory| ("PWD".into(), directory)));
            own.job.env.extend(self.job.env.iter().cloned());
        }
        own
    }

    /// Whether a rank on `host` reads the launcher's input itself, and so leaves what it does not need.
    pub fn hands_input_over(&self, host: &Host) -> bool {
        host.address.is_local && self.inherits_input
    }
}

/// As the user's shell calls it. A shared folder's real path may differ from host to host.
fn working_directory() -> Result<PathBuf> {
    let real =
        env::current_dir().context("cannot find the working directory; `cd` to one that exists")?;
    let named = env::var_os("PWD").map(PathBuf::from);
    let is_same = |named: &PathBuf| {
        named.is_absolute() && fs::canonicalize(named).is_ok_and(|path| path == real)
    };
    Ok(named.filter(is_same).unwrap_or(real))
}
