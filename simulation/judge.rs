//! The promises that a run must have kept.

use rankwire::ErrorKind;

use crate::{
    job::Run,
    journal::{Decision, Entry, Event, Failure},
    scenario::{Cut, PEER_TIMEOUT},
};

/// The error says which promise was broken.
pub type Verdict = Result<(), String>;

pub fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(complaint()) }
}

/// What holds however the network behaves.
pub fn basic_promises(run: &Run) -> Verdict {
    nobody_hangs(run)?;
    let journal = &run.journal[..];
    let decisions = Decisions::of(journal);
    for entry @ Entry { rank, event, .. } in journal {
        let is_right = match event {
            Event::WrongResult => false,
            Event::Decided(Decision::Agreed { attempt, ok: true }) => {
                !did(journal, *rank, &Event::Objects(*attempt))
            }
            Event::Decided(Decision::Agreed { attempt, ok: false }) => {
                journal.iter().any(|other| other.event == Event::Objects(*attempt))
            }
            Event::Decided(Decision::Shrunk { members, .. } | Decision::Grown { members, .. }) => {
                members.is_sorted() && members.contains(rank)
            }
            // Only one side of a partition finishes, and its ranks have been through the same.
            Event::Finished(members) => journal.iter().all(|other| match &other.event {
                Event::Finished(theirs) => {
                    match [members.contains(&other.rank), theirs.contains(rank)] {
                        [true, true] => decisions.concur(*rank, other.rank),
                        [ours, theirs] => ours || theirs,
                    }
                }
                _ => true,
            }),
            _ => true,
        };
        ensure(is_right, || format!("this cannot be right: {entry:?}"))?;
    }
    Ok(())
}

/// What holds if each cut is either short, or a partition for good.
pub fn all_promises(run: &Run) -> Verdict {
    basic_promises(run)?;
    let journal = &run.journal[..];
    let decisions = Decisions::of(journal);
    for (index, entry @ Entry { rank, event, .. }) in journal.iter().enumerate() {
        let past = &journal[..index];
        match event {
            Event::Failed(failure) => ensure(is_just(past, *rank, failure), || {
                format!("the wrong rank or the wrong kind is named: {entry:?}")
            })?,
            Event::Excluded(failure) => {
                let is_apart = is_lost(past, *rank, *rank)
                    || partitions(past).next().is_some()
                    || (past.iter().any(is_any_long_stop) || hung_ranks_count(past))
                        && failure.message.contains("minority")
                    || *rank >= run.size && (0..run.size).all(|old| is_gone(past, *rank, old));
                ensure(is_apart, || format!("a sound rank was excluded: {entry:?}"))?
            }
            Event::Decided(Decision::Shrunk { members, .. } | Decision::Grown { members, .. }) => {
                let is_owed = |other: &usize| {
                    (*other < run.size || did(past, *other, &Event::Joined))
                        && members.binary_search(other).is_err()
                        && !is_gone(past, *rank, *other)
                };
                let dropped = (0..decisions.0.len()).find(is_owed);
                ensure(dropped.is_none(), || format!("{dropped:?} is left out: {entry:?}"))?;
            }
            _ => {}
        }
    }
    let partitions: Vec<_> = partitions(journal).collect();
    for one in 0..decisions.0.len() {
        for other in (0..one).filter(|&other| !partitions.iter().any(|p| p.separates(one, other))) {
            ensure(decisions.concur(one, other), || format!("ranks {other} and {one} differ"))?;
        }
    }
    Ok(())
}

pub fn nobody_hangs(run: &Run) -> Verdict {
    ensure(run.hung.is_empty(), || format!("it hangs:\n{}", run.hung.join("\n")))
}

/// Each rank's decisions, in order.
struct Decisions<'a>(Vec<Vec<&'a Decision>>);

