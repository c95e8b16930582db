//! Finding and ending the descendants of this process, however they have detached themselves.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// A process that outlasts SIGKILL for this long is stuck in the kernel.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

struct Process {
    pid: Pid,
    parent: Pid,
    group: Option<Pid>,
}

/// Makes this process the parent of every descendant that loses its own.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// The ids of all descendants.
pub fn descendant_ids() -> HashSet<Pid> {
    descendants().iter().map(|process| process.pid).collect()
}

/// For each of `ancestors`, itself and its descendants.
pub fn families(ancestors: impl Iterator<Item = Pid>) -> HashMap<Pid, Vec<Pid>> {
    let mut by_parent = by_parent();
    let family = |ancestor| {
        let descendants = descendants_of(ancestor, &mut by_parent).into_iter();
        (ancestor, descendants.map(|process| process.pid).chain([ancestor]).collect())
    };
    ancestors.map(family).collect()
}

/// Signals the process group of every descendant, except our own. Going by groups also reaches
/// children that are forked during the search.
pub fn signal_descendants(signal: i32) {
    let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
    let mut groups: HashSet<Pid> =
        descendants().iter().filter_map(|process| process.group).collect();
    groups.remove(&process::getpgrp());
    for group in groups {
        // The group may have ended by now.
        let _ = process::kill_process_group(group, signal);
    }
}

/// Kills the process group that `leader` has started.
pub fn kill_group_of(leader: &Child) {
    let _ = process::kill_process_group(Pid::from_child(leader), Signal::KILL);
}

/// Adds the children that have ended to `ended`, and returns whether any is left.
pub fn reap(ended: &mut Vec<(Pid, ExitStatus)>) -> io::Result<bool> {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => ended.push((pid, ExitStatus::from_raw(status.as_raw()))),
            Ok(None) => return Ok(true),
            Err(Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Kills and reaps every child that is not `spared`, and with [`adopt_orphans`] their descendants.
///
/// It goes one generation at a time, because only the id of an unreaped child cannot have passed
/// to another process.
pub fn kill_children(spared: &HashSet<Pid>) -> io::Result<()> {
    let (this, start) = (process::getpid(), Instant::now());
    loop {
        let children: Vec<Pid> = all()
            .filter(|child| child.parent == this && !spared.contains(&child.pid))
            .map(|child| child.pid)
            .collect();
        let Some(survivor) = children.first() else { return Ok(()) };
        if start.elapsed() > KILL_PATIENCE {
            let pid = survivor.as_raw_nonzero();
            return Err(io::Error::other(format!(
                "process {pid} of the job cannot be killed; see `ps -l {pid}`"
            )));
        }
        // A failure of either call leaves the child in the next round's list.
        for &child in &children {
            let _ = process::kill_process(child, Signal::KILL);
        }
        thread::sleep(Duration::from_millis(5));
        for &child in &children {
            let _ = process::waitpid(Some(child), WaitOptions::NOHANG);
        }
    }
}

fn by_parent() -> HashMap<Pid, Vec<Process>> {
    let mut by_parent = HashMap::<Pid, Vec<Process>>::new();
    all().for_each(|process| by_parent.entry(process.parent).or_default().push(process));
    by_parent
}

fn descendants() -> Vec<Process> {
    descendants_of(process::getpid(), &mut by_parent())
}

fn descendants_of(ancestor: Pid, by_parent: &mut HashMap<Pid, Vec<Process>>) -> Vec<Process> {
    let mut unvisited = by_parent.remove(&ancestor).unwrap_or_default();
    let mut found = Vec::new();
    while let Some(process) = unvisited.pop() {
        unvisited.extend(by_parent.remove(&process.pid).unwrap_or_default());
        found.push(process);
    }
    found
}

fn all() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = parse_pid(entry.file_name().to_str()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name before these fields may hold any bytes, parentheses too.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let mut fields = str::from_utf8(after_name).ok()?.split_whitespace().skip(1);
        Some(Process { pid, parent: parse_pid(fields.next()?)?, group: parse_pid(fields.next()?) })
    })
}

fn parse_pid(text: &str) -> Option<Pid> {
    text.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw)
}
