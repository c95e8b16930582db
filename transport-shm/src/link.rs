//! Frames over a pair of rings.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::{
    alarm::{self, Registration},
    copy::{TWO_CORES_WIN_FROM, kernel_copy_cost},
    frame::{Header, WHOLE_FRAME},
    link::{Arrival, Link, Pair, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};
use tokio::io::Interest;

use crate::{
    bounce::BounceBuffers,
    buffer,
    mapping::Mapping,
    note::Note,
    os::Socket,
    pool::{Account, CHUNK, Chunk, POOL, Pool},
    remote::{Private, Process, Shared},
    ring::{CELL, Reader, Record, STAMP, Writer},
    segment::{Direction, LONGEST_RECORD, RINGS_END},
    window::{self, Attached},
};

const HEADER: usize = size_of::<Header>();
/// A reader fetches a record's two cache lines at once, but a bounce buffer only after the record.
const IN_TWO_CELLS: usize = 2 * CELL - STAMP - HEADER;
/// From these sizes on, one copy saves more than the rendezvous' round trips cost.
const REMOTE_READ_SHARED_FROM: usize = 16 << 10;
const REMOTE_READ_PRIVATE_FROM: usize = 256 << 10;

/// After so many frames in a row, the next ones are likely to be there too.
const BEHIND_AFTER: u32 = 2;
/// Of one peer's buffers. A process has only so many mappings.
const MOST_MAPPED: usize = 2048;

/// In a marked record, this follows the header in place of the payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pointer {
    /// In the sender's pool. From [`POOL`] on, it counts in the link's segment.
    offset: u32,
    len: u32,
}

/// Where a frame's payload lies.
#[derive(Clone, Copy)]
enum Location {
    Record,
    Pool(u32),
    BounceBuffer(u32),
}

/// The frame being read.
#[derive(Clone, Copy)]
struct Head {
    arrival: Arrival,
    record: Record,
    place: Location,
}

pub struct ShmLink {
    writer: Writer<Direction>,
    reader: Reader<Direction>,
    head: Option<Head>,
    /// Frames that were read since this end last waited or sent.
    backlog: u32,
    bounce_buffers: BounceBuffers,
    /// Whether a long message is copied twice, where that does not go by a measurement.
    two_copies: Option<bool>,
    account: Account,
    peer_pool: Mapping,
    socket: Registration<Socket>,
    peer_closed: bool,
    /// Who is owed the next bell.
    waker: Option<Waker>,
    process: Process,
    /// The peer's buffers by id.
    buffers: BTreeMap<u64, Arc<Mapping>>,
    /// The peer's windows by id, from when they are exposed until they are attached.
    windows: BTreeMap<u64, Mapping>,
}

fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a corrupt record")
}

#[inline]
fn read<T: Pod>(bytes: Span<'_>) -> io::Result<T> {
    let mut value = T::zeroed();
    if bytes.len() < size_of::<T>() {
        return Err(corrupt());
    }
    bytes.take(size_of::<T>()).copy_to(bytemuck::bytes_of_mut(&mut value));
    Ok(value)
}

impl ShmLink {
    /// Call this on the progress thread. `proof` is a word of the `segment`, and its address in the peer.
    pub fn new(
        pair: &Pair,
        socket: Socket,
        segment: Mapping,
        pool: Arc<Pool>,
        peer_pool: Mapping,
        proof: [u64; 2],
    ) -> io::Result<Self> {
        let segment = Arc::new(segment);
        let [first, second] = Direction::both(&segment);
        let (outgoing, incoming) = if pair.is_dialer { (first, second) } else { (second, first) };
        let ends = [pair.settings.rank, pair.peer];
        let is_crowded = ends.iter().any(|&rank| pair.roster.members[rank].is_crowded());
        Ok(Self {
            process: Process::probe(&socket, incoming.clone(), proof),
            socket: alarm::register(Arc::new(socket), Interest::READABLE)?,
            account: Account::open(pool, outgoing.clone(), is_crowded),
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            head: None,
            backlog: 0,
            bounce_buffers: BounceBuffers::new(segment, RINGS_END, pair.is_dialer),
            two_copies: pair.settings.forced.two_copies.or(is_crowded.then_some(false)),
            peer_pool,
            peer_closed: false,
            waker: None,
            buffers: BTreeMap::new(),
            windows: BTreeMap::new(),
        })
    }

    #[inline(always)]
    fn send_inline(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if !self.writer.has_room(HEADER + prefix.len() + body.len()) {
            return Sent::Full;
        }
        if self.writer.push(false, [bytemuck::bytes_of(&header), prefix, body]) {
            self.ring();
        }
        Sent::Accepted(body.len())
    }

