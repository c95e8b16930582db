//! The bytes of one message, in memory that is used again.

use std::{
    cell::Cell,
    mem,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

const SMALLEST: usize = 256;
/// Memory of up to this size is kept by its thread, and larger memory by the process.
const SMALL: usize = 16 << 10;
/// New pages would cost more than the copy into them.
const MOST_SPARES: usize = 4;
const MOST_SPARE_BYTES: usize = 32 << 20;

thread_local! {
    static SMALL_SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Only ever tried, so nobody waits for it, even after a `fork`.
static LARGE_SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A growable message. It dereferences to its bytes.
#[derive(Default)]
pub struct Encoded {
    /// What lies past `len` is left from earlier messages.
    memory: Vec<u8>,
    len: usize,
}

fn spare(size: usize) -> Option<Vec<u8>> {
    if size <= SMALL {
        return SMALL_SPARE.try_with(Cell::take).ok().filter(|spare| spare.len() >= size);
    }
    let mut spares = LARGE_SPARES.try_lock().ok()?;
    let index = spares.iter().position(|spare| spare.len() >= size)?;
    Some(spares.remove(index))
}

#[inline]
fn keep(memory: Vec<u8>) {
    match memory.len() {
        0 => {}
        1..=SMALL => drop(SMALL_SPARE.try_with(|spare| spare.set(memory))),
        _ => keep_large(memory),
    }
}

fn keep_large(memory: Vec<u8>) {
    let Ok(mut spares) = LARGE_SPARES.try_lock() else { return };
    if memory.len() <= MOST_SPARE_BYTES {
        spares.push(memory);
    }
    while spares.len() > MOST_SPARES
        || spares.iter().map(Vec::len).sum::<usize>() > MOST_SPARE_BYTES
    {
        spares.remove(0);
    }
}

impl Encoded {
    /// An empty message.
    #[inline]
    pub fn new() -> Self {
        Self { memory: SMALL_SPARE.try_with(Cell::take).unwrap_or_default(), len: 0 }
    }

    /// Room for a message of `len` bytes that the caller will write, or `None` if there is no memory.
    #[inline]
    pub fn to_fill(len: usize) -> Option<Self> {
        let fresh = || bytemuck::try_zeroed_vec(with_slack(len)).ok();
        Some(Self { memory: spare(len).or_else(fresh)?, len })
    }

    /// Appends `bytes`.
    #[inline(always)]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.append(bytes.len()).copy_from_slice(bytes);
    }

    /// Appends `len` bytes that the caller will write.
    #[inline(always)]
    pub(crate) fn append(&mut self, len: usize) -> &mut [u8] {
        let (start, end) = (self.len, self.len + len);
        if end > self.memory.len() {
            self.grow(end);
        }
        self.len = end;
        &mut self.memory[start..end]
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, needed: usize) {
        let needed = needed.max(2 * self.len);
        let mut larger = spare(needed).unwrap_or_else(|| vec![0; with_slack(needed)]);
        larger[..self.len].copy_from_slice(self);
        keep(mem::replace(&mut self.memory, larger));
    }
}

/// Leaves room for the fields that follow a long sequence.
fn with_slack(len: usize) -> usize {
    len.saturating_add(SMALLEST + len.min(1 << 20) / 16)
}

impl Deref for Encoded {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

impl DerefMut for Encoded {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

impl AsRef<[u8]> for Encoded {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Encoded {
    #[inline]
    fn drop(&mut self) {
        keep(mem::take(&mut self.memory));
    }
}
