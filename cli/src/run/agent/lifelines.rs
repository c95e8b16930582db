//! The socket of `RANKWIRE_LAUNCHER`, whose lines [`rankwire_core::lifeline`] lists.
//!
//! A rank exits when its connection closes, so none is closed while the rank still has it open,
//! whatever the rank writes.

use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::io::{self, Read};
use std::sync::Arc;
use std::task::Poll;

use anyhow::{Context, Result};
use rankwire_base::os::{listen_for_ranks, tell, vouch_for};
use rankwire_base::settings::MOST_RANKS;
use rankwire_transport_api::alarm::{Registration, register};
use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::os::{Pid, files};
use crate::run::job::{Job, Wrapper};
use crate::run::link::Sender;
use crate::run::protocol::Event;
use crate::run::token;

/// Longer than any line of the protocol.
const MAX_LINE: usize = 4096;
/// At least what a socket's buffer holds. Reading stops there, in case a rank writes without end.
const MAX_READ: u64 = 1 << 20;
const CANNOT_ACCEPT: &str = "cannot accept a rank's connection; check `ulimit -n`";

pub struct Lifelines {
    listener: Registration<Socket>,
    connections: Vec<Connection>,
    ledger: Ledger,
}

struct Connection {
    stream: TcpStream,
    /// Whether the system has vouched for it, or it has shown that it knows the socket's name.
    is_trusted: bool,
    process: Option<Pid>,
    rank: Option<usize>,
    phase: Phase,
    line: Vec<u8>,
    at_end: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// As far as is known, it is of a job that a rank has started, and not of this one.
    Outside,
    Joining,
    /// It has joined, or has been told that it cannot.
    Inside,
}

#[derive(Default)]
struct Ledger {
    size: usize,
    socket_name: String,
    /// What follows `joining` for this job.
    job: String,
    by_accuser: HashMap<usize, Vec<usize>>,
    joins: HashMap<usize, usize>,
    /// A rank that has ended, and how many jobs it had joined.
    absent: Option<(usize, usize)>,
    held: BTreeSet<usize>,
    /// If the launcher replaces ranks, it is told of their addresses, and of those that they go on without.
    news: Option<Sender<Event>>,
}

impl Lifelines {
    pub fn listen(job: &Job, root: &str, events: &Sender<Event>) -> Result<Self> {
        let (listener, socket_name) =
            listen_for_ranks(&token::random_hex::<16>()?).context("cannot listen for the ranks")?;
        listener.set_nonblocking(true)?;
        let (size, port) = (job.size(), root.rsplit(':').next().unwrap_or_default());
        // A wrapper can hold its rank up in ways that do not show, as valgrind does.
        let held = (0..size).filter(|&rank| Wrapper::of(&job.wrappers, rank).is_some()).collect();
        let ledger = Ledger {
            size,
            socket_name,
            job: format!("{size} {port}"),
            held,
            news: (job.respawns > 0).then(|| events.clone()),
            ..Ledger::default()
        };
        Ok(Self {
            listener: register(Arc::new(listener), Interest::READABLE)?,
            connections: Vec::new(),
            ledger,
        })
    }

    pub fn socket_name(&self) -> &str {
        &self.ledger.socket_name
    }

    /// Waits until there is something to accept or read, and does so. Cancel safe.
    pub async fn serve(&mut self) -> Result<()> {
        poll_fn(|context| {
            if self
                .listener
                .poll_read_ready(context)?
                .map(|mut readiness| readiness.clear_ready())
                .is_ready()
            {
                return Poll::Ready(self.accept());
            }
            let mut progress = Poll::Pending;
            for connection in self.connections.iter_mut().filter(|connection| !connection.at_end) {
                if connection.stream.poll_read_ready(context)?.is_ready() {
                    let mut bytes = Vec::new();
                    let stream = &connection.stream;
                    let end =
                        stream.try_io(Interest::READABLE, || read_available(stream, &mut bytes));
                    connection.receive(bytes, end, &mut self.ledger);
                    progress = Poll::Ready(io::Result::Ok(()));
                }
            }
            progress
        })
        .await
        .context(CANNOT_ACCEPT)
    }

    /// The processes that are in the job, with their ranks.
    pub fn members(&self) -> impl Iterator<Item = (Pid, usize)> {
        let members = self.connections.iter().filter(|it| it.phase != Phase::Outside && !it.at_end);
        members.filter_map(|connection| connection.process.zip(connection.rank))
    }

    /// Tells the ranks that wait, or will, to join a job that `rank` has not lived to join.
    pub fn announce_absence(&mut self, rank: usize, joins: usize) {
        self.ledger.absent = Some((rank, joins));
        self.connections.iter_mut().for_each(|connection| connection.check_absence(&self.ledger));
    }

    pub fn announce_hold(&mut self, rank: usize, is_held: bool) {
        let held = &mut self.ledger.held;
        let is_news = if is_held { held.insert(rank) } else { held.remove(&rank) };
        if is_news {
            let line = format!("{} {rank}\n", if is_held { "held" } else { "released" });
            let members = self.connections.iter().filter(|it| it.phase != Phase::Outside);
            members.for_each(|connection| tell(&connection.stream, &line));
        }
    }

