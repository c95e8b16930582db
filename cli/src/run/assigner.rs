//! Writes each host's part of a job.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rankwire_core::launchers::Scope;

use super::hosts::Host;
use super::job::{Job, Variable};
use super::protocol::Assignment;
use super::token;
use super::trace::Trace;
use crate::os::{self, Stream};

pub struct Assigner<'a> {
    job: &'a Job,
    trace: Option<&'a Trace>,
    scope: Scope,
    /// `None` if no other host needs it.
    directory: Option<PathBuf>,
    common: Vec<Variable>,
    can_hand_input_over: bool,
}

impl<'a> Assigner<'a> {
    pub fn new(job: &'a Job, hosts: &[Host], trace: Option<&'a Trace>) -> Result<Self> {
        let mut common = Vec::new();
        if !job.wrappers.is_empty() {
            // A debugger may wait at its prompt before the program has even started.
            common.push(("RANKWIRE_JOIN_TIMEOUT".into(), "off".into()));
        }
        common.extend(job.env.iter().cloned());
        common.extend([
            ("RANKWIRE_SECRET".into(), token::random_hex::<32>()?.into()),
            ("RANKWIRE_JOB".into(), token::random_hex::<8>()?.into()),
        ]);
        let scope = if hosts.len() == 1 { Scope::Host } else { Scope::Network };
        let directory =
            hosts.iter().any(|host| !host.address.is_local).then(working_directory).transpose()?;
        // A rank is outside the terminal's job control, so in the background it would take the shell's keys.
        let can_hand_input_over = !io::stdin().is_terminal() || os::input::is_in_foreground();
        Ok(Self { job, trace, scope, directory, common, can_hand_input_over })
    }

    pub fn assign(&self, host: &Host) -> Assignment {
        let directory = self.directory.clone().filter(|_| !host.address.is_local);
        let mut env = Vec::new();
        if let Some(directory) = &directory {
            let settings = env::vars_os().filter(|(name, _)| {
                name.as_encoded_bytes().starts_with(b"RANKWIRE_") && name != "RANKWIRE_TRACE"
            });
            env.extend(settings.map(|(name, value)| (name.into(), value.into())));
            env.push(("PWD".into(), directory.into()));
        }
        env.extend(self.common.iter().cloned());
        let own_trace = self.trace.filter(|_| host.address.is_local);
        env.extend(own_trace.map(|trace| ("RANKWIRE_TRACE".into(), trace.path().into())));
        let other_trace = self.trace.filter(|_| !host.address.is_local);
        Assignment {
            ranks: host.ranks.clone(),
            job: Job { env, ..self.job.clone() },
            scope: self.scope,
            interface: host.address.interface.clone(),
            inherits_input: self.hands_input_over(host),
            directory: directory.map(Into::into),
            trace_header: other_trace.map(|trace| trace.header.clone()),
            terminals: Stream::terminals(),
            one_terminal: io::stdout().is_terminal()
                && crate::os::files::streams_are_merged()
                && self.job.output_dir.is_none(),
        }
    }

    /// Whether a rank on `host` reads the launcher's input itself, and so leaves what it does not need.
    pub fn hands_input_over(&self, host: &Host) -> bool {
        host.address.is_local && self.can_hand_input_over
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
