//! From a survey to its problems. No I/O, no clock.

mod slow;
#[cfg(test)]
mod tests;
mod unused;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::survey::{Survey, name_ranks};

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Broken,
    Missing,
    Fallback,
    Slow,
    UnusedInterface,
    Host,
}

impl Kind {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Broken | Self::Missing)
    }
}

/// The field names are those of the JSON.
#[derive(Debug, Serialize)]
pub struct Problem {
    pub kind: Kind,
    /// Indices into the survey's hosts.
    pub hosts: BTreeSet<usize>,
    /// Those that have it, the lower rank first. The detail is that of the first.
    pub pairs: Vec<[usize; 2]>,
    pub detail: String,
    pub remedy: String,
}

pub fn is_sound(problems: &[Problem]) -> bool {
    !problems.iter().any(|problem| problem.kind.is_failure())
}

pub fn problems(survey: &Survey) -> Vec<Problem> {
    let mut found = Found { survey, problems: BTreeMap::new() };
    for pair @ [one, other] in survey.pairs() {
        let both = || format!("{} and {}", survey.describe(one), survey.describe(other));
        if let Some(fault) = survey.fault(one, other) {
            let remedy = if survey.host_of(one) == survey.host_of(other) {
                "Compare the two ranks' settings, and run `rankwire doctor` alone on their host"
            } else {
                "Compare the two ranks' settings, and check the firewalls, routes and MTUs between them"
            };
            found.add(Kind::Broken, pair, "", || {
                let names_both = pair.iter().all(|&rank| fault.contains(&survey.describe(rank)));
                let detail = if names_both { fault.into() } else { format!("{}: {fault}", both()) };
                (detail, remedy.into())
            });
        } else if let Some(way) = survey.way(one, other)
            && let Some(reasons) = &way.fallback
        {
            found.add(Kind::Fallback, pair, &way.transport, || {
                let remedy = "Run `rankwire doctor` alone where it failed. If this is meant, \
                              leave the faster transport out of RANKWIRE_TRANSPORTS";
                (format!("{} use {}: {reasons}", both(), way.transport), remedy.into())
            });
        }
    }
    slow::find(&mut found);
    unused::find(&mut found);
    let mut problems: Vec<_> = found.problems.into_values().collect();
    problems.extend(missing(survey).into_iter().chain(of_hosts(survey)));
    problems.sort_by_key(|problem| problem.kind);
    problems
}

/// The pairs that are far slower than their like, one for each two hosts before the others.
pub fn slow_pairs(survey: &Survey) -> Vec<[usize; 2]> {
    let mut found = Found { survey, problems: BTreeMap::new() };
    slow::find(&mut found);
    let numbered = found.problems.into_values().flat_map(|slow| slow.pairs.into_iter().enumerate());
    numbered.collect::<BTreeSet<_>>().into_iter().map(|(_, pair)| pair).collect()
}

/// Problems of pairs. Those of one kind and topic between the same hosts are one problem.
struct Found<'a> {
    survey: &'a Survey,
    problems: BTreeMap<(Kind, [Option<usize>; 2], &'a str), Problem>,
}

impl<'a> Found<'a> {
    /// `explain` gives the detail and the remedy.
    fn add(
        &mut self,
        kind: Kind,
        pair: [usize; 2],
        topic: &'a str,
        explain: impl FnOnce() -> (String, String),
    ) {
        let mut hosts = pair.map(|rank| self.survey.host_of(rank));
        hosts.sort();
        let problem = self.problems.entry((kind, hosts, topic)).or_insert_with(|| {
            let ((detail, remedy), hosts) = (explain(), hosts.into_iter().flatten().collect());
            Problem { kind, hosts, pairs: Vec::new(), detail, remedy }
        });
        if problem.pairs.last() != Some(&pair) {
            problem.pairs.push(pair);
        }
    }
}

fn missing(survey: &Survey) -> Option<Problem> {
    let ranks: Vec<_> =
        (0..survey.ranks.len()).filter(|&rank| survey.ranks[rank].is_none()).collect();
    (!ranks.is_empty()).then(|| Problem {
        kind: Kind::Missing,
        hosts: BTreeSet::new(),
        pairs: Vec::new(),
        detail: format!("no results came from {}, by any way", name_ranks(&ranks)),
        remedy: "Mend the broken pairs. A rank that is only cut off says why on its stderr".into(),
    })
}

fn of_hosts(survey: &Survey) -> Vec<Problem> {
    let mut alike = BTreeMap::<_, BTreeSet<_>>::new();
    for (index, host) in survey.hosts.iter().enumerate() {
        for finding in host.problems() {
            let key = (&finding.subject, &finding.detail, &finding.remedy);
            alike.entry(key).or_default().insert(index);
        }
    }
    let problems = alike.into_iter().map(|((subject, detail, remedy), hosts)| {
        let first = hosts.first().map_or("", |&host| &survey.hosts[host].name);
        let others =
            if hosts.len() > 1 { format!(" and {} more", hosts.len() - 1) } else { "".into() };
        Problem {
            kind: Kind::Host,
            detail: format!("{subject} on {first}{others}: {detail}"),
            remedy: remedy.clone().unwrap_or_default(),
            pairs: Vec::new(),
            hosts,
        }
    });
    problems.collect()
}
