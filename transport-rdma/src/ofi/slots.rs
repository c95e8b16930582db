//! Registered memory for one message each.

use std::{io, sync::Arc};

use super::{domain::Domain, endpoint::Local, sys};
use crate::{
    nic::{Memory, Registration},
    pages::Pages,
};

/// The longest message, unless the provider's is shorter.
pub const SLOT: usize = 16 << 10;
/// So many are registered at a time.
const BLOCK: usize = 32;

#[derive(Clone, Copy)]
pub struct Slot(usize);

#[derive(Default)]
pub struct Slots {
    // Declared first, so that they end before the pages do.
    registrations: Vec<Registration>,
    blocks: Vec<Pages>,
    free: Vec<Slot>,
}

impl Slots {
    #[inline]
    pub fn take(&mut self, domain: &Arc<Domain>) -> io::Result<Slot> {
        self.free.pop().map_or_else(|| self.grow(domain), Ok)
    }

    #[cold]
    fn grow(&mut self, domain: &Arc<Domain>) -> io::Result<Slot> {
        let (pages, first) = (Pages::new(BLOCK * SLOT)?, self.blocks.len() * BLOCK);
        // SAFETY: pages are reached only through raw pointers, and slots are taken only while the endpoint is open.
        self.registrations
            .push(unsafe { domain.register(Memory::of(&pages), sys::SEND | sys::RECV) }?);
        self.blocks.push(pages);
        self.free.extend((first + 1..first + BLOCK).rev().map(Slot));
        Ok(Slot(first))
    }

    #[inline]
    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// Its pages, and its offset in them.
    #[inline]
    pub fn locate(&self, Slot(number): Slot) -> (&Pages, usize) {
        (&self.blocks[number / BLOCK], number % BLOCK * SLOT)
    }

    /// Its first `len` bytes.
    #[inline]
    pub fn local(&self, slot: Slot, len: usize) -> Local {
        let (pages, offset) = self.locate(slot);
        Local {
            address: pages.address(offset, len),
            len,
            key: self.registrations[slot.0 / BLOCK].local_key,
        }
    }

    /// The memory alone, which does not keep the domain alive.
    pub fn into_pages(self) -> Vec<Pages> {
        self.blocks
    }
}
