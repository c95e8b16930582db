//! Refuses, before anything starts, a job that this host cannot hold.

use anyhow::{Context, Result, ensure};

use super::hosts::{Host, MAX_RANKS};
use crate::os::{Limit, limits};

/// What the launcher or an agent needs for itself.
const OWN_DESCRIPTORS: u64 = 32;
/// Two output pipes and a connection.
const DESCRIPTORS_PER_RANK: u64 = 3;
/// The standard streams of its ssh.
const DESCRIPTORS_PER_HOST: u64 = 3;

/// Checks that this host can hold its ranks, and that the launcher has descriptors for itself.
pub fn prepare_launcher(hosts: &[Host]) -> Result<()> {
    let (local, remote): (Vec<_>, Vec<_>) = hosts.iter().partition(|host| host.address.is_local);
    local.iter().try_for_each(|host| check(host.ranks.len()).map(drop))?;
    let needed = OWN_DESCRIPTORS + DESCRIPTORS_PER_HOST * remote.len() as u64;
    let limit = limits::descriptors();
    ensure!(
        limit.maximum.is_none_or(|hard| needed <= hard),
        "{} hosts need {needed} file descriptors: raise the hard limit (`ulimit -n {needed}`)",
        remote.len()
    );
    if limit.current.is_some_and(|soft| soft < needed) {
        set_soft_limit(limit, Some(needed))?;
    }
    Ok(())
}

/// Gives an agent every descriptor it may have. Returns the former limit, which is for the ranks.
pub fn prepare_agent(ranks: usize) -> Result<Limit> {
    let limit = check(ranks)?;
    set_soft_limit(limit, limit.maximum)?;
    Ok(limit)
}

fn check(ranks: usize) -> Result<Limit> {
    ensure!(
        (1..=MAX_RANKS).contains(&ranks),
        "cannot start {ranks} ranks on one host: give a number from 1 to {MAX_RANKS}"
    );
    let needed = OWN_DESCRIPTORS + DESCRIPTORS_PER_RANK * ranks as u64;
    let limit = limits::descriptors();
    let hard = limit.maximum.unwrap_or(u64::MAX);
    ensure!(
        needed <= hard,
        "-n {ranks} needs {needed} file descriptors, but the hard limit is {hard}: \
         raise it (`ulimit -n {needed}`), or start fewer ranks"
    );
    Ok(limit)
}

fn set_soft_limit(limit: Limit, current: Option<u64>) -> Result<()> {
    limits::set_descriptors(Limit { current, ..limit })
        .context("cannot raise the limit on file descriptors")
}
