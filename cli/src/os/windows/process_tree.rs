//! The descendants of this process. They are in its job object, and end when it does, however that happens.

use std::{
    collections::{HashMap, HashSet},
    io,
    os::windows::io::{AsRawHandle, OwnedHandle},
    process::{self, Child, ExitStatus},
    ptr,
    sync::{LazyLock, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use rankwire_base::os::{opened, processes::Process, succeeded};
use windows_sys::Win32::System::{JobObjects::*, Threading::GetCurrentProcess};

use super::signals::{self, SIGCONT, SIGKILL, SIGSTOP};
use crate::os::{Pid, family};

const KILL_PATIENCE: Duration = Duration::from_secs(10);
const MOST_PROCESSES: usize = 1 << 14;

static JOB: LazyLock<io::Result<OwnedHandle>> = LazyLock::new(|| {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    // SAFETY: the handle is new, and the limits are of the class and the size that the call is told.
    unsafe {
        let job = opened(CreateJobObjectW(ptr::null(), ptr::null()))?;
        succeeded(SetInformationJobObject(
            job.as_raw_handle(),
            JobObjectExtendedLimitInformation,
            (&raw const limits).cast(),
            size_of_val(&limits) as u32,
        ))?;
        succeeded(AssignProcessToJobObject(job.as_raw_handle(), GetCurrentProcess())).map(|()| job)
    }
});

static RANKS: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// Puts this process into a job object, which all its later descendants inherit.
pub fn adopt_orphans() -> io::Result<()> {
    JOB.as_ref().map(drop).map_err(|error| io::Error::other(format!("no job object: {error}")))
}

/// The job object has them already.
pub fn adopt_session(_: u32) {}

/// The ids of all descendants.
pub fn descendant_ids() -> HashSet<Pid> {
    // Two counts of 32 bits come first.
    let mut list = vec![0usize; 1 + MOST_PROCESSES];
    if let Ok(job) = &*JOB {
        // SAFETY: the list has the size that the call is told.
        unsafe {
            QueryInformationJobObject(
                job.as_raw_handle(),
                JobObjectBasicProcessIdList,
                list.as_mut_ptr().cast(),
                size_of_val(&list[..]) as u32,
                ptr::null_mut(),
            )
        };
    }
    list[1..]
        .iter()
        .take(list[0] >> 32)
        .filter(|&&id| id != process::id() as usize)
        .map(|&id| id as Pid)
        .collect()
}

/// For each of `ancestors`, itself and its descendants.
pub fn families(ancestors: impl Iterator<Item = Pid>) -> HashMap<Pid, Vec<Pid>> {
    // A stranger's parent may have had the id of one of ours.
    let ours = descendant_ids();
    family::families(
        Process::all().filter(|it| ours.contains(&it.id)).map(|it| (it.id, it.parent)),
        ancestors,
    )
}

/// Any request to end is Ctrl-C on the ranks' console.
pub fn signal_descendants(signal: i32) {
    if ![SIGCONT, SIGSTOP].contains(&signal) {
        signals::press_ctrl_c();
    }
}

/// Kills `leader` and what it has started.
pub fn kill_group_of(leader: &Child) {
    families([leader.id() as Pid].into_iter())
        .into_values()
        .flatten()
        .for_each(|id| signals::send(id, SIGKILL));
}

/// Tells when it is worth calling [`reap`].
pub struct Endings(tokio::time::Interval);

impl Endings {
    pub fn new() -> io::Result<Self> {
        let mut ticks = tokio::time::interval(Duration::from_millis(20));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        Ok(Self(ticks))
    }

    /// Cancel safe.
    pub async fn next(&mut self) {
        self.0.tick().await;
    }
}

/// Lets [`reap`] wait for a rank.
pub fn watch(rank: Child) {
    RANKS.lock().unwrap_or_else(PoisonError::into_inner).push(rank);
}

/// Adds the ranks that have ended to `ended`, and returns whether any descendant is left.
pub fn reap(ended: &mut Vec<(Pid, ExitStatus)>) -> io::Result<bool> {
    let mut ranks = RANKS.lock().unwrap_or_else(PoisonError::into_inner);
    ranks.retain_mut(|rank| {
        rank.try_wait()
            .ok()
            .flatten()
            .map(|status| ended.push((rank.id() as Pid, status)))
            .is_none()
    });
    Ok(!ranks.is_empty() || !descendant_ids().is_empty())
}

/// Kills every descendant that is not `spared`.
pub fn kill_children(spared: &HashSet<Pid>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let left = &descendant_ids() - spared;
        let Some(id) = left.iter().next() else { return Ok(()) };
        if start.elapsed() > KILL_PATIENCE {
            return Err(io::Error::other(format!("process {id} of the job cannot be killed")));
        }
        left.iter().for_each(|&id| signals::send(id, SIGKILL));
        thread::sleep(Duration::from_millis(5));
    }
}
