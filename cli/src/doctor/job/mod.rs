//! One rank's part in checking a job.
//!
//! No collective is used, since it might need the very pair that is broken. The ranks check all
//! their links first, and then talk along a [`Tree`] of those that work.

mod exchange;
mod schedule;
mod tree;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rankwire::{Comm, ErrorKind, Result, Route};
use rankwire_base::os;
use serde::{Deserialize, Serialize};

use self::exchange::{Exchange, Fault};
use self::schedule::Round;
use self::tree::Tree;
use super::host::{self, Host, Occasion};
use super::judge;
use super::survey::{Link, Links, Rank, Survey, Timing, Way};
use crate::os::Stream;
use crate::progress::Progress;

/// Blocked pairs time out side by side, up to this many for each rank.
const DIALS_AT_ONCE: usize = 256;
const MOST_RETIMED: usize = 32;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct RankInfo {
    name: String,
    /// The network stack, which makes a host.
    identity: String,
    /// The kernel. Containers on one machine compete for its cores and its ports.
    machine: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    /// The ranks that rank 0 has heard from, machine by machine.
    machines: Vec<Vec<usize>>,
    /// The ranks that examine their host for all its others.
    examiners: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Report {
    place: RankInfo,
    host: Option<Host>,
    links: Links,
}

pub async fn join() -> Result<Comm> {
    // Waiting for one's turn is no stall, and the tree counts on sends that need no receive.
    rankwire::builder().stall_warning(Duration::from_secs(600)).buffer(256 << 20).init().await
}

/// Every rank calls this. Rank 0 gets the results.
pub async fn examine(world: &Comm) -> Result<Option<Survey>> {
    let mut tester = Tester {
        world,
        links: Vec::new(),
        timings: BTreeMap::new(),
        progress: Progress::new((world.rank() == 0).then_some(Stream::Stderr)),
    };
    let (rank, is_root) = (world.rank(), world.rank() == 0);
    let place = RankInfo {
        name: os::host_name(),
        identity: os::host_identity(),
        machine: os::cores().machine,
    };
    tester.connect().await;
    tester.check().await?;

    let tree = tester.tree().await?;
    let places = tree.gather(place.clone()).await?;
    let plan = tree.broadcast(is_root.then(|| Plan::new(&places))).await?;
    let examines = plan.as_ref().is_some_and(|plan| plan.examiners.contains(&rank));
    let host = examines.then(|| host::examine(Occasion::InJob));
    let rounds = plan.map(|plan| schedule::rounds(&plan.machines)).unwrap_or_default();
    tester.time("timing pairs", &tree, &rounds).await?;
    tester.review().await;

    // A link may have broken under load, so each gathering gets a new tree.
    let report = |links| Report { place: place.clone(), host: host.clone(), links };
    let tree = tester.tree().await?;
    if !tree.is_rooted() {
        tester.complain();
    }
    let mut reports = tree.gather(report(tester.links())).await?;
    let doubted = is_root.then(|| doubted(&assemble(world.size(), &reports)));
    let rounds = tree.broadcast(doubted).await?.unwrap_or_default();
    if !rounds.is_empty() {
        tester.time("timing slow pairs again", &tree, &rounds).await?;
        reports.extend(tester.tree().await?.gather(report(tester.links())).await?);
    }
    Ok(is_root.then(|| assemble(world.size(), &reports)))
}

/// A pair may have been slow by chance, or for sharing a switch's uplink. Each gets a round alone.
fn doubted(survey: &Survey) -> Vec<Round> {
    judge::slow_pairs(survey).into_iter().take(MOST_RETIMED).map(|pair| vec![pair]).collect()
}

impl Plan {
    fn new(places: &BTreeMap<usize, RankInfo>) -> Self {
        let (mut machines, mut hosts) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        for (&rank, place) in places {
            machines.entry(&place.machine).or_default().push(rank);
        }
        let firsts = places.iter().filter(|(_, place)| hosts.insert(*place));
        Self {
            machines: machines.into_values().collect(),
            examiners: firsts.map(|(&rank, _)| rank).collect(),
        }
    }
}

fn assemble(size: usize, reports: &BTreeMap<usize, Report>) -> Survey {
    let (mut hosts, mut indices) = (Vec::new(), HashMap::new());
    let ranks = (0..size).map(|rank| {
        let Report { place, host, links } = reports.get(&rank)?;
        let host = *indices.entry(place).or_insert_with(|| {
            let unexamined =
                || Host { name: place.name.clone(), settings_are_valid: true, ..Host::default() };
            hosts.push(host.clone().unwrap_or_else(unexamined));
            hosts.len() - 1
        });
        Some(Rank { host, links: links.clone() })
    });
    Survey { ranks: ranks.collect(), hosts }
}

struct Tester<'a> {
    world: &'a Comm,
    /// By peer.
    links: Vec<Link>,
    timings: BTreeMap<usize, Timing>,
    progress: Progress,
}

