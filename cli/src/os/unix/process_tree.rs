//! Finding and ending the descendants of this process, however they have detached themselves.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rankwire_base::os::processes::Process;
use rustix::io::Errno;
use rustix::process::{self, WaitOptions};
use tokio::signal::unix::{self, SignalKind};

use super::signals::{self, SIGKILL};
use crate::os::{self, Pid, family};

/// A process that outlasts SIGKILL for this long is stuck in the kernel.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

static IS_SUBREAPER: AtomicBool = AtomicBool::new(false);
static SESSIONS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

fn this() -> Pid {
    std::process::id() as Pid
}

/// Makes this process the parent of every descendant that loses its own, where the system can.
pub fn adopt_orphans() -> io::Result<()> {
    IS_SUBREAPER.store(os::become_subreaper(), Relaxed);
    Ok(())
}

/// Where it cannot, the orphans in the session of `leader` count as this process's children.
pub fn adopt_session(leader: u32) {
    if !IS_SUBREAPER.load(Relaxed) {
        SESSIONS.lock().unwrap_or_else(PoisonError::into_inner).push(leader as Pid);
    }
}

/// An orphan stays in its session, and its new parent is outside that.
fn is_orphan_of(sessions: &[Pid], process: Pid, parent: Pid) -> bool {
    // SAFETY: the call takes no memory.
    let [own, parents] = [process, parent].map(|id| unsafe { libc::getsid(id) });
    sessions.contains(&own) && own != process && own != parents
}

/// Each process, and its parent.
fn all() -> impl Iterator<Item = (Pid, Pid)> {
    let sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    Process::all().map(move |it| {
        let is_adopted =
            !sessions.is_empty() && is_orphan_of(&sessions, it.id, it.parent) && !it.is_zombie;
        (it.id, if is_adopted { this() } else { it.parent })
    })
}

/// The ids of all descendants.
pub fn descendant_ids() -> HashSet<Pid> {
    families([this()].into_iter()).into_values().flatten().filter(|&id| id != this()).collect()
}

/// For each of `ancestors`, itself and its descendants.
pub fn families(ancestors: impl Iterator<Item = Pid>) -> HashMap<Pid, Vec<Pid>> {
    family::families(all(), ancestors)
}

/// Signals the process group of every descendant, except our own. Going by groups also reaches
/// children that are forked during the search.
pub fn signal_descendants(signal: i32) {
    // SAFETY: the call takes no memory.
    let group_of = |process| unsafe { libc::getpgid(process) };
    let groups: HashSet<_> = descendant_ids().into_iter().map(group_of).collect();
    groups
        .into_iter()
        .filter(|&group| group > 1 && group != group_of(0))
        .for_each(|group| signals::send(-group, signal));
}

/// Kills the process group that `leader` has started.
pub fn kill_group_of(leader: &Child) {
    signals::send(-(leader.id() as Pid), SIGKILL);
}

/// Tells when it is worth calling [`reap`].
pub struct Endings(unix::Signal);

impl Endings {
    pub fn new() -> io::Result<Self> {
        unix::signal(SignalKind::child()).map(Self)
    }

    /// Cancel safe.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            () = tokio::time::sleep(Duration::from_millis(50)), if !IS_SUBREAPER.load(Relaxed) => {}
        }
    }
}

/// Lets [`reap`] wait for a rank.
pub fn watch(rank: Child) {
    drop(rank);
}

/// Adds the children that have ended to `ended`, and returns whether any is left.
pub fn reap(ended: &mut Vec<(Pid, ExitStatus)>) -> io::Result<bool> {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                ended.push((pid.as_raw_pid(), ExitStatus::from_raw(status.as_raw())))
            }
            Ok(None) => return Ok(true),
            Err(Errno::CHILD) => {
                return Ok(!IS_SUBREAPER.load(Relaxed) && all().any(|(_, parent)| parent == this()));
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Kills and reaps every child that is not `spared`, and with [`adopt_orphans`] their descendants.
///
/// It goes one generation at a time, because only the id of an unreaped child cannot have passed
/// to another process.
pub fn kill_children(spared: &HashSet<Pid>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let children = Vec::from_iter(
            all()
                .filter(|(child, parent)| *parent == this() && !spared.contains(child))
                .map(|(child, _)| child),
        );
        let Some(pid) = children.first() else { return Ok(()) };
        if start.elapsed() > KILL_PATIENCE {
            return Err(io::Error::other(format!(
                "process {pid} of the job cannot be killed; see `ps -l {pid}`"
            )));
        }
        // A failure of either call leaves the child in the next round's list.
        children.iter().for_each(|&child| signals::send(child, SIGKILL));
        thread::sleep(Duration::from_millis(5));
        children.iter().for_each(|&child| {
            _ = process::waitpid(process::Pid::from_raw(child), WaitOptions::NOHANG)
        });
    }
}
