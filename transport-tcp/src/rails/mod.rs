//! Finding the further paths between two hosts. A *rail* is one connection over one of them.
//!
//! | turn | end | says |
//! | --- | --- | --- |
//! | 0 | dialer | its spare addresses |
//! | 1 | listener | its own, and starts calling the dialer's |
//! | 2 | dialer | having called too, which connections share no interface |
//! | 3 | listener | which of those it has |
//! | 4 | dialer | nothing |
//!
//! Both ends call, since a firewall may let only one in. No failure of a path fails the pair.

mod balance;
mod carrier;
mod door;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rankwire_codec as codec;
use rankwire_transport_api::{
    BoxFuture, clock,
    link::{Link, Pair, Setup},
    log,
    os::System,
    stream::Stream,
};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::mpsc::{self, UnboundedReceiver},
    task::JoinSet,
    time::{self, Instant},
};

use self::{
    carrier::Rails,
    door::{CONNECT_TIME, Guest, Nonce, PROOF_TIME, Proved},
};
use crate::{interfaces, lanes::Lanes, link::TcpLink};

pub use self::door::Door;
/// One end's addresses on interfaces other than that of the first connection.
#[derive(Default, Serialize, Deserialize)]
struct Offer {
    /// Without one, this end can only call.
    port: Option<u16>,
    /// Each with its interface.
    addresses: Vec<(IpAddr, String)>,
}

impl Offer {
    fn interface_of(&self, ip: IpAddr) -> Option<&str> {
        let (_, name) = self.addresses.iter().find(|(known, _)| *known == ip.to_canonical())?;
        Some(name)
    }
}

fn decode<T: DeserializeOwned>(heard: &[u8]) -> io::Result<T> {
    codec::from_bytes(heard).map_err(|_| io::Error::other("the two ends could not compare paths"))
}

pub struct TcpSetup {
    pair: Pair,
    door: Arc<Door>,
    ours: Offer,
    theirs: Offer,
    guest: Guest,
    arrivals: UnboundedReceiver<Proved>,
    calls: JoinSet<()>,
    /// The further rails, in the dialer's order.
    chosen: Vec<Proved>,
}