    #[inline(never)]
    fn send_bulk(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        if !self.writer.has_room(HEADER + size_of::<Pointer>()) {
            return Sent::Full;
        }
        let at_most = |len: usize| &body[..body.len().min(len - prefix.len())];
        let first = at_most(CHUNK);
        let offset = match self.bounce_buffers.load(prefix, first) {
            Some(offset) => POOL + offset,
            None if prefix.len() + body.len() <= WHOLE_FRAME => {
                return self.send_inline(header, prefix, body);
            }
            None => match self.account.take(&mut self.writer) {
                Chunk::At(offset) => {
                    self.account.pool.mapping.write(offset, prefix);
                    self.account.pool.mapping.write(offset + prefix.len(), first);
                    offset
                }
                Chunk::Later => return Sent::Full,
                Chunk::Never => {
                    return self.send_inline(header, prefix, at_most(LONGEST_RECORD - HEADER));
                }
            },
        };
        let pointer = Pointer { offset: offset as u32, len: (prefix.len() + first.len()) as u32 };
        if self.writer.push(true, [bytemuck::bytes_of(&header), bytemuck::bytes_of(&pointer)]) {
            self.ring();
        }
        Sent::Accepted(first.len())
    }

    #[inline(always)]
    fn head_of(&self, record: Record) -> io::Result<Head> {
        let bytes = self.reader.memory().bytes(record);
        let header = read(bytes)?;
        let (place, remaining) = if record.marked {
            let Pointer { offset, len } = read(bytes.skip(HEADER))?;
            let place = match offset.checked_sub(POOL as u32) {
                Some(offset) if self.bounce_buffers.admits(offset as usize, len as usize) => {
                    Location::BounceBuffer(offset)
                }
                None if offset as usize + len as usize <= self.peer_pool.len() => {
                    Location::Pool(offset)
                }
                _ => return Err(corrupt()),
            };
            (place, len as usize)
        } else {
            (Location::Record, record.len - HEADER)
        };
        Ok(Head { arrival: Arrival { header, consumed: 0, remaining }, record, place })
    }

    /// A full socket has the peer's attention already, and a closed one needs none.
    #[cold]
    fn ring(&self) {
        let _ = self.socket.get_ref().send(Note::new(Note::BELL, 0), &[]);
    }

    fn read_notes(&mut self) {
        while !self.peer_closed {
            match self.socket.get_ref().receive() {
                Ok(None) => break,
                Ok(Some((Note { kind: Note::SHARE, id, offset, len }, [Some(file), _]))) => {
                    // Without the mapping, the buffer is read like private memory.
                    if self.buffers.len() < MOST_MAPPED
                        && let Ok(mapping) = Mapping::open_at(&file, offset, len as usize, false)
                    {
                        mapping.prefer_huge_pages();
                        self.buffers.insert(id, Arc::new(mapping));
                    }
                }
                Ok(Some((Note { kind: Note::FORGET, id, .. }, _))) => {
                    drop(self.buffers.remove(&id))
                }
                Ok(Some((Note { kind: Note::EXPOSE, id, offset, len }, [Some(file), _]))) => {
                    // Without the mapping, the peer serves the accesses.
                    if let Ok(mapping) = Mapping::open_at(&file, offset, len as usize, true) {
                        self.windows.insert(id, mapping);
                    }
                }
                Ok(Some((Note { kind: Note::WITHDRAW, id, .. }, _))) => {
                    drop(self.windows.remove(&id))
                }
                Ok(Some(_)) => {}
                Err(_) => self.peer_closed = true,
            }
        }
    }

    /// Reads the notes now, since a frame has spoken of one.
    fn read_notes_early(&mut self) {
        self.read_notes();
        // That may have swallowed a bell.
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn open_window(&mut self, id: u64, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        if !self.windows.contains_key(&id) {
            self.read_notes_early();
        }
        let mapping = self.windows.remove(&id).filter(|mapping| len <= mapping.len());
        let mapping = mapping.ok_or_else(|| io::Error::other("the window could not be mapped"))?;
        Ok(Box::new(Attached(mapping)))
    }

    fn peer_reads_private_memory(&self) -> bool {
        self.writer.memory().reads_refused().load(Ordering::Relaxed) == 0
    }
}

impl Link for ShmLink {
    fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
        self.backlog = 0;
        if prefix.len() + body.len() <= IN_TWO_CELLS {
            self.send_inline(header, prefix, body)
        } else {
            self.send_bulk(header, prefix, body)
        }
    }

    fn prepare_to_send(&mut self) {
        self.writer.prepare_next();
    }

