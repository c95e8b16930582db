//! Connecting two ranks' ports, and proving that each pair of them works.

use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use rankwire_codec as codec;
use rankwire_transport_api::{
    BoxFuture,
    link::{Link, Pair, Setup},
    stream::Stream,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{task, time};

use crate::{
    connection::{Connection, Parts},
    host::{Host, Seat},
    limits,
    link::RdmaLink,
    pairing::{self, MOST_RAILS, Pairing},
    ports::Port,
    rail::{Rail, Tally},
    ring::{Shape, malformed},
    side::Side,
    verbs::{Access, Pages, Path, Queue, RECEIVE_DEPTH, Verb, Work},
};

/// Two full packets, so that a path with a smaller MTU than its ends fails now.
const PROBE: usize = 8192;

/// One end of a rail.
#[derive(Serialize, Deserialize)]
struct End {
    queue_number: u32,
    inbox: (u64, u32),
}

/// For each rail, why it does not work.
type Verdicts = Vec<Option<String>>;

pub struct RdmaSetup(Option<Attempt>);

struct Attempt {
    // Declared first, so that the devices stop before the rings go.
    rails: Vec<Result<Rail, String>>,
    memory: Option<(Pages, Seat)>,
    plan: Vec<Pairing>,
    theirs: Vec<Port>,
    host: Arc<Host>,
    pair: Pair,
}

impl RdmaSetup {
    pub fn new(host: Arc<Host>, pair: Pair) -> Self {
        Self(Some(Attempt {
            rails: Vec::new(),
            memory: None,
            plan: Vec::new(),
            theirs: Vec::new(),
            host,
            pair,
        }))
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
            let step = task::spawn_blocking(move || {
                attempt.step(turn, &heard).map(|said| (attempt, said))
            });
            let (attempt, said) = step.await??;
            let attempt = self.0.insert(attempt);
            if matches!(turn, 3 | 4) {
                attempt.probe().await;
            }
            said.map_or_else(|| attempt.verdicts(), Ok)
        })
    }

    fn finish(self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>> {
        let Attempt { rails, memory, host, pair, .. } = self.0.ok_or_else(abandoned)?;
        let ((rings, seat), rank) = (memory.ok_or_else(abandoned)?, pair.settings.rank);
        let ranks = [rank, pair.peer].map(|rank| pair.roster.describe(rank));
        let warns = rank < pair.peer;
        if let Some(reason) = rails.iter().find_map(|rail| rail.as_ref().err()).filter(|_| warns) {
            let [here, there] = &ranks;
            let remedy = "Mend that, or name the other ports in RANKWIRE_RDMA_DEVICES";
            host.warn_once(
                "probe",
                format!("{here} and {there} use only some of their RDMA ports: {reason}. {remedy}"),
            );
        }
        let connection = Connection::new(Parts {
            rails: rails.into_iter().flatten().collect(),
            rings,
            shape: Shape::for_job(pair.roster.first_size),
            pool: host.pool()?,
            side: Side::new(stream, seat.bell.clone())?,
            seat,
            ranks,
            warns,
        });
        Ok(Box::new(RdmaLink::new(connection, pair.roster.members[rank].is_crowded())))
    }
}

impl Attempt {
    /// The part of a turn that may block. From the fourth turn on, the answer is the verdicts.
    fn step(&mut self, turn: usize, heard: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let survey = self.host.survey(&self.pair.settings);
        survey.require_port()?;
        let ours: Vec<_> = survey.usable.iter().map(|(_, port)| port.clone()).collect();
        Ok(match turn {
            0 => Some(codec::to_bytes(&ours)),
            1 => {
                self.theirs = decode(heard)?;
                self.plan = pairing::pair(&self.theirs, &ours);
                if self.plan.is_empty() {
                    return Err(io::Error::other(
                        "the two have no ports on one kind of fabric. Compare what `rankwire doctor` shows on each",
                    ));
                }
                let ends = self.open()?;
                Some(codec::to_bytes(&(ours, &self.plan, ends)))
            }
            2 => {
                let theirs: Vec<End>;
                (self.theirs, self.plan, theirs) = decode(heard)?;
                let ends = self.open()?;
                self.connect(&theirs)?;
                Some(codec::to_bytes(&(ends, self.failures())))
            }
            3 => {
                let (theirs, verdicts): (Vec<End>, _) = decode(heard)?;
                self.connect(&theirs)?;
                self.accept(verdicts);
                None
            }
            _ => {
                self.accept(decode(heard)?);
                None
            }
        })
    }

    /// Of a pairing's two entries, this end's and the other's.
    fn sides<T: Copy>(&self, [dialers, listeners]: [T; 2]) -> [T; 2] {
        if self.pair.is_dialer { [dialers, listeners] } else { [listeners, dialers] }
    }

