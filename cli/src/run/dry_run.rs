//! `--dry-run`: where each rank would go.

use std::process::ExitCode;

use anyhow::Result;

use super::binding::{self, Binding};
use super::hosts::{self, Host};
use crate::output;

/// The cores of another host are known only to its agent, which is not started.
pub fn print(hosts: &[Host], binding: Binding) -> Result<ExitCode> {
    let names = hosts::by_rank(hosts.iter()).into_iter().enumerate();
    let mut lines: Vec<_> = names.map(|(rank, host)| format!("rank {rank} on {host}")).collect();
    if let Some(Host { ranks, .. }) = hosts.iter().find(|host| host.address.is_local) {
        let topology = binding.topology()?;
        for (&rank, cpus) in ranks.iter().zip(binding.assign(&topology, ranks.len())?) {
            lines[rank] += &format!(" ({})", binding::describe(&cpus));
        }
    }
    output::print(|out| lines.iter().try_for_each(|line| writeln!(out, "{line}")))?;
    Ok(ExitCode::SUCCESS)
}
