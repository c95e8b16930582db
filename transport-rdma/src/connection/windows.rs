//! Reading and writing a peer's window, and letting it do so with ours.

use std::{collections::VecDeque, io, ops::Range, sync::Arc, task::Waker};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::remote::WindowMemory;

use super::{
    Connection,
    transfer::{Stage, Transfer},
};
use crate::{
    adapter::WindowRegistration,
    counters::Count,
    nic::Verb,
    pool::{CHUNK, Use},
    ring::RemoteAddress,
    side::Note,
};

/// How many withdrawals are remembered, in case one has overtaken its key.
const REMEMBERED: usize = 256;

/// Tells a window from an earlier one at the same address.
fn fingerprint(key: Key) -> u32 {
    key.place.keys.into_iter().fold(0, |sum: u32, key| sum.rotate_left(4) ^ key as u32)
}

#[derive(Default)]
pub struct Windows {
    /// This rank's windows, by address.
    exposed: Vec<(u64, Vec<Arc<WindowRegistration>>)>,
    /// The peer's, by ticket.
    attached: Vec<(u64, Key)>,
    /// Addresses that the peer has withdrawn. It keeps the memory until it hears that nothing
    /// reaches for it, because an access that is refused would break the rail.
    withdrawn: Vec<u64>,
    /// The addresses and fingerprints of those that were not attached.
    unattached: VecDeque<(u64, u32)>,
    pieces: Vec<Piece>,
    last_ticket: u64,
}

/// One chunk of an access.
struct Piece {
    /// The ticket of its access, unless that was dropped.
    access: Option<u64>,
    /// The ticket and the address of its window.
    window: (u64, u64),
    /// Where it starts in the access's slice.
    start: usize,
    transfer: Transfer,
    /// What was read, once its chunk was needed for something else.
    set_aside: Vec<u8>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    /// In its own process, by which the two ends know it.
    address: u64,
    place: RemoteAddress,
}

impl Piece {
    fn is_under_way(&self) -> bool {
        matches!(self.transfer.stage, Stage::Waiting | Stage::Posted { .. } | Stage::Lost(_))
    }
}

/// What an access does with the caller's memory.
pub enum Request<'a> {
    Put(&'a [u8]),
    Get(&'a mut [u8]),
    /// Waits for the reads that it has begun.
    Await,
    /// Waits for whatever is under way.
    Settle,
}

/// How far an access has come.
pub struct Progress {
    pub ticket: u64,
    window: u64,
    offset: usize,
    /// The part of its slice that has no piece yet.
    rest: Range<usize>,
}

impl Windows {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty() && self.withdrawn.is_empty()
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer> {
        self.pieces.iter_mut().map(|piece| &mut piece.transfer)
    }

    pub fn on_withdrawn(&mut self, address: u64, fingerprint: u32) {
        if self.attached.extract_if(.., |(_, key)| key.address == address).count() == 0 {
            self.unattached.truncate(REMEMBERED - 1);
            self.unattached.push_front((address, fingerprint));
        }
        self.withdrawn.push(address);
    }

    pub fn on_released(&mut self, address: u64) {
        let index = self.exposed.iter().position(|(known, _)| *known == address);
        index.map(|index| self.exposed.swap_remove(index));
    }

    pub fn exposed(&self) -> Vec<Arc<WindowRegistration>> {
        self.exposed.iter().flat_map(|(_, windows)| windows.clone()).collect()
    }

    /// No rail is open any more.
    pub fn end(&mut self) {
        *self = Self { last_ticket: self.last_ticket, ..Self::default() };
    }

    fn ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }
}

impl Connection {
    /// Makes a function that registers `memory` with each rail's NIC, which may take long.
    pub fn registrar(
        &self,
        memory: &Arc<dyn WindowMemory>,
    ) -> impl FnOnce() -> Vec<Arc<WindowRegistration>> + Send + use<> {
        let (host, len) = (self.seat.host.clone(), memory.size());
        let all = Vec::from_iter(
            self.ports
                .iter()
                .filter(|_| len > 0)
                .map(|ports| (ports.adapter.clone(), ports.adapter.window(memory))),
        );
        move || {
            for (adapter, window) in &all {
                window.registration.get_or_init(|| {
                    host.note_registration(adapter.register_window(window), "window", len)
                });
            }
            all.into_iter().map(|(_, window)| window).collect()
        }
    }

    pub fn expose(&mut self, memory: &Arc<dyn WindowMemory>) -> Option<Key> {
        // Without the socket, it could never be withdrawn.
        if self.side.is_cut_off() || memory.size() == 0 {
            return None;
        }
        let (address, windows, mut place) =
            (memory.start().addr() as u64, self.registrar(memory)(), RemoteAddress::default());
        for (key, window) in place.keys.iter_mut().zip(&windows) {
            let registration = window.registration.get()?.as_ref()?;
            (*key, place.address) = (registration.remote_key, address - registration.origin);
        }
        self.windows.exposed.push((address, windows));
        Some(Key { address, place })
    }

    pub fn withdraw(&mut self, key @ Key { address, .. }: Key) {
        if self.windows.exposed.iter().any(|(known, _)| *known == address) {
            self.side.say(Note::new(Note::WITHDRAWN, address, fingerprint(key)), [][..].into());
        }
    }

    /// Returns the window's ticket.
    pub fn attach(&mut self, key @ Key { address, .. }: Key) -> io::Result<u64> {
        if self.windows.unattached.contains(&(address, fingerprint(key))) {
            return Err(io::Error::other("it has been withdrawn"));
        }
        let ticket = self.windows.ticket();
        self.windows.attached.push((ticket, key));
        Ok(ticket)
    }