    /// Makes this end of each rail.
    fn open(&mut self) -> io::Result<Vec<End>> {
        let (usable, ranks) =
            (&self.host.survey(&self.pair.settings).usable, self.pair.roster.first_size);
        let is_known = |pairing: &Pairing| {
            let [ours, theirs] = self.sides(pairing.ports);
            ours < usable.len() && theirs < self.theirs.len()
        };
        if self.plan.len() > MOST_RAILS || !self.plan.iter().all(is_known) {
            return Err(malformed("the other end chose ports that do not exist"));
        }
        let (rings, seat) = (Pages::new(Shape::for_job(ranks).memory())?, self.host.seat()?);
        let open = |pairing: &Pairing| {
            let [ours, theirs] = self.sides(pairing.ports);
            let ((device, port), their_port) = (&usable[ours], &self.theirs[theirs]);
            let adapter = self.host.adapter(device)?;
            let mut queue = Queue::new(&adapter.channel, port.number, seat.tag)?;
            queue.expect(RECEIVE_DEPTH as usize)?;
            Ok(Rail {
                queue,
                rings: rings.register(device, Access::RemoteWrite)?,
                adapter,
                ports: [port.name.clone(), their_port.name.clone()],
                their_inbox: (0, 0),
                megabits: port.megabits.min(their_port.megabits),
                tally: Tally::default(),
            })
        };
        let rails = self.plan.iter().map(open).collect::<io::Result<Vec<_>>>();
        let rails =
            rails.map_err(|error| limits::explain(error, limits::need(ranks, self.plan.len())))?;
        let end = |rail: &Rail| End {
            queue_number: rail.queue.number(),
            inbox: (rings.address(0, 0), rail.rings.remote_key),
        };
        let ends = rails.iter().map(end).collect();
        (self.rails, self.memory) = (rails.into_iter().map(Ok).collect(), Some((rings, seat)));
        Ok(ends)
    }

    fn connect(&mut self, ends: &[End]) -> io::Result<()> {
        if ends.len() != self.rails.len() {
            return Err(malformed("the other end made too few or too many connections"));
        }
        // A stray packet of an earlier connection with the same numbers must not fit.
        let first_packet = bytemuck::pod_read_unaligned(&self.pair.key[..4]);
        // The kernel waits one second for a neighbour's address, so one lost ARP packet fails it.
        let deadline = Instant::now() + self.pair.settings.peer_timeout / 8;
        let mut waiting: VecDeque<_> = ends.iter().enumerate().collect();
        while let Some((index, end)) = waiting.pop_front() {
            let Pairing { ports, gids } = self.plan[index];
            let ([ours, theirs], [our_gid, their_gid]) = (self.sides(ports), self.sides(gids));
            let ours = &self.host.survey(&self.pair.settings).usable[ours].1;
            let theirs = &self.theirs[theirs];
            let path = Path {
                queue_number: end.queue_number,
                lid: theirs.lid,
                gids: (ours.needs_routing_header || theirs.needs_routing_header)
                    .then_some((our_gid.index, their_gid.address.octets())),
                mtu: ours.mtu.min(theirs.mtu),
                read_depth: ours.read_depth.min(theirs.read_depth),
                timeout: timeout_exponent(self.pair.settings.peer_timeout),
            };
            let Ok(rail) = &mut self.rails[index] else { continue };
            rail.their_inbox = end.inbox;
            match rail.queue.connect(&path, first_packet) {
                Ok(()) => {}
                Err(error)
                    if error.kind() == io::ErrorKind::TimedOut && Instant::now() < deadline =>
                {
                    waiting.push_back((index, end));
                }
                Err(error) => self.rails[index] = Err(unreachable(rail, &error.to_string())),
            }
        }
        Ok(())
    }

    /// Reads from the peer over each rail. A read that fails changes nothing there.
    async fn probe(&mut self) {
        let Some((rings, _)) = &self.memory else { return };
        let (shape, counters) = (Shape::for_job(self.pair.roster.first_size), &self.host.counters);
        let deadline = time::Instant::now() + self.pair.settings.peer_timeout / 3;
        loop {
            let is_late = time::Instant::now() > deadline;
            for slot in &mut self.rails {
                let Ok(rail) = slot else { continue };
                let work = Work {
                    verb: Verb::Read,
                    pages: rings,
                    offset: shape.outbox(0),
                    len: PROBE,
                    local_key: rail.rings.local_key,
                    remote_address: rail.their_inbox.0,
                    remote_key: rail.their_inbox.1,
                    signal: None,
                };
                let posted =
                    if rail.tally.posted == 0 { rail.post(&mut [work], counters) } else { Ok(()) };
                match posted.map_err(Into::into).and_then(|()| rail.poll(counters, |_, _| {})) {
                    Err(breakdown) => *slot = Err(unreachable(rail, &breakdown.reason)),
                    Ok(_) if is_late && rail.is_busy() => {
                        *slot = Err(unreachable(rail, "no answer"))
                    }
                    Ok(_) => {}
                }
            }
            if !self.rails.iter().flatten().any(Rail::is_busy) {
                return;
            }
            time::sleep(Duration::from_millis(1)).await;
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
    fn verdicts(&self) -> io::Result<Vec<u8>> {
        if self.rails.iter().any(Result::is_ok) {
            return Ok(codec::to_bytes(&self.failures()));
        }
        let reasons: Vec<_> = self.failures().into_iter().flatten().collect();
        let remedy = "Check the network between them and its MTU, or name other ports in RANKWIRE_RDMA_DEVICES";
        Err(io::Error::other(format!("{}. {remedy}", reasons.join("; "))))
    }
}

fn unreachable(Rail { ports: [ours, theirs], .. }: &Rail, reason: &str) -> String {
    format!("{ours} does not reach {theirs} ({reason})")
}

/// A rail gives up after seven timeouts. That should take an eighth of the peer timeout, so that
/// the traffic has moved long before anybody is given up, but no less than 0.5 s and no more than 8.
fn timeout_exponent(peer_timeout: Duration) -> u8 {
    let units = peer_timeout.as_secs_f64() / 8.0 / 7.0 / 4.096e-6;
    units.log2().round().clamp(14.0, 18.0) as u8
}
