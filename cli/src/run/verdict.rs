//! Decides which failures to report, in what order, and the job's exit status. No I/O, no clock.
//!
//! A rank that dies takes down the ranks that wait for it, and their exits may be seen before its
//! own. So a failure is held back while a rank that it blames is still running.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::protocol::{Exit, Status};
use super::signals;

/// How long a failure is held back.
const BLAME_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Verdict {
    keep_going: bool,
    running: usize,
    /// By rank; `None` while it runs.
    exits: Vec<Option<Exit>>,
    /// Failed ranks that are not reported yet, each with the time when its wait ends.
    held: VecDeque<(usize, Instant)>,
    first_reported: Option<Status>,
    /// The ranks that have failed, and whose replacements have joined.
    replaced: HashSet<usize>,
    /// By rank; empty if all run on the launcher's host.
    hosts: Vec<String>,
}

impl Verdict {
    pub fn new(size: usize, keep_going: bool) -> Self {
        let exits = (0..size).map(|_| None).collect();
        Self { keep_going, running: size, exits, ..Self::default() }
    }

    pub fn name_hosts(&mut self, by_rank: &[&str]) {
        self.hosts = by_rank.iter().map(|&host| host.to_owned()).collect();
    }

    pub fn has_exited(&self, rank: usize) -> bool {
        self.exits[rank].is_some()
    }

    pub fn have_all_exited(&self) -> bool {
        self.running == 0
    }

    pub fn record(&mut self, exit: Exit, now: Instant) {
        let rank = exit.rank;
        if exit.status.is_failure() {
            self.held.push_back((rank, now + BLAME_WAIT));
        }
        self.running -= usize::from(self.exits[rank].replace(exit).is_none());
    }

    /// A replacement of `rank` has joined. Returns the failure, unless that has been reported.
    pub fn revive(&mut self, rank: usize) -> Option<String> {
        let exit = self.exits[rank].take()?;
        self.running += 1;
        self.replaced.insert(rank);
        self.first_reported.get_or_insert(exit.status);
        self.held.remove(self.held.iter().position(|&(held, _)| held == rank)?);
        Some(describe(&exit, self.hosts.get(rank)))
    }

    /// When [`Self::next_report`] stops waiting for a blamed rank.
    pub fn deadline(&self) -> Option<Instant> {
        self.held.front().map(|&(_, deadline)| deadline)
    }

    /// The next failure to tell the user of, causes before their consequences.
    pub fn next_report(&mut self, now: Instant) -> Option<String> {
        let &(earliest, deadline) = self.held.front()?;
        let culprit = self.exits[self.follow_blame(earliest)].as_ref()?;
        let explained = culprit.blames.iter().any(|&rank| self.has_failed(rank));
        let awaited = culprit.blames.iter().any(|&rank| self.exits[rank].is_none());
        if awaited && !explained && now < deadline {
            return None;
        }
        self.held.retain(|&(rank, _)| rank != culprit.rank);
        self.first_reported.get_or_insert(culprit.status);
        Some(describe(culprit, self.hosts.get(culprit.rank)))
    }

    /// Whether the remaining ranks are to be stopped.
    pub fn ends_job(&self) -> bool {
        self.first_reported.is_some() && !self.keep_going
    }

    pub fn exit_code(&self) -> u32 {
        match self.first_reported {
            Some(status) if !(self.keep_going && self.survivors_succeeded()) => status.exit_code(),
            _ => 0,
        }
    }

    /// A rank that noticed another's failure and then exited with an error is a survivor that
    /// failed. Any other failed rank counts as lost.
    fn survivors_succeeded(&self) -> bool {
        let failed_survivor = |exit: &Exit| {
            matches!(exit.status, Status::Code(1..))
                && exit.blames.iter().any(|&rank| self.has_failed(rank))
        };
        let exits = || self.exits.iter().flatten();
        exits().any(|exit| !exit.status.is_failure()) && !exits().any(failed_survivor)
    }