    pub fn detach(&mut self, window: u64) {
        self.windows.attached.retain(|(ticket, _)| *ticket != window);
        self.abandon(|piece| piece.window.0 == window);
    }

    pub fn begin_access(&mut self, window: u64, offset: usize, len: usize) -> Progress {
        Progress { ticket: self.windows.ticket(), window, offset, rest: 0..len }
    }

    /// Begins an access that needs no window and no chunks. It is pursued with [`Request::Await`].
    pub fn begin_reads(&mut self, reads: Vec<Transfer>) -> Progress {
        let ticket = self.windows.ticket();
        let piece = |transfer| Piece {
            access: Some(ticket),
            window: (ticket, 0),
            start: 0,
            transfer,
            set_aside: Vec::new(),
        };
        self.windows.pieces.extend(reads.into_iter().map(piece));
        Progress { ticket, window: ticket, offset: 0, rest: 0..0 }
    }

    pub fn drop_access(&mut self, ticket: u64) {
        self.abandon(|piece| piece.access == Some(ticket));
    }

    fn abandon(&mut self, is_meant: impl Fn(&Piece) -> bool) {
        let pieces = self.windows.pieces.iter_mut();
        pieces.filter(|piece| is_meant(piece)).for_each(|piece| piece.access = None);
        self.tidy_windows();
    }

    /// Gives chunks back whether or not their accesses are ever polled again.
    pub(super) fn tidy_windows(&mut self) {
        let Windows { pieces, withdrawn, .. } = &mut self.windows;
        pieces.retain_mut(|piece| {
            let Transfer { verb, len, chunk, stage, landing, .. } = &mut piece.transfer;
            match (*stage, verb) {
                (Stage::Done, _) if landing.is_some() => return false,
                (Stage::Done, Verb::Read) if self.pool.is_awaited(Use::Windows) => {
                    chunk.take().inspect(|chunk| piece.set_aside = chunk.span(*len).to_vec());
                }
                (Stage::Done, Verb::Write) => return false,
                (Stage::Stranded, _) => *chunk = None,
                _ => {}
            }
            piece.access.is_some() || piece.is_under_way()
        });
        withdrawn.retain(|&address| {
            let in_use =
                pieces.iter().any(|piece| piece.window.1 == address && piece.is_under_way());
            if !in_use {
                self.side.say(Note::new(Note::RELEASED, address, 0), [][..].into());
            }
            in_use
        });
    }

    /// Takes an access as far as it goes. With a `waker`, that is woken when it may go further.
    ///
    /// An access fails only once nothing of it can land any more.
    pub fn pursue(
        &mut self,
        progress: &mut Progress,
        request: &mut Request<'_>,
        waker: Option<&Waker>,
    ) -> Option<io::Result<()>> {
        if let Some(waker) = waker {
            self.seat.bell.add_access(waker);
            self.arm_rails();
        }
        self.advance();
        if let Some(error) = &self.end {
            return Some(Err(io::Error::new(error.kind(), error.to_string())));
        }
        let (ticket, window) = (Some(progress.ticket), progress.window);
        if let Request::Get(destination) = request {
            let is_read =
                |piece: &mut Piece| piece.access == ticket && piece.transfer.stage == Stage::Done;
            for Piece { start, transfer, set_aside, .. } in
                self.windows.pieces.extract_if(.., is_read)
            {
                let bytes = transfer.chunk.as_ref().map(|chunk| chunk.span(transfer.len));
                bytes.unwrap_or(set_aside[..].into()).copy_to(&mut destination[start..]);
            }
        }
        let is_stranded =
            |piece: &Piece| piece.access == ticket && piece.transfer.stage == Stage::Stranded;
        let place = self.windows.attached.iter().find(|(known, _)| *known == window).map(|it| it.1);
        let failure = match place {
            _ if self.windows.pieces.iter().any(is_stranded) => Some("no RDMA port reaches it"),
            None if !progress.rest.is_empty() => Some("it has been withdrawn"),
            _ => None,
        };
        if failure.is_some() || matches!(request, Request::Settle) {
            let mut pieces = self.windows.pieces.iter();
            let is_settled = !pieces.any(|piece| piece.window.0 == window && piece.is_under_way());
            return is_settled.then(|| failure.map_or(Ok(()), |text| Err(io::Error::other(text))));
        }
        while let Some(Key { address: known_by, place }) =
            place.filter(|_| !progress.rest.is_empty())
            && let Some(chunk) = self.pool.take(Use::Windows, 0, Some(&self.seat.bell))
        {
            let (start, len) = (progress.rest.start, progress.rest.len().min(CHUNK));
            progress.rest.start += len;
            let verb = if let Request::Put(bytes) = request {
                chunk.write(0, &bytes[start..start + len]);
                self.seat.host.counters.add(Count::BytesCopied, len);
                Verb::Write
            } else {
                Verb::Read
            };
            let address = place.address.wrapping_add((progress.offset + start) as u64);
            let transfer = Transfer::new(verb, RemoteAddress { address, ..place }, len);
            self.windows.pieces.push(Piece {
                access: ticket,
                window: (window, known_by),
                start,
                transfer: Transfer { chunk: Some(Arc::new(chunk)), ..transfer },
                set_aside: Vec::new(),
            });
            // It travels while the next is copied.
            self.move_transfers();
        }
        if !progress.rest.is_empty() {
            // A get that nobody polls may hold the chunks.
            self.tidy_windows();
        }
        let mut own = self.windows.pieces.iter().filter(|piece| piece.access == ticket).peekable();
        if own.peek().is_none() && progress.rest.is_empty() {
            return Some(Ok(()));
        }
        // No completion will tell of a piece that was stranded at once.
        waker.filter(|_| own.any(is_stranded)).inspect(|waker| waker.wake_by_ref());
        None
    }
}
