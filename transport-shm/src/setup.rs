//! Proving that two ranks can share memory, by doing it.
//!
//! Names and process ids are never trusted. The token and the proof travel over the authenticated
//! connection, and must turn up again on the Unix socket and in the mapped segment.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use rankwire_core::{
    link::{BoxFuture, Link, Pair, Setup},
    stream::Stream,
};

use crate::{
    link::{Parts, ShmLink},
    mapping::Mapping,
    peer_memory::Process,
    pool::{CHUNK, POOL, Pool},
    segment::{Direction, PROOF, RINGS_END},
    shuttles::{self, Shuttles},
    socket::{Note, Socket},
};

pub struct ShmSetup {
    pool: Arc<Mutex<Option<Arc<Pool>>>>,
    segment_len: usize,
    is_crowded: bool,
    token: u64,
    socket: Option<Socket>,
    segment: Option<Mapping>,
    parts: Option<Parts>,
}

fn random() -> io::Result<u64> {
    getrandom::u64().map_err(io::Error::other)
}

fn out_of_turn() -> io::Error {
    io::Error::other("the other end spoke out of turn")
}

impl ShmSetup {
    pub fn new(pool: Arc<Mutex<Option<Arc<Pool>>>>, pair: &Pair) -> Self {
        rankwire_core::os::let_launched_processes_read();
        let members = &pair.roster.members;
        let ends = [&members[pair.settings.rank], &members[pair.peer]];
        let neighbours =
            members.iter().filter(|member| ends.iter().any(|end| end.host == member.host));
        let segment_len = RINGS_END + shuttles::count_for(neighbours.count()) * CHUNK;
        Self {
            pool,
            segment_len,
            is_crowded: ends.iter().any(|end| end.is_crowded()),
            token: 0,
            socket: None,
            segment: None,
            parts: None,
        }
    }

    fn pool(&self) -> io::Result<Arc<Pool>> {
        match &mut *self.pool.lock() {
            Some(pool) => Ok(pool.clone()),
            none => Ok(none.insert(Arc::new(Pool::new()?)).clone()),
        }
    }

    fn give(&self, socket: &Socket, file: &OwnedFd) -> io::Result<()> {
        socket.send(Note::new(Note::SETUP, self.token), Some(file.as_fd()))
    }

    fn take(&self, socket: &Socket) -> io::Result<Option<OwnedFd>> {
        match socket.receive() {
            Ok(Some((note, file))) if (note.kind, note.id) == (Note::SETUP, self.token) => file
                .map(Some)
                .ok_or_else(|| io::Error::other("a descriptor was lost: raise ulimit -n")),
            _ => Ok(None),
        }
    }

    fn listen(&mut self) -> io::Result<[u64; 2]> {
        let name = random()?;
        (self.token, self.socket) = (random()?, Some(Socket::listen(name)?));
        Ok([name, self.token])
    }

    fn connect(&mut self, [name, token]: [u64; 2]) -> io::Result<[u64; 2]> {
        self.token = token;
        let socket = Socket::connect(name)?;
        let (segment, file) = Mapping::create("rankwire-rings", self.segment_len)?;
        segment.word(PROOF).store(random()?, Ordering::Release);
        self.give(&socket, &file)?;
        self.give(&socket, &self.pool()?.file)?;
        let said = proof_in(&segment);
        (self.socket, self.segment) = (Some(socket), Some(segment));
        Ok(said)
    }

    fn accept(&mut self, heard: [u64; 2]) -> io::Result<[u64; 2]> {
        let listener = self.socket.take().ok_or_else(out_of_turn)?;
        // Anyone on the host can connect. The peer has done so by now, and knows the token.
        let (socket, file) = loop {
            let socket = listener.accept()?;
            if let Some(file) = self.take(&socket)? {
                break (socket, file);
            }
        };
        let segment = Mapping::open(file, self.segment_len, true)?;
        self.give(&socket, &self.pool()?.file)?;
        self.assemble(socket, segment, heard, true)
    }

    fn conclude(&mut self, heard: [u64; 2]) -> io::Result<[u64; 2]> {
        let (socket, segment) =
            self.socket.take().zip(self.segment.take()).ok_or_else(out_of_turn)?;
        self.assemble(socket, segment, heard, false)
    }

    fn assemble(
        &mut self,
        socket: Socket,
        segment: Mapping,
        [proof, address]: [u64; 2],
        dialed: bool,
    ) -> io::Result<[u64; 2]> {
        let said = proof_in(&segment);
        if said[0] != proof {
            return Err(io::Error::other("the segment is not the one that the other end mapped"));
        }
        let peer_pool = Mapping::open(self.take(&socket)?.ok_or_else(out_of_turn)?, POOL, false)?;
        let segment = Arc::new(segment);
        let [first, second] = Direction::both(&segment);
        let shuttles = Shuttles::new(segment, RINGS_END, dialed);
        let (outgoing, incoming) = if dialed { (first, second) } else { (second, first) };
        let process = Process::probe(&socket, incoming.clone(), address, proof);
        self.parts = Some(Parts {
            socket,
            outgoing,
            incoming,
            shuttles,
            pool: self.pool()?,
            peer_pool,
            process,
            is_crowded: self.is_crowded,
        });
        Ok(said)
    }
}

/// The segment's random number, and its address in this process.
fn proof_in(segment: &Mapping) -> [u64; 2] {
    let word = segment.word(PROOF);
    [word.load(Ordering::Acquire), word.as_ptr() as u64]
}

impl Setup for ShmSetup {
    fn turns(&self) -> usize {
        4
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async move {
            let heard = || bytemuck::try_pod_read_unaligned(&heard).map_err(|_| out_of_turn());
            let said = match turn {
                0 => self.listen()?,
                1 => self.connect(heard()?)?,
                2 => self.accept(heard()?)?,
                _ => self.conclude(heard()?)?,
            };
            Ok(bytemuck::bytes_of(&said).to_vec())
        })
    }

    fn finish(self: Box<Self>, _: Stream) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(ShmLink::new(self.parts.ok_or_else(out_of_turn)?)?))
    }
}