    #[inline(always)]
    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        if self.head.is_none() {
            match self.reader.peek().map_err(|_| corrupt())? {
                Some(record) => {
                    let head = self.head_of(record)?;
                    self.head = Some(head);
                    return Ok(Some(head.arrival));
                }
                None if self.peer_closed => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "end of stream"));
                }
                None => {}
            }
        }
        Ok(self.head.as_ref().map(|head| head.arrival))
    }

    fn peek_soon(&mut self, tries: u32) -> io::Result<Option<Arrival>> {
        for _ in 0..tries {
            if self.head.is_some() || !matches!(self.reader.peek(), Ok(None)) {
                break;
            }
            self.backlog = 0;
            std::hint::spin_loop();
        }
        if self.backlog >= BEHIND_AFTER {
            self.reader.read_ahead();
        }
        self.peek()
    }

    #[inline(always)]
    fn payload(&mut self) -> io::Result<Span<'_>> {
        let Some(&Head { ref arrival, record, place }) = self.head.as_ref() else {
            return Ok(Span::from(&[][..]));
        };
        let payload = match place {
            Location::Pool(offset) => self.peer_pool.span().skip(offset as usize),
            Location::BounceBuffer(offset) => self.bounce_buffers.bytes(offset as usize),
            Location::Record => self.reader.memory().bytes(record).skip(HEADER),
        };
        Ok(payload.skip(arrival.consumed).take(arrival.remaining))
    }

    #[inline(always)]
    fn consume(&mut self, len: usize) {
        let Some(head) = &mut self.head else { return };
        head.arrival.consumed += len;
        head.arrival.remaining -= len;
        if head.arrival.remaining == 0 {
            if let Location::BounceBuffer(offset) = head.place {
                self.bounce_buffers.keep(offset as usize);
            }
            if self.reader.pop(head.record, matches!(head.place, Location::Pool(_))) {
                self.ring();
            }
            (self.head, self.backlog) = (None, self.backlog.saturating_add(1));
        }
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.waker.get_or_insert_with(|| waker.clone());
        let context = &mut Context::from_waker(waker);
        while !self.peer_closed
            && let Poll::Ready(Ok(mut readable)) = self.socket.poll_read_ready(context)
        {
            readable.clear_ready();
            self.read_notes();
        }
        if self.peer_closed || !self.reader.sleep() || room && !self.writer.sleep() {
            waker.wake_by_ref();
        }
    }

    fn disarm(&mut self) {
        self.waker = None;
        self.reader.stay_awake();
        self.writer.stay_awake();
    }

    fn peek_nanos(&self) -> u32 {
        25
    }

    fn whole_frame(&self) -> usize {
        LONGEST_RECORD - HEADER
    }

    /// A key holds an address, the id of a shared mapping, and an offset in it. A window has only the id.
    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        let socket = self.socket.get_ref();
        let bytes = match memory {
            Exposed::Window(window) => {
                return window::expose(&**window, socket).map(|id| RemoteKey::new([0, id, 0]));
            }
            Exposed::Bytes(bytes) => bytes,
        };
        let address = bytes.as_ptr().expose_provenance() as u64;
        match buffer::holding(bytes).filter(|(export, _)| export.share(socket).is_ok()) {
            Some((export, offset)) => Some(RemoteKey::new([address, export.id, offset as u64])),
            None => self.peer_reads_private_memory().then(|| RemoteKey::new([address, 0, 0])),
        }
    }

    fn prefers_remote_read(&self, bytes: &[u8]) -> bool {
        bytes.len() >= REMOTE_READ_PRIVATE_FROM
            && self.peer_reads_private_memory()
            && !self.two_copies.unwrap_or_else(|| kernel_copy_cost() > TWO_CORES_WIN_FROM)
            || bytes.len() >= REMOTE_READ_SHARED_FROM && buffer::holding(bytes).is_some()
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        let [address, id, offset]: [u64; 3] = key.contents()?;
        if address == 0 {
            return self.open_window(id, len);
        }
        if id != 0 && !self.buffers.contains_key(&id) {
            self.read_notes_early();
        }
        let offset = offset as usize;
        match self.buffers.get(&id).filter(|mapping| offset.saturating_add(len) <= mapping.len()) {
            Some(mapping) => Ok(Box::new(Shared { mapping: mapping.clone(), offset, len })),
            None if self.process.is_readable() => {
                Ok(Box::new(Private { process: self.process.clone(), address }))
            }
            None => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    /// A mapping that was opened stays, but is written only while an access is polled.
    fn revoke(&mut self, key: &RemoteKey) {
        if let Ok([_, id, _]) = key.contents::<[u64; 3]>() {
            let _ = self.socket.get_ref().send(Note::new(Note::WITHDRAW, id), &[]);
        }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.account.close(self.peer_closed);
    }
}
