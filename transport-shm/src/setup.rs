//! Proving that two ranks can share memory, by doing it.
//!
//! Names and process ids are never trusted. The token and the proof travel over the authenticated
//! connection, and must turn up again on the local socket and in the mapped segment.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rankwire_transport_api::{
    BoxFuture,
    link::{Link, Pair, Setup},
    os::System,
    stream::Stream,
};

use crate::{
    bounce,
    link::ShmLink,
    mapping::Mapping,
    note::Note,
    os::{File, Name, Socket, has_too_many_in_flight, len_of},
    pool::{CHUNK, POOL, Pool},
    segment::{PROOF, RINGS_END},
};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub struct ShmSetup {
    pool: Arc<Mutex<Option<Arc<Pool>>>>,
    segment_len: usize,
    pair: Pair,
    token: u64,
    socket: Option<Socket>,
    segment: Option<Mapping>,
    link: Option<ShmLink>,
}

/// For a pair on a host with this many `ranks`.
pub fn segment_len(ranks: usize) -> usize {
    RINGS_END + bounce::count_for(ranks) * CHUNK
}

pub fn random() -> io::Result<u64> {
    getrandom::u64().map_err(io::Error::other)
}

/// The first turn.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Invitation {
    name: Name,
    token: u64,
    system: u64,
}

fn decode<T: Pod>(heard: &[u8]) -> io::Result<T> {
    bytemuck::try_pod_read_unaligned(heard).map_err(|_| out_of_turn())
}

fn out_of_turn() -> io::Error {
    io::Error::other("the other end spoke out of turn")
}

impl ShmSetup {
    pub fn new(pool: Arc<Mutex<Option<Arc<Pool>>>>, pair: &Pair) -> Self {
        if rankwire_transport_api::os::let_launched_processes_read() {
            rankwire_transport_api::log!(
                INFO,
                "the launcher's descendants may trace this process, to read its messages"
            );
        }
        let members = &pair.roster.members;
        let ends = [&members[pair.settings.rank], &members[pair.peer]];
        let neighbours =
            members.iter().filter(|member| ends.iter().any(|end| end.host == member.host));
        let neighbours = neighbours.count();
        // This limit also bounds the descriptors that all of a user's processes have in flight.
        rankwire_transport_api::os::allow_descriptors(2 * (neighbours as u64).pow(2).min(1 << 19));
        Self {
            pool,
            segment_len: segment_len(neighbours),
            pair: pair.clone(),
            token: 0,
            socket: None,
            segment: None,
            link: None,
        }
    }

    fn pool(&self) -> io::Result<Arc<Pool>> {
        match &mut *self.pool.lock() {
            Some(pool) => Ok(pool.clone()),
            none => Ok(none.insert(Arc::new(Pool::new()?)).clone()),
        }
    }

    /// Waits while the user has as many descriptors in flight as the kernel allows. That ends, since
    /// a turn takes all that it was given before it gives.
    async fn give(&self, socket: &Socket, files: &[&File]) -> io::Result<()> {
        let deadline = Instant::now() + self.pair.settings.peer_timeout / 2;
        let mut pause = Duration::from_millis(1);
        loop {
            match socket.send(Note::new(Note::SETUP, self.token), files) {
                Err(error) if has_too_many_in_flight(&error) => {
                    if Instant::now() > deadline {
                        return Err(io::Error::other(format!("{error}. Raise ulimit -n")));
                    }
                }
                outcome => return outcome,
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn take<const N: usize>(&self, socket: &Socket) -> io::Result<Option<[File; N]>> {
        socket.expect_note();
        match socket.receive() {
            Ok(Some((note, files))) if (note.kind, note.id) == (Note::SETUP, self.token) => {
                let files = Vec::from_iter(files.into_iter().flatten()).try_into();
                files
                    .map(Some)
                    .map_err(|_| io::Error::other("a descriptor was lost: raise ulimit -n"))
            }
            _ => Ok(None),
        }
    }

    fn listen(&mut self) -> io::Result<Invitation> {
        let (socket, name) = Socket::listen(random()?)?;
        (self.token, self.socket) = (random()?, Some(socket));
        Ok(Invitation { name, token: self.token, system: System::OWN as u64 })
    }

    async fn connect(
        &mut self,
        Invitation { name, token, system }: Invitation,
    ) -> io::Result<[u64; 2]> {
        if system != System::OWN as u64 {
            return Err(io::Error::other("the two run on different operating systems"));
        }
        self.token = token;
        let socket = Socket::connect(name)?;
        let (segment, file) = Mapping::create("rankwire-rings", self.segment_len)?;
        segment.word(PROOF).store(random()?, Ordering::Release);
        self.give(&socket, &[&file, &self.pool()?.file]).await?;
        let said = proof_in(&segment);
        (self.socket, self.segment) = (Some(socket), Some(segment));
        Ok(said)
    }

    async fn accept(&mut self, heard: [u64; 2]) -> io::Result<[u64; 2]> {
        let listener = self.socket.take().ok_or_else(out_of_turn)?;
        // Anyone on the host can connect. The peer has done so by now, and knows the token.
        let (socket, [file, peer_pool]) = loop {
            let socket = listener.accept()?;
            if let Some(files) = self.take(&socket)? {
                break (socket, files);
            }
        };
        let segment = Mapping::open_at(&file, 0, self.segment_len, true)?;
        self.give(&socket, &[&self.pool()?.file]).await?;
        self.assemble(socket, segment, peer_pool, heard)
    }

    fn conclude(&mut self, heard: [u64; 2]) -> io::Result<[u64; 2]> {
        let (socket, segment) =
            self.socket.take().zip(self.segment.take()).ok_or_else(out_of_turn)?;
        let [peer_pool] = self.take(&socket)?.ok_or_else(out_of_turn)?;
        self.assemble(socket, segment, peer_pool, heard)
    }

    fn assemble(
        &mut self,
        socket: Socket,
        segment: Mapping,
        peer_pool: File,
        heard: [u64; 2],
    ) -> io::Result<[u64; 2]> {
        let said = proof_in(&segment);
        if said[0] != heard[0] {
            return Err(io::Error::other("the segment is not the one that the other end mapped"));
        }
        let pool_len = POOL.min(len_of(&peer_pool)?);
        let peer_pool = Mapping::open_at(&peer_pool, 0, pool_len, false)?;
        self.link =
            Some(ShmLink::new(&self.pair, socket, segment, self.pool()?, peer_pool, heard)?);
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
            let said = match turn {
                0 => return Ok(bytemuck::bytes_of(&self.listen()?).to_vec()),
                1 => self.connect(decode(&heard)?).await?,
                2 => self.accept(decode(&heard)?).await?,
                _ => self.conclude(decode(&heard)?)?,
            };
            Ok(bytemuck::bytes_of(&said).to_vec())
        })
    }

    fn finish(self: Box<Self>, _: Stream) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(self.link.ok_or_else(out_of_turn)?))
    }
}