    /// The far end of the chain of blame among the held failures. In a circle that is the rank
    /// whose exit was seen first.
    fn follow_blame(&self, start: usize) -> usize {
        let is_held = |rank: &&usize| self.held.iter().any(|(held, _)| held == *rank);
        let mut chain = vec![start];
        let mut last = start;
        while let Some(&blamed) =
            self.exits[last].iter().flat_map(|exit| &exit.blames).find(is_held)
        {
            if chain.contains(&blamed) {
                return start;
            }
            chain.push(blamed);
            last = blamed;
        }
        last
    }

    fn has_failed(&self, rank: usize) -> bool {
        self.replaced.contains(&rank)
            || self.exits[rank].as_ref().is_some_and(|exit| exit.status.is_failure())
    }
}

fn describe(exit: &Exit, host: Option<&String>) -> String {
    let place = host.map(|host| format!(" on {host}")).unwrap_or_default();
    let how = match exit.status {
        // As Windows writes them.
        Status::Code(code @ 0x10000..) => format!("exited with status {code:#010X}"),
        Status::Code(code) => format!("exited with status {code}"),
        Status::Signal(signal) => format!("was killed by {}", signals::describe(signal)),
        Status::Lost => "is lost".to_owned(),
    };
    match exit.blames.last() {
        Some(blamed) => {
            format!("rank {}{place} {how}, after a call failed because of rank {blamed}", exit.rank)
        }
        None => format!("rank {}{place} {how}", exit.rank),
    }
}

#[cfg(test)]
mod tests {
    use super::Status::{Code, Signal};
    use super::*;

    /// The ranks reported and the exit code, when `exits` of four ranks are seen at one instant.
    fn judge(keep_going: bool, exits: &[(usize, Status, &[usize])]) -> (Vec<usize>, u32) {
        let (mut verdict, now) = (Verdict::new(4, keep_going), Instant::now());
        let mut reported = Vec::new();
        for &(rank, status, blames) in exits {
            verdict.record(Exit { rank, status, blames: blames.to_vec(), joins: 1 }, now);
            while let Some(report) = verdict.next_report(now) {
                reported.push(report.split(' ').nth(1).unwrap().parse().unwrap());
            }
        }
        (reported, verdict.exit_code())
    }

    #[test]
    fn a_chain_of_blame_is_reported_from_its_origin() {
        let exits: &[(_, _, &[_])] = &[(0, Code(1), &[1]), (1, Code(1), &[2]), (2, Signal(9), &[])];
        assert_eq!(judge(false, exits), (vec![2, 1, 0], 137));
    }

    #[test]
    fn mutual_blame_names_the_first_to_exit() {
        assert_eq!(judge(false, &[(1, Code(4), &[0]), (0, Code(5), &[1])]), (vec![1, 0], 4));
    }

    #[test]
    fn a_blamed_rank_that_succeeds_is_not_the_culprit() {
        assert_eq!(judge(false, &[(0, Code(1), &[1]), (1, Code(0), &[])]), (vec![0], 1));
        let exits: &[(_, _, &[_])] = &[(0, Code(1), &[1, 2]), (1, Code(0), &[]), (2, Code(3), &[])];
        assert_eq!(judge(false, exits), (vec![2, 0], 3));
    }

    #[test]
    fn the_wait_for_a_blamed_rank_ends() {
        let (mut verdict, now) = (Verdict::new(2, false), Instant::now());
        verdict.record(Exit { rank: 0, status: Code(1), blames: vec![1], joins: 1 }, now);
        assert_eq!(verdict.next_report(now), None);
        assert!(!verdict.ends_job());
        assert!(verdict.next_report(verdict.deadline().unwrap()).is_some());
        assert!(verdict.ends_job());
    }

    #[test]
    fn keeping_going_succeeds_only_if_the_survivors_do() {
        let lost = (0, Code(3), &[][..]);
        assert_eq!(judge(true, &[lost, (1, Signal(9), &[0]), (2, Code(0), &[0, 1])]).1, 0);
        assert_eq!(judge(true, &[lost, (1, Code(1), &[0]), (2, Code(0), &[0])]).1, 3);
        assert_eq!(judge(true, &[lost, (1, Code(4), &[])]).1, 3);
    }
}
