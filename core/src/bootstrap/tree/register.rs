//! Rank 0's record of who has applied, and of each applicant's place in the tree.

use std::{collections::BTreeMap, io};

use rankwire_transport_api::roster::{Host, Member, Roster};

use super::{Application, Contact, FAN_OUT};
use crate::bootstrap::{addresses, crowding, secret};

pub(super) struct Register {
    pub instance: u64,
    /// By rank. That of rank 0 is there from the start.
    applications: BTreeMap<usize, Application>,
    /// The ranks of each host, in the order in which they applied.
    by_host: BTreeMap<String, Vec<usize>>,
    /// The first of each host's, likewise.
    heads: Vec<usize>,
}

/// Adds a rank to a tree that is stored level by level, and returns its parent.
fn append(tree: &mut Vec<usize>, rank: usize) -> Option<usize> {
    tree.push(rank);
    Some(tree[tree.len().checked_sub(2)? / FAN_OUT])
}

impl Register {
    pub fn new(own: Application) -> io::Result<Self> {
        Ok(Self {
            instance: u64::from_le_bytes(secret::random()?),
            by_host: [(own.host.identity.clone(), vec![0])].into(),
            applications: [(0, own)].into(),
            heads: vec![0],
        })
    }

    fn own(&self) -> &Application {
        &self.applications[&0]
    }

    pub fn is_complete(&self) -> bool {
        self.applications.len() == self.own().size
    }

    /// Whether this is rank 0 itself, making sure that it is the one at the root address.
    pub fn is_own(&self, rank: usize, application: &Application) -> bool {
        let own = self.own();
        rank == 0 && (application.process, &application.host) == (own.process, &own.host)
    }

    /// Returns the applicant's parent, unless that is rank 0. An error is a conflict.
    pub fn admit(
        &mut self,
        rank: usize,
        mut application: Application,
    ) -> Result<Option<Contact>, String> {
        let own = self.own();
        if application.size != own.size || rank >= own.size {
            return Err(format!(
                "rank {rank} ({}) has RANKWIRE_SIZE={}, and rank 0 has {}. Give every rank the same",
                application.describe(),
                application.size,
                own.size
            ));
        }
        if let Some(rival) = self.applications.get(&rank) {
            return Err(format!(
                "{} and {} both claim rank {rank}. Give each its own RANKWIRE_RANK",
                rival.describe(),
                application.describe()
            ));
        }
        if application.on_loopback || own.on_loopback {
            application.host.identity = own.host.identity.clone();
        }
        let neighbours = self.by_host.entry(application.host.identity.clone()).or_default();
        let parent = append(neighbours, rank).or_else(|| append(&mut self.heads, rank));
        let contact = parent.filter(|&parent| parent != 0).map(|parent| {
            let Application { host, listener, .. } = &self.applications[&parent];
            let is_near = host.identity == application.host.identity;
            Contact { rank: parent, addresses: addresses::candidates(host, *listener, is_near) }
        });
        self.applications.insert(rank, application);
        Ok(contact)
    }

    pub fn missing(&self) -> String {
        const LISTED: usize = 32;
        let size = self.own().size;
        let missing = (1..size).filter(|rank| !self.applications.contains_key(rank));
        let listed: Vec<_> = missing.take(LISTED).map(|rank| rank.to_string()).collect();
        let plural = if listed.len() == 1 { "" } else { "s" };
        match size - self.applications.len() - listed.len() {
            0 => format!("missing rank{plural} {}", listed.join(", ")),
            more => format!("missing ranks {} and {more} more", listed.join(", ")),
        }
    }

    pub fn roster(&self) -> Roster {
        let all = || self.applications.values();
        let loads =
            crowding::ranks_per_core(&all().map(|applied| &applied.cores).collect::<Vec<_>>());
        let (mut hosts, mut known) = (Vec::<Host>::new(), BTreeMap::new());
        let members = all().zip(loads).map(|(applied, ranks_per_core)| {
            let host = *known.entry(&applied.host.identity).or_insert_with(|| {
                hosts.push(applied.host.clone());
                hosts.len() as u32 - 1
            });
            let Application { listener, shares_memory, .. } = *applied;
            Member { host, listener, shares_memory, ranks_per_core }
        });
        let members = Vec::from_iter(members);
        let verify = all().any(|applied| applied.verify);
        let algorithm = all().find_map(|applied| applied.algorithm);
        Roster {
            instance: self.instance,
            verify,
            algorithm,
            hosts: hosts.into(),
            first_size: members.len(),
            members: members.into(),
        }
    }
}
