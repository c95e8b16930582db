//! Divides a host's cores among its ranks. No I/O.

use std::io;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::output::ranges;
use crate::run::topology::{Level, Topology};

// They read machines as Linux describes them.
#[cfg(all(test, target_os = "linux", not(rankwire_portable)))]
mod tests;

/// What each rank is confined to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Bind {
    /// An equal share of the cores.
    #[default]
    Cores,
    None,
    To(Level),
}

/// All that the command line says of cores.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Binding {
    pub bind: Bind,
    /// Ranks are dealt out to these.
    pub map: Option<Level>,
    /// With `ppr`: how many ranks each of those gets, and how many of them the launcher has counted on.
    pub per_object: Option<(usize, usize)>,
    pub cores_per_rank: Option<usize>,
    /// Whether ranks may share a core that they ask for.
    pub may_overload: bool,
}

impl Binding {
    /// This host's cores. Ranks that ask for none in particular run unbound on a system that cannot bind.
    pub fn topology(&self) -> Result<Topology> {
        let is_default =
            self.bind == Bind::Cores && self.map.is_none() && self.cores_per_rank.is_none();
        match Topology::usable() {
            Err(error)
                if self.bind == Bind::None
                    || is_default && error.kind() == io::ErrorKind::Unsupported =>
            {
                Ok(Topology::default())
            }
            usable => usable.context("cannot find the usable cores; try `--bind none`"),
        }
    }

    /// The hardware threads of each of a host's `ranks`. A rank with none is not bound.
    pub fn assign(&self, host: &Topology, ranks: usize) -> Result<Vec<Vec<usize>>> {
        let bound_to = if let Bind::To(level) = self.bind { Some(level) } else { None };
        if let Some(level) = self.map.into_iter().chain(bound_to).find(|&level| !host.has(level)) {
            bail!("the kernel tells of no {level} here: choose another, such as numa or core");
        }
        let map = self.map.filter(|&level| level > Level::Core || self.cores_per_rank.is_none());
        let groups = map.map_or_else(|| vec![host.clone()], |level| host.split(level));
        let (run, expected) = self.per_object.unwrap_or((1, groups.len()));
        if let Some(level) = map {
            ensure!(
                expected == groups.len(),
                "--map-by ppr counts on {expected} of {level}, as the launcher has, and this host has {}: \
                 use --ppn with --map-by {level}",
                groups.len()
            );
        }
        let mut cpus = vec![Vec::new(); ranks];
        for (index, group) in groups.iter().enumerate().filter(|_| self.bind != Bind::None) {
            let members: Vec<_> =
                (0..ranks).filter(|rank| rank / run % groups.len() == index).collect();
            let parts = self.divide(group, members.len(), map)?;
            for (rank, part) in members.into_iter().zip(parts) {
                cpus[rank] =
                    bound_to.map_or_else(|| part.cpus(), |level| host.round(&part, level).cpus());
                cpus[rank].sort_unstable();
            }
        }
        Ok(cpus)
    }

    /// Where in `group`, a part of the host by `map`, each of its ranks belongs.
    fn divide(&self, group: &Topology, ranks: usize, map: Option<Level>) -> Result<Vec<Topology>> {
        let unit =
            if self.bind == Bind::To(Level::Hwthread) { Level::Hwthread } else { Level::Core };
        let each = match (self.bind, self.cores_per_rank) {
            _ if ranks == 0 => return Ok(Vec::new()),
            (_, Some(each)) => each,
            (Bind::To(Level::Hwthread | Level::Core), _) => 1,
            (Bind::To(level), _) => return Ok(spread(group, level, ranks)),
            _ => {
                let whole =
                    || vec![if map.is_some() { group.clone() } else { Topology::default() }; ranks];
                return Ok(share(group, ranks).unwrap_or_else(whole));
            }
        };
        let (runs, units) = (runs(group, unit, each, ranks), group.split(unit).len());
        let place = map.map_or("this host".into(), |level| format!("one {level}"));
        ensure!(
            each <= units,
            "a rank is to have {each} {unit}s, and {place} has {units} that the job may use: ask for fewer"
        );
        ensure!(
            ranks <= runs.len() || self.may_overload,
            "{ranks} ranks need {} {unit}s, and {place} has {units} that the job may use: \
             start fewer ranks, or let them share with --oversubscribe",
            ranks * each
        );
        Ok(runs.into_iter().cycle().take(ranks).collect())
    }
}

/// Runs of `each` units. None crosses a cache, node or socket if enough remain without those.
fn runs(group: &Topology, unit: Level, each: usize, wanted: usize) -> Vec<Topology> {
    let within = |parts: Vec<Topology>| -> Vec<_> {
        let runs_of = |part: &Topology| {
            Vec::from_iter(part.split(unit).chunks_exact(each).map(Topology::join))
        };
        parts.iter().flat_map(runs_of).collect()
    };
    let tidy = [Level::Cache, Level::Numa, Level::Socket].map(|level| within(group.split(level)));
    tidy.into_iter()
        .find(|runs| runs.len() >= wanted)
        .unwrap_or_else(|| within(vec![group.clone()]))
}

/// One `level` for each rank, evenly, with neighbouring ranks together.
fn spread(group: &Topology, level: Level, ranks: usize) -> Vec<Topology> {
    // A cpuset may leave some with fewer cores, and those then get fewer ranks.
    let objects = group.split(level);
    let places = if ranks <= objects.len() { objects } else { group.split(Level::Core) };
    (0..ranks).map(|rank| places[rank * places.len() / ranks].clone()).collect()
}

/// Equal shares, unless the ranks outnumber the threads unevenly. A core's threads are parted only
/// when there are more ranks than cores.
fn share(group: &Topology, ranks: usize) -> Option<Vec<Topology>> {
    let [cores, threads] = [Level::Core, Level::Hwthread].map(|level| group.split(level));
    let Some(units) = [&cores, &threads].into_iter().find(|units| units.len() >= ranks) else {
        // The kernel does not balance ranks that yield to each other, and an even split is plain.
        let each = ranks.checked_div(threads.len()).filter(|each| each * threads.len() == ranks)?;
        return Some((0..ranks).map(|rank| threads[rank / each].clone()).collect());
    };
    // A job runs at the pace of its slowest rank, so the remainder would be of no use to the others.
    let each = units.len() / ranks;
    Some(
        (0..ranks)
            .map(|rank| Topology::join(&units[rank * units.len() / ranks..][..each]))
            .collect(),
    )
}

/// For example `cores 0-3,8`, numbered as for `taskset`.
pub fn describe(cpus: &[usize]) -> String {
    if cpus.is_empty() { "not bound".into() } else { format!("cores {}", ranges(cpus, ",")) }
}