impl TcpSetup {
    pub fn new(pair: Pair, door: Arc<Door>) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        Self {
            guest: Guest { key: pair.key, is_dialer: pair.is_dialer, arrivals: sender },
            pair,
            door,
            ours: Offer::default(),
            theirs: Offer::default(),
            arrivals,
            calls: JoinSet::new(),
            chosen: Vec::new(),
        }
    }

    /// A rank's addresses, less those that both hosts have, such as a container bridge's.
    fn addresses_of(&self, rank: usize, other: usize) -> impl Iterator<Item = &IpAddr> {
        let [own, others] = [rank, other].map(|rank| &self.pair.roster.host_of(rank).addresses);
        own.iter().filter(|ip| !others.contains(ip))
    }

    fn make_offer(&mut self) -> Vec<u8> {
        let Pair { settings, peer, local, .. } = &self.pair;
        let in_use = interfaces::device_of(local.ip());
        let spare = interfaces::allowed(settings).into_iter().filter(|local| {
            local.device != in_use
                && self.addresses_of(settings.rank, *peer).any(|ip| *ip == local.ip)
        });
        self.ours.addresses = spare.map(|local| (local.ip, local.device)).collect();
        if !self.ours.addresses.is_empty() {
            let port = self.door.expect(&self.pair, self.guest.clone());
            let complain = |error: &_| log!(DEBUG, "no listener for further rails: {error}");
            self.ours.port = port.inspect_err(complain).ok();
        }
        codec::to_bytes(&self.ours)
    }

    /// Calls the addresses that are routed over a spare interface. Returns how many rails may come.
    fn call(&mut self) -> usize {
        let (mut near, mut far) = (FxHashSet::default(), FxHashSet::default());
        for (ip, interface) in &self.theirs.addresses {
            let address = SocketAddr::new(*ip, self.theirs.port.unwrap_or(1));
            let source = interfaces::route_to(address).and_then(|route| route.local_addr());
            let Some(ours) = source.ok().and_then(|from| self.ours.interface_of(from.ip())) else {
                continue;
            };
            near.insert(ours);
            far.insert(interface);
            if self.theirs.port.is_some() {
                let guest = self.guest.clone();
                self.calls.spawn(async move {
                    if let Err(error) = guest.call(address).await {
                        log!(DEBUG, "no further rail to {address}: {error}");
                    }
                });
            }
        }
        near.len().min(far.len())
    }

    /// The interfaces at the two ends of a connection.
    fn path_of(&self, (_, stream, _): &Proved) -> Option<(&str, &str)> {
        let (local, remote) = (stream.local_addr().ok()?, stream.peer_addr().ok()?);
        self.ours.interface_of(local.ip()).zip(self.theirs.interface_of(remote.ip()))
    }

    fn adds_a_path(&self, proved: &Proved) -> bool {
        let mut taken = self.chosen.iter().filter_map(|chosen| self.path_of(chosen));
        self.path_of(proved).is_some_and(|new| taken.all(|old| old.0 != new.0 && old.1 != new.1))
    }

    async fn pick(&mut self) {
        let (most, deadline) = (self.call(), Instant::now() + CONNECT_TIME);
        while self.chosen.len() < most {
            let is_calling = !self.calls.is_empty();
            tokio::select! {
                biased;
                Some(proved) = self.arrivals.recv() => if self.adds_a_path(&proved) {
                    self.chosen.push(proved);
                },
                _ = self.calls.join_next(), if is_calling => {}
                () = time::sleep_until(deadline), if !is_calling => break,
            }
        }
    }

    async fn collect(&mut self, picked: &[Nonce]) {
        while self.chosen.len() < picked.len()
            && let Ok(Some(proved)) = clock::timeout(PROOF_TIME, self.arrivals.recv()).await
        {
            if picked.contains(&proved.0) && self.chosen.iter().all(|old| old.0 != proved.0) {
                self.chosen.push(proved);
            }
        }
        self.chosen.sort_by_key(|(nonce, ..)| picked.iter().position(|other| other == nonce));
    }

    fn nonces(&self) -> Vec<u8> {
        codec::to_bytes(&self.chosen.iter().map(|(nonce, ..)| *nonce).collect::<Vec<_>>())
    }
}

impl Setup for TcpSetup {
    /// The connection on which the two met needs no more proof, so most pairs take no turns.
    fn turns(&self) -> usize {
        let (rank, peer) = (self.pair.settings.rank, self.pair.peer);
        let has_several = |rank, other| self.addresses_of(rank, other).count() > 1;
        if has_several(rank, peer) && has_several(peer, rank) { 5 } else { 0 }
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async move {
            match turn {
                0 => Ok(self.make_offer()),
                1 => {
                    self.theirs = decode(&heard)?;
                    let offer = self.make_offer();
                    self.call();
                    Ok(offer)
                }
                2 => {
                    self.theirs = decode(&heard)?;
                    self.pick().await;
                    Ok(self.nonces())
                }
                3 => {
                    self.collect(&decode::<Vec<Nonce>>(&heard)?).await;
                    Ok(self.nonces())
                }
                _ => {
                    let kept: Vec<Nonce> = decode(&heard)?;
                    self.chosen.retain(|(nonce, ..)| kept.contains(nonce));
                    Ok(Vec::new())
                }
            }
        })
    }

    fn finish(self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>> {
        if self.chosen.is_empty() {
            let systems = [System::OWN, self.pair.roster.host_of(self.pair.peer).system];
            let mut link = TcpLink::new(stream);
            link.shuns_bursts = systems != [System::Linux; 2];
            return Ok(Box::new(link));
        }
        let encrypts = self.pair.encrypts;
        let further = self
            .chosen
            .into_iter()
            .map(|(_, socket, cipher)| Stream::new(socket.into_std()?, encrypts.then_some(cipher)));
        let streams = [Ok(stream)].into_iter().chain(further).collect::<io::Result<_>>()?;
        Ok(Box::new(Lanes::new(Rails::new(streams))))
    }
}