    /// Whom `rank` has blamed, and how often it has joined, up to the last thing it wrote before it
    /// exited. This asks the sockets themselves, since the runtime may not know yet that they are readable.
    pub fn take(&mut self, rank: usize) -> Result<(Vec<usize>, usize)> {
        self.accept().context(CANNOT_ACCEPT)?;
        for connection in &mut self.connections {
            if connection.rank.is_none_or(|owner| owner == rank) {
                let mut bytes = Vec::new();
                let end = read_available(&connection.stream, &mut bytes);
                connection.receive(bytes, end, &mut self.ledger);
            }
        }
        Ok((self.ledger.by_accuser.remove(&rank).unwrap_or_default(), self.ledger.joins_of(rank)))
    }

    fn accept(&mut self) -> io::Result<()> {
        loop {
            let socket = match self.listener.get_ref().accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset
                    ) =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.connections.retain(|connection| !connection.is_abandoned());
            socket.set_nonblocking(true)?;
            match vouch_for(&socket) {
                Some((false, _)) => tell(&socket, "stranger\n"),
                vouched => self.connections.push(Connection {
                    stream: TcpStream::from_std(socket.into())?,
                    is_trusted: vouched.is_some(),
                    process: vouched.map(|(_, id)| id).filter(|&id| id > 0),
                    rank: None,
                    phase: Phase::Outside,
                    line: Vec::new(),
                    at_end: false,
                }),
            }
        }
    }
}

impl Ledger {
    fn holds(&self) -> String {
        self.held.iter().map(|rank| format!("held {rank}\n")).collect()
    }

    fn joins_of(&self, rank: usize) -> usize {
        self.joins.get(&rank).copied().unwrap_or(0)
    }
}

/// Appends to `bytes`, and returns whether the stream has ended, or `WouldBlock`.
fn read_available(stream: &TcpStream, bytes: &mut Vec<u8>) -> io::Result<bool> {
    let length = (&*SockRef::from(stream)).take(MAX_READ).read_to_end(bytes)?;
    Ok((length as u64) < MAX_READ)
}

impl Connection {
    fn receive(&mut self, bytes: Vec<u8>, end: io::Result<bool>, ledger: &mut Ledger) {
        self.at_end = end.unwrap_or_else(|error| error.kind() != io::ErrorKind::WouldBlock);
        for byte in bytes {
            if byte == b'\n' {
                self.interpret_line(ledger);
                self.line.clear();
            } else if self.line.len() < MAX_LINE {
                self.line.push(byte);
            }
        }
    }

    /// Ignores a line that it does not know, which may come from a newer library.
    fn interpret_line(&mut self, ledger: &mut Ledger) -> Option<()> {
        let line = str::from_utf8(&self.line).ok()?;
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        // Replacements have world ranks beyond the job's first size.
        let ranks =
            if word == "blames" && ledger.news.is_some() { MOST_RANKS } else { ledger.size };
        let number = rest.parse().ok().filter(|&rank| rank < ranks);
        match (word, self.rank, number) {
            ("key", ..) if !self.is_trusted => {
                let (name, process) = rest.split_once(' ')?;
                (self.is_trusted, self.process) =
                    (name == ledger.socket_name, process.parse().ok().filter(|&id| id > 0));
            }
            ("rank", None, _) if self.is_trusted => self.rank = number,
            ("joining", Some(_), _) if rest == ledger.job => {
                self.phase = Phase::Joining;
                tell(&self.stream, ledger.holds());
                self.check_absence(ledger);
            }
            ("replacing", Some(_), _) => {
                self.phase = Phase::Inside;
                tell(&self.stream, ledger.holds());
            }
            ("listens", Some(rank), _) if self.phase != Phase::Outside => {
                let (world_rank, address) = rest.split_once(' ')?;
                ledger.news.as_ref()?.send(Event::Listens {
                    rank,
                    world_rank: world_rank.parse().ok()?,
                    address: address.into(),
                });
            }
            ("dropped", Some(_), _) if self.phase != Phase::Outside => {
                ledger.news.as_ref()?.send(Event::Dropped { world_rank: rest.parse().ok()? })
            }
            ("joined", Some(rank), _) if self.phase != Phase::Outside => {
                self.phase = Phase::Inside;
                *ledger.joins.entry(rank).or_default() += 1;
            }
            ("blames", Some(accuser), Some(number)) if accuser != number => {
                let blamed = ledger.by_accuser.entry(accuser).or_default();
                if !blamed.contains(&number) {
                    blamed.push(number);
                }
            }
            _ => {}
        }
        Some(())
    }

    fn check_absence(&mut self, ledger: &Ledger) {
        if let (Phase::Joining, Some(rank), Some((absent, joins))) =
            (self.phase, self.rank, ledger.absent)
            && rank != absent
            && ledger.joins_of(rank) >= joins
        {
            tell(&self.stream, format!("absent {absent}\n"));
            self.phase = Phase::Inside;
        }
    }

    /// End of file alone does not tell: the rank may have shut down only its writing half.
    fn is_abandoned(&self) -> bool {
        self.at_end && files::has_hung_up(&self.stream)
    }
}
