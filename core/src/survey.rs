//! What a survey found, and how it reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use serde::{Deserialize, Serialize};

/// A warning lists no more lines than this.
const MOST_LINES: usize = 40;

pub(crate) const PAIRING: &str =
    "The n-th opening of a name on one rank pairs with the n-th on the others";

pub(crate) fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

/// A channel's name, as one rank knows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    /// The id of its group.
    pub group: u64,
    /// The name.
    pub name: String,
    /// How often the rank has opened it.
    pub count: u64,
    /// Whether one of the rank's pending calls is on it.
    pub is_awaited: bool,
}

/// A pending call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// The operation, and its channel or its number.
    pub call: String,
    /// Where the program made it.
    pub site: String,
    /// The world rank that it waits for, unless any will do.
    pub rank: Option<usize>,
    /// False if it waits for nobody but its own task.
    pub polled: bool,
    /// For how long it has not moved.
    pub seconds: f64,
}

/// A link, as one of its ends sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// The other end's world rank.
    pub rank: usize,
    /// What carries the data.
    pub transport: String,
    /// Payload sent to that rank.
    pub bytes_sent: u64,
    /// Payload that this rank has read from that one's memory instead.
    pub bytes_read: u64,
}

/// What one rank says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankReport {
    /// The oldest first.
    pub waits: Vec<Wait>,
    /// The last call that it made, with its source line.
    pub last_call: Option<String>,
    /// Its links.
    pub peers: Vec<Peer>,
    /// The names of its channels.
    pub channels: Vec<Opened>,
}

/// What is known of one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Sighting {
    /// It answered.
    Running(RankReport),
    /// It has left the job.
    Left,
    /// It has died, or was given up.
    Lost,
    /// It did not answer.
    Silent,
}

/// The whole job at about one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// Each rank's host.
    pub hosts: Vec<String>,
    /// Each rank.
    pub ranks: Vec<Sighting>,
}

impl Survey {
    fn waits_of(&self, rank: usize) -> &[Wait] {
        match self.ranks.get(rank) {
            Some(Sighting::Running(report)) => &report.waits,
            _ => &[],
        }
    }

    fn awaited_by(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.waits_of(rank)
            .iter()
            .filter_map(|wait| wait.rank)
            .filter(|&other| other < self.ranks.len())
    }

    /// Ranks of which each waits for the next, and the last for the first.
    pub fn cycle(&self) -> Option<Vec<usize>> {
        // Ranks that wait for nobody in the set cannot be on a cycle. Each of the rest leads to one.
        let mut stuck: BTreeSet<_> = (0..self.ranks.len()).collect();
        loop {
            let before = stuck.clone();
            stuck.retain(|&rank| self.awaited_by(rank).any(|other| before.contains(&other)));
            if stuck.len() == before.len() {
                break;
            }
        }
        let mut path = vec![*stuck.first()?];
        loop {
            let next = self.awaited_by(*path.last()?).find(|other| stuck.contains(other))?;
            match path.iter().position(|&rank| rank == next) {
                Some(start) => return Some(path.split_off(start)),
                None => path.push(next),
            }
        }
    }

    /// What one rank does, a line for each of its waits.
    pub fn lines_of(&self, rank: usize) -> Vec<String> {
        let who = format!("rank {rank} on {}", self.hosts.get(rank).map_or("", String::as_str));
        let report = match &self.ranks[rank] {
            Sighting::Running(report) => report,
            Sighting::Left => return vec![format!("{who} has left the job")],
            Sighting::Lost => return vec![format!("{who} is lost")],
            Sighting::Silent => {
                return vec![format!("{who} does not answer: it may be stopped, or cut off")];
            }
        };
        if report.waits.is_empty() {
            let last = report
                .last_call
                .as_ref()
                .map_or("it has made none yet".into(), |last| format!("its last was {last}"));
            return vec![format!("{who} is in no Rankwire call; {last}")];
        }
        let line = |Wait { call, site, rank, polled, seconds }: &Wait| match rank {
            _ if !polled && *seconds == 0.0 => format!("{who} is busy in {call} at {site}"),
            _ if !polled => format!("{who} has not polled its {call} at {site} for {seconds:.1}s"),
            Some(rank) => {
                format!("{who} has waited {seconds:.1}s for rank {rank} in {call} at {site}")
            }
            None => format!("{who} has waited {seconds:.1}s for any rank in {call} at {site}"),
        };
        report.waits.iter().map(line).collect()
    }

    /// What the waits come down to.
    pub fn conclusion(&self) -> String {
        self.uneven_openings() + &self.cycle_or_culprits()
    }

    /// A line for each awaited channel whose name the ranks have not opened equally often.
    fn uneven_openings(&self) -> String {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (rank, sighting) in self.ranks.iter().enumerate() {
            let Sighting::Running(report) = sighting else { continue };
            report
                .channels
                .iter()
                .for_each(|it| by_name.entry((it.group, &it.name)).or_default().push((rank, it)));
        }
        let line = |ranks: Vec<(usize, &Opened)>| {
            let &(waiter, awaited) = ranks.iter().find(|(_, it)| it.is_awaited)?;
            let &(other, theirs) = ranks.iter().find(|(_, it)| it.count != awaited.count)?;
            let (name, [own, theirs]) = (&awaited.name, [awaited.count, theirs.count].map(times));
            Some(format!(
                "Channel {name:?} has been opened {own} on rank {waiter}, and {theirs} on rank {other}. {PAIRING}.\n"
            ))
        };
        by_name.into_values().filter_map(line).take(MOST_LINES).collect()
    }

    fn cycle_or_culprits(&self) -> String {
        let list = |ranks: &[usize], separator| {
            ranks.iter().take(MOST_LINES).map(usize::to_string).collect::<Vec<_>>().join(separator)
        };
        if let Some(cycle) = self.cycle() {
            return format!(
                "The waits form a cycle, which is a deadlock if it lasts: rank {} -> {}.",
                list(&cycle, " -> "),
                cycle[0]
            );
        }
        match &self.culprits()[..] {
            [] if (0..self.ranks.len()).all(|rank| self.waits_of(rank).is_empty()) => {
                "No rank is known to wait.".into()
            }
            [] => "The waits form no cycle.".into(),
            [culprit] => format!("The waits form no cycle. They come down to rank {culprit}."),
            culprits => {
                format!(
                    "The waits form no cycle. They come down to ranks {}.",
                    list(culprits, ", ")
                )
            }
        }
    }

    /// The ranks that are waited for, and wait for no rank themselves.
    fn culprits(&self) -> Vec<usize> {
        let awaited: BTreeSet<_> =
            (0..self.ranks.len()).flat_map(|rank| self.awaited_by(rank)).collect();
        awaited.into_iter().filter(|&rank| self.awaited_by(rank).next().is_none()).collect()
    }

    /// The text of a stall warning. In a large job, the ranks that matter most are the ones shown.
    pub fn explain(&self) -> String {
        let mut seen = BTreeSet::new();
        let ranks = self
            .cycle()
            .unwrap_or_default()
            .into_iter()
            .chain(self.culprits())
            .chain(0..self.ranks.len());
        let lines: Vec<_> =
            ranks.filter(|&rank| seen.insert(rank)).flat_map(|rank| self.lines_of(rank)).collect();
        let mut text: String =
            lines.iter().take(MOST_LINES).flat_map(|line| ["  ", line, "\n"]).collect();
        if lines.len() > MOST_LINES {
            let _ = writeln!(
                text,
                "  and {} more lines, which `rankwire status` shows",
                lines.len() - MOST_LINES
            );
        }
        text + &self.conclusion()
    }
}
