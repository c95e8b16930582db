//! Connecting two ranks' ports, and proving that each pair of them works.

use std::{
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use rankwire_codec as codec;
use rankwire_transport_api::{
    BoxFuture,
    link::{Link, Pair, Setup},
    os::spawn_thread,
    stream::Stream,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::task;

use crate::{
    connection::Connection,
    host::{Host, Seat},
    limits,
    link::RdmaLink,
    pages::Pages,
    pairing::{self, MOST_RAILS, Pairing},
    port_pair::PortPair,
    ports::Port,
    rail::Rail,
    ring::{Shape, malformed},
    side::Side,
    survey::Usable,
};

/// Once one rail works, the others get at least this long, which covers one lost ARP packet. One that is late is tried
/// again when the link is up.
const GRACE: Duration = Duration::from_millis(1500);

/// One end of a rail.
#[derive(Serialize, Deserialize)]
struct End {
    address: Vec<u8>,
    rings: (u64, u64),
}

/// For each pairing, that or why there is none.
type Ends = Vec<Result<End, String>>;
/// For each pairing, why its rail does not work.
type Verdicts = Vec<Option<String>>;

pub struct RdmaSetup(Option<Attempt>);

struct Attempt {
    /// These three go by pairing. Without its ports, a pairing is no part of the link.
    rails: Vec<Result<Rail, String>>,
    ports: Vec<Option<Arc<PortPair>>>,
    plan: Vec<Pairing>,
    memory: Option<(Arc<Pages>, Seat)>,
    ours: Vec<Usable>,
    theirs: Vec<Port>,
    host: Arc<Host>,
    pair: Pair,
}

impl RdmaSetup {
    pub fn new(host: Arc<Host>, pair: Pair) -> Self {
        let (rails, ports, plan, memory, ours, theirs) = Default::default();
        Self(Some(Attempt { rails, ports, plan, memory, ours, theirs, host, pair }))
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    codec::from_bytes(bytes).map_err(|_| malformed("the other end's RDMA offer makes no sense"))
}

fn abandoned() -> io::Error {
    io::Error::other("the attempt was given up")
}

impl Setup for RdmaSetup {
    fn turns(&self) -> usize {
        6
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async move {
            let mut attempt = self.0.take().ok_or_else(abandoned)?;
            // Pinning memory and resolving addresses would hold up the progress thread's heartbeats.
            let (attempt, said) = task::spawn_blocking(move || {
                attempt.step(turn, &heard).map(|said| (attempt, said))
            })
            .await??;
            self.0 = Some(attempt);
            Ok(said)
        })
    }

    fn finish(self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>> {
        let Attempt { rails, ports, memory, host, pair, .. } = self.0.ok_or_else(abandoned)?;
        let ((rings, seat), rank) = (memory.ok_or_else(abandoned)?, pair.settings.rank);
        let (ranks, leads) =
            ([rank, pair.peer].map(|rank| pair.roster.describe(rank)), rank < pair.peer);
        if let Some(reason) = rails.iter().find_map(|rail| rail.as_ref().err()).filter(|_| leads) {
            let ([here, there], remedy) =
                (&ranks, "Mend that, or name the other ports in RANKWIRE_RDMA_DEVICES");
            host.warn_once(
                "probe",
                format!("{here} and {there} use only some of their RDMA ports: {reason}. {remedy}"),
            );
        }
        let rails =
            ports.into_iter().zip(rails).filter_map(|(ports, rail)| Some((ports?, rail.ok())));
        let rails = rails.collect();
        let (pool, side) = (host.pool()?, Side::new(stream, seat.bell.clone())?);
        let connection = Connection::new(rails, rings, pool, side, seat, ranks, &pair);
        Ok(Box::new(RdmaLink::new(connection, pair.roster.members[rank].is_crowded())))
    }
}

impl Attempt {
    fn step(&mut self, turn: usize, heard: &[u8]) -> io::Result<Vec<u8>> {
        if turn < 2 {
            self.ours = self.host.choose_ports(&self.pair.settings, self.pair.roster.first_size)?;
        }
        let ours = Vec::from_iter(self.ours.iter().map(|it| it.port.clone()));
        match turn {
            0 => return Ok(codec::to_bytes(&ours)),
            1 => {
                self.theirs = decode(heard)?;
                self.plan = pairing::pair(&self.theirs, &ours);
                if self.plan.is_empty() {
                    return Err(io::Error::other(
                        "the two have no ports on one kind of fabric. Compare what `rankwire doctor` shows on each",
                    ));
                }
                let ends = self.open()?;
                return Ok(codec::to_bytes(&(ours, &self.plan, ends)));
            }
            2 => {
                let theirs: Ends;
                (self.theirs, self.plan, theirs) = decode(heard)?;
                let ends = self.open()?;
                self.connect(theirs)?;
                return Ok(codec::to_bytes(&(ends, self.verdicts()?)));
            }
            3 => {
                let (theirs, verdicts): (Ends, _) = decode(heard)?;
                self.accept(verdicts);
                self.connect(theirs)?;
            }
            _ => self.accept(decode(heard)?),
        }
        if turn < 5 {
            let host = self.host.clone();
            self.side_by_side(move |_, ports, rail| ports.probe(rail, &host.counters));
        }
        Ok(codec::to_bytes(&self.verdicts()?))
    }

    /// Of a pairing's two entries, this end's and the other's.
    fn sides<T: Copy>(&self, [dialers, listeners]: [T; 2]) -> [T; 2] {
        if self.pair.is_dialer { [dialers, listeners] } else { [listeners, dialers] }
    }

    /// Makes this end of each rail that it can.
    fn open(&mut self) -> io::Result<Ends> {
        let ranks = self.pair.roster.first_size;
        let is_known = |pairing: &Pairing| {
            let [ours, theirs] = self.sides(pairing.ports);
            ours < self.ours.len() && theirs < self.theirs.len()
        };
        if self.plan.len() > MOST_RAILS || !self.plan.iter().all(is_known) {
            return Err(malformed("the other end chose ports that do not exist"));
        }
        let (rings, seat) =
            (Arc::new(Pages::new(Shape::for_job(ranks).memory())?), self.host.seat()?);
        let need = limits::need(ranks, self.plan.len());
        let open = |pairing: &Pairing| {
            let [ours, theirs] = self.sides(pairing.ports);
            let (ours, gids) = (&self.ours[ours], self.sides(pairing.gids));
            let opening = self.host.adapter(ours).and_then(|adapter| {
                let both = [ours.port.clone(), self.theirs[theirs].clone()];
                let ports = PortPair::new(adapter, rings.clone(), both, gids, &self.pair)?;
                Ok((ports.open(&seat.bell)?, Arc::new(ports)))
            });
            match opening.map_err(|error| limits::explain(error, need)) {
                Ok((rail, ports)) => (Ok(rail), Some(ports)),
                Err(error) => (Err(format!("{}: {error}", ours.port.name)), None),
            }
        };
        (self.rails, self.ports) = self.plan.iter().map(open).collect();
        self.memory = Some((rings, seat));
        if self.ports.iter().all(Option::is_none) {
            return Err(io::Error::other(
                self.failures().into_iter().flatten().next().unwrap_or_default(),
            ));
        }
        let end = |(rail, ports): (&Result<Rail, String>, &Option<Arc<PortPair>>)| {
            let address = rail.as_ref().map_err(String::clone)?.queue.address();
            Ok(End {
                address,
                rings: ports.as_ref().map(|ports| ports.own_rings()).unwrap_or_default(),
            })
        };
        Ok(self.rails.iter().zip(&self.ports).map(end).collect())
    }

    fn connect(&mut self, ends: Ends) -> io::Result<()> {
        if ends.len() != self.rails.len() {
            return Err(malformed("the other end made too few or too many connections"));
        }
        for ((rail, ports), end) in self.rails.iter_mut().zip(&mut self.ports).zip(&ends) {
            match (&ports, end) {
                (_, Err(reason)) => (*rail, *ports) = (Err(reason.clone()), None),
                (Some(ports), Ok(end)) => {
                    ports.their_rings.get_or_init(|| end.rings);
                    self.host
                        .known_failure(&ports.way)
                        .into_iter()
                        .for_each(|reason| *rail = Err(reason));
                }
                (None, Ok(_)) => {}
            }
        }
        self.side_by_side(move |index, ports, rail| {
            ports.connect(rail, &ends[index].as_ref().map_err(String::clone)?.address, 0)
        });
        Ok(())
    }

    /// Does blocking `work` on every rail that is left, and gives up those that take far longer than the first.
    fn side_by_side(
        &mut self,
        work: impl Fn(usize, &PortPair, &mut Rail) -> Result<(), String> + Send + Sync + 'static,
    ) {
        let ((done, outcomes), work, start, mut tried) =
            (mpsc::channel(), Arc::new(work), Instant::now(), Vec::new());
        for (index, (rail, ports)) in self.rails.iter_mut().zip(&self.ports).enumerate() {
            let (true, Some(ports)) = (rail.is_ok(), ports.clone()) else { continue };
            let late = Err(ports.unreachable("no answer in time"));
            let (Ok(mut rail), done, work) =
                (std::mem::replace(rail, late), done.clone(), work.clone())
            else {
                continue;
            };
            tried.push((index, ports.way.clone()));
            let _ = spawn_thread("rankwire-rdma", move || {
                drop(done.send((index, work(index, &ports, &mut rail).map(|()| rail))))
            });
        }
        drop(done);
        let mut deadline = None::<Instant>;
        while let Ok((index, outcome)) = outcomes.recv_timeout(
            deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now())),
        ) {
            deadline = deadline.or(outcome.is_ok().then(|| {
                Instant::now()
                    + GRACE.min(self.pair.settings.peer_timeout / 8).max(4 * start.elapsed())
            }));
            self.rails[index] = outcome;
        }
        for (index, way) in tried {
            self.rails[index].as_ref().err().inspect(|reason| {
                self.host.note_failure(way, reason.to_string(), deadline.is_some())
            });
        }
    }

    fn failures(&self) -> Verdicts {
        self.rails.iter().map(|rail| rail.as_ref().err().cloned()).collect()
    }

    fn accept(&mut self, verdicts: Verdicts) {
        for (rail, reason) in self.rails.iter_mut().zip(verdicts) {
            reason.into_iter().for_each(|reason| *rail = Err(reason));
        }
    }

    /// Fails if no rail is left.
    fn verdicts(&self) -> io::Result<Verdicts> {
        if self.rails.iter().any(Result::is_ok) {
            return Ok(self.failures());
        }
        let reasons: Vec<_> = self.failures().into_iter().flatten().collect();
        let remedy = "Check the network between them, its MTU and its partitions, or name other ports in RANKWIRE_RDMA_DEVICES";
        Err(io::Error::other(format!("{}. {remedy}", reasons.join("; "))))
    }
}