impl<'a> Decisions<'a> {
    fn of(journal: &'a [Entry]) -> Self {
        let size = journal.iter().map(|entry| entry.rank + 1).max().unwrap_or(0);
        let mut by_rank = vec![Vec::new(); size];
        for entry in journal {
            if let Event::Decided(decision) = &entry.event {
                by_rank[entry.rank].push(decision);
            }
        }
        Self(by_rank)
    }

    /// Whether the two decided alike whenever both did.
    fn concur(&self, one: usize, other: usize) -> bool {
        let occasion = |decision: &Decision| match decision {
            Decision::Agreed { attempt, .. } => (*attempt, 0),
            Decision::Shrunk { attempt, .. } => (*attempt, 1),
            Decision::Grown { attempt, .. } => (*attempt, 2),
        };
        self.0[one].iter().all(|ours| {
            self.0[other].iter().all(|theirs| occasion(ours) != occasion(theirs) || ours == theirs)
        })
    }
}

fn did(journal: &[Entry], rank: usize, event: &Event) -> bool {
    journal.iter().any(|entry| entry.rank == rank && entry.event == *event)
}

fn partitions(journal: &[Entry]) -> impl Iterator<Item = &Cut> {
    journal.iter().filter_map(|entry| match &entry.event {
        Event::Cut(cut) if cut.lasts.is_none() => Some(cut),
        _ => None,
    })
}

fn has_left(past: &[Entry], rank: usize) -> bool {
    let ends =
        |event: &Event| matches!(event, Event::Leaves | Event::Finished(_) | Event::Excluded(_));
    past.iter().any(|entry| entry.rank == rank && ends(&entry.event))
}

fn is_long_stop(entry: &Entry) -> bool {
    matches!(entry.event, Event::Stopped { is_whole_job: false, lasts } if lasts > PEER_TIMEOUT)
}

/// The rank that leaves one out may go before it has had the confirmation.
fn hung_ranks_count(past: &[Entry]) -> bool {
    past.iter()
        .skip_while(|it| it.event != Event::Hangs)
        .any(|it| matches!(it.event, Event::Crashed | Event::Leaves))
}

/// An end that is found just after it does not count as known.
fn is_any_long_stop(entry: &Entry) -> bool {
    matches!(entry.event, Event::Stopped { lasts, .. } if lasts > PEER_TIMEOUT)
}

fn is_lost(past: &[Entry], observer: usize, rank: usize) -> bool {
    past.iter().any(|it| {
        it.rank == rank && (matches!(it.event, Event::Crashed | Event::Hangs) || is_long_stop(it))
    }) || partitions(past).any(|cut| cut.separates(observer, rank))
}

fn is_gone(past: &[Entry], observer: usize, rank: usize) -> bool {
    has_left(past, rank) || is_lost(past, observer, rank)
}

fn is_just(past: &[Entry], observer: usize, failure: &Failure) -> bool {
    let anyone_is_lost = || {
        partitions(past).next().is_some()
            || past
                .iter()
                .any(|it| matches!(it.event, Event::Crashed | Event::Hangs) || is_long_stop(it))
    };
    match (failure.kind, failure.culprit) {
        // The news that a rank has left can be lost with the rank that kept it.
        (ErrorKind::PeerLost, Some(rank)) => {
            is_lost(past, observer, rank)
                || has_left(past, rank) && anyone_is_lost()
                || is_lost(past, observer, observer)
                || rank == observer
                    && (partitions(past).next().is_some() || past.iter().any(is_any_long_stop))
        }
        (ErrorKind::Closed, Some(rank)) => has_left(past, rank),
        (ErrorKind::TimedOut, _) => past.iter().any(|entry| entry.event == Event::Hangs),
        // A receive from any rank has run out of senders.
        (ErrorKind::Closed, None) => {
            anyone_is_lost() || past.iter().any(|entry| entry.event == Event::Leaves)
        }
        (ErrorKind::Cancelled, Some(rank)) => did(past, rank, &Event::Revokes),
        _ => false,
    }
}
