//! What the ranks of a job have found, as rank 0 holds it.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::host::Host;

/// How one rank reaches another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Way {
    pub transport: String,
    /// The interfaces at this end.
    pub rails: Vec<String>,
    /// Whether its data leaves the host unencrypted.
    pub is_in_the_clear: bool,
    /// Why nothing faster is used, if that is unexpected.
    pub fallback: Option<String>,
}

/// One end's view of a pair. The error says why the pair is broken.
pub type Link = Result<Way, String>;

/// One direction of a pair.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub latency_us: f64,
    pub bandwidth_gbs: f64,
}

impl Timing {
    pub fn or_better(self, other: Self) -> Self {
        Self {
            latency_us: self.latency_us.min(other.latency_us),
            bandwidth_gbs: self.bandwidth_gbs.max(other.bandwidth_gbs),
        }
    }
}

/// One rank's links. Most are alike, and rank 0 holds those of all ranks, so each is kept once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Links {
    distinct: Vec<Link>,
    by_peer: Vec<u32>,
    timings: BTreeMap<usize, Timing>,
}

impl Links {
    pub fn new(links: &[Link], timings: BTreeMap<usize, Timing>) -> Self {
        let (mut distinct, mut known) = (Vec::new(), HashMap::new());
        let by_peer = links.iter().map(|link| {
            *known.entry(link).or_insert_with(|| {
                distinct.push(link.clone());
                distinct.len() as u32 - 1
            })
        });
        Self { by_peer: by_peer.collect(), distinct, timings }
    }
}

pub struct Rank {
    /// Its index in [`Survey::hosts`].
    pub host: usize,
    pub links: Links,
}

pub struct Survey {
    pub hosts: Vec<Host>,
    /// `None` for a rank whose results did not reach rank 0.
    pub ranks: Vec<Option<Rank>>,
}

/// What is common to links that should be about as fast as each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class<'a> {
    pub spans_hosts: bool,
    pub transport: &'a str,
    pub is_in_the_clear: bool,
}

impl Survey {
    /// Each pair once, the lower rank first.
    pub fn pairs(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let size = self.ranks.len();
        (0..size).flat_map(move |low| (low + 1..size).map(move |high| [low, high]))
    }

    pub fn host_of(&self, rank: usize) -> Option<usize> {
        Some(self.ranks[rank].as_ref()?.host)
    }

    pub fn ranks_on(&self, host: usize) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.host_of(rank) == Some(host)).collect()
    }

    pub fn describe(&self, rank: usize) -> String {
        match self.host_of(rank) {
            Some(host) => format!("rank {rank} on {}", self.hosts[host].name),
            None => format!("rank {rank}"),
        }
    }

    fn link(&self, from: usize, to: usize) -> Option<&Link> {
        let links = &self.ranks[from].as_ref()?.links;
        links.distinct.get(*links.by_peer.get(to)? as usize)
    }

    /// Why a pair is broken, if either end says that it is.
    pub fn fault(&self, one: usize, other: usize) -> Option<&str> {
        let ends = [self.link(one, other), self.link(other, one)];
        ends.into_iter().flatten().find_map(|link| link.as_ref().err()).map(String::as_str)
    }

    /// `None` if the pair is broken, or `from` has not reported.
    pub fn way(&self, from: usize, to: usize) -> Option<&Way> {
        self.link(from, to)?.as_ref().ok().filter(|_| self.fault(from, to).is_none())
    }

    pub fn class(&self, from: usize, to: usize) -> Option<Class<'_>> {
        let spans_hosts = self.host_of(from)? != self.host_of(to)?;
        let Way { transport, is_in_the_clear, .. } = self.way(from, to)?;
        Some(Class { spans_hosts, transport, is_in_the_clear: *is_in_the_clear })
    }

    pub fn timing(&self, from: usize, to: usize) -> Option<Timing> {
        self.way(from, to)?;
        self.ranks[from].as_ref()?.links.timings.get(&to).copied()
    }

    /// Every timed direction, with its sender and receiver.
    pub fn timings_by_class(&self) -> BTreeMap<Class<'_>, Vec<([usize; 2], Timing)>> {
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        for (from, rank) in self.ranks.iter().enumerate() {
            for (&to, &timing) in rank.iter().flat_map(|rank| &rank.links.timings) {
                if let Some(class) = self.class(from, to) {
                    classes.entry(class).or_default().push(([from, to], timing));
                }
            }
        }
        classes
    }
}

/// The value that `share` of `values` lie below. There must be one.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Three significant digits, or more before the point.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

/// Such as `ranks 0-3, 8`. They must be in order.
pub fn name_ranks(ranks: &[usize]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", crate::output::ranges(ranks, ", "))
}