fn link_of(route: Result<Route>) -> Link {
    let route = route.map_err(|error| error.to_string())?;
    let reasons = || route.rejected().iter().map(ToString::to_string).collect::<Vec<_>>();
    Ok(Way {
        transport: route.transport().into(),
        rails: route.rails().into(),
        is_in_the_clear: route.is_in_the_clear(),
        fallback: route.is_fallback().then(|| reasons().join("; ")),
    })
}

impl Tester<'_> {
    fn neighbours(&self) -> Vec<usize> {
        let works = |&peer: &usize| peer != self.world.rank() && self.links[peer].is_ok();
        (0..self.world.size()).filter(works).collect()
    }

    fn links(&self) -> Links {
        Links::new(&self.links, self.timings.clone())
    }

    async fn tree(&self) -> Result<Tree> {
        Tree::span(self.world, self.neighbours()).await
    }

    async fn connect(&mut self) {
        let (world, size) = (self.world, self.world.size());
        self.progress.begin("connecting", size);
        // Each rank starts at another peer, so that no listener gets all calls at once.
        let dials = stream::iter(0..size).map(|distance| async move {
            let peer = (world.rank() + distance) % size;
            (peer, link_of(world.route(peer).await))
        });
        let dialled = dials.buffer_unordered(DIALS_AT_ONCE).inspect(|_| self.progress.step());
        self.links = dialled.collect::<BTreeMap<_, _>>().await.into_values().collect();
    }

    async fn check(&mut self) -> Result<()> {
        let (exchange, peers) = (Exchange::open(self.world)?, self.neighbours());
        self.progress.begin("checking data", peers.len());
        let checks = peers.iter().map(async |&peer| {
            let outcome = exchange.check(peer).await;
            self.progress.step();
            outcome
        });
        for (&peer, outcome) in peers.iter().zip(join_all(checks).await) {
            if let Err(fault) = outcome {
                self.links[peer] = Err(fault.to_string());
            }
        }
        Ok(())
    }

    async fn time(&mut self, title: &'static str, tree: &Tree, rounds: &[Round]) -> Result<()> {
        let (exchange, barrier) = (Exchange::open(self.world)?, tree.barrier()?);
        self.progress.begin(title, rounds.len());
        for round in rounds {
            barrier.pass().await;
            let partner = schedule::partner(round, self.world.rank());
            if let Some(peer) = partner.filter(|&peer| self.links[peer].is_ok()) {
                match exchange.time(peer).await {
                    Ok(new) => {
                        let best = self.timings.get(&peer).map_or(new, |old| old.or_better(new));
                        self.timings.insert(peer, best);
                    }
                    // The plan has not reached the peer. That is no fault of this pair.
                    Err(Fault::Library(error)) if error.kind() == ErrorKind::Closed => {}
                    Err(fault) => self.links[peer] = Err(fault.to_string()),
                }
            }
            self.progress.step();
        }
        // Whatever follows would disturb the last round.
        barrier.pass().await;
        Ok(())
    }

    /// Asks again, since a rail or a whole link may have gone meanwhile.
    async fn review(&mut self) {
        for peer in self.neighbours() {
            self.links[peer] = link_of(self.world.route(peer).await);
        }
    }

    fn complain(&self) {
        let reason = self.links[0].as_ref().err().map_or("their link has failed", String::as_str);
        let rank = self.world.rank();
        let _ = writeln!(io::stderr(), "rankwire: rank {rank} cannot report to rank 0: {reason}");
    }
}
