//! Writes each host's part of a job.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rankwire_core::scheduler::Scope;

use super::hosts::Host;
use super::protocol::Assignment;
use super::trace::Trace;
use super::{Job, page, token};

type Variable = (OsString, OsString);

pub struct Assigner<'a> {
    job: &'a Job,
    trace: Option<&'a Trace>,
    scope: Scope,
    /// `None` if no other host needs it.
    directory: Option<PathBuf>,
    common: Vec<Variable>,
}

impl<'a> Assigner<'a> {
    pub fn new(
        job: &'a Job,
        hosts: &[Host],
        trace: Option<&'a Trace>,
        mut common: Vec<Variable>,
    ) -> Result<Self> {
        common.extend([
            ("RANKWIRE_SECRET".into(), token::random_hex::<32>()?.into()),
            ("RANKWIRE_JOB".into(), token::random_hex::<8>()?.into()),
        ]);
        let scope = if hosts.len() == 1 { Scope::Host } else { Scope::Network };
        let directory =
            hosts.iter().any(|host| !host.is_local).then(working_directory).transpose()?;
        Ok(Self { job, trace, scope, directory, common })
    }

    pub fn assign(&self, host: &Host) -> Assignment {
        let directory = self.directory.clone().filter(|_| !host.is_local);
        let mut env = Vec::new();
        if let Some(directory) = &directory {
            env.extend(
                env::vars_os()
                    .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RANKWIRE_")),
            );
            env.push(("PWD".into(), directory.into()));
        }
        env.extend(self.common.iter().cloned());
        let own_trace = self.trace.filter(|_| host.is_local);
        env.extend(own_trace.map(|trace| ("RANKWIRE_TRACE".into(), trace.path().into())));
        Assignment {
            ranks: host.ranks.clone(),
            size: self.job.ranks,
            scope: self.scope,
            program: self.job.program.clone(),
            args: self.job.args.clone(),
            env,
            directory: directory.map(OsString::from),
            trace_header: self
                .trace
                .filter(|_| !host.is_local)
                .map(|trace| trace.header().to_owned()),
            bind: self.job.bind,
            stdout_is_terminal: io::stdout().is_terminal(),
            stderr_is_terminal: io::stderr().is_terminal(),
            one_terminal: io::stdout().is_terminal() && page::streams_are_merged(),
        }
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
