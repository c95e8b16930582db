//! How this host copies best. Each figure is measured once, when bulk data first needs it.
//!
//! A figure may decide how bytes move, and never the order in which they are reduced.

use std::{hint::black_box, sync::OnceLock, time::Instant};

use super::FillFrom;
use crate::os;

/// As shared memory cuts a message.
const CHUNK: usize = 16 << 10;
const PAGE: usize = 4096;
const ROUNDS: usize = 4;

static HAS_QUICK_STRING_COPY: OnceLock<bool> = OnceLock::new();

/// Overrides [`has_quick_string_copy`] for the process, unless that has been measured already.
pub fn force_string_copy(is_quick: bool) {
    let _ = HAS_QUICK_STRING_COPY.set(is_quick);
}

/// Short copies wait for no measurement. Until there is one they take vectors, which are never very slow.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn takes_string_copy(len: usize) -> bool {
    HAS_QUICK_STRING_COPY
        .get()
        .copied()
        .unwrap_or_else(|| len >= CHUNK / 2 && has_quick_string_copy())
}

/// Whether the C library's copy keeps up with vectors between a chunk and a `Vec`. It then wins between
/// cores, since `rep movsb` does not fetch the lines that it overwrites.
pub fn has_quick_string_copy() -> bool {
    *HAS_QUICK_STRING_COPY.get_or_init(measure_string_copy)
}

#[cfg(not(target_arch = "x86_64"))]
fn measure_string_copy() -> bool {
    false
}

#[cfg(target_arch = "x86_64")]
#[cold]
fn measure_string_copy() -> bool {
    if !is_x86_feature_detected!("avx2") {
        return true;
    }
    let mut arena = Arena::new(16 * CHUNK);
    let [strings, vectors] = best_of(|way| {
        let (source, chunk, destination) = arena.parts();
        in_chunks(source, chunk, destination, |from, to| match way {
            0 => to.copy_from_slice(from),
            // SAFETY: both hold a chunk, and the processor was just asked.
            _ => unsafe { super::copy_vectors(from.as_ptr(), to.as_mut_ptr(), from.len()) },
        });
    });
    strings < 1.5 * vectors
}

/// The time of the kernel's one copy between processes, over that of two through a chunk. It is
/// infinite where the kernel refuses.
pub fn kernel_copy_cost() -> f32 {
    static COST: OnceLock<f32> = OnceLock::new();
    *COST.get_or_init(|| {
        let (mut arena, mut is_refused) = (Arena::new(32 * CHUNK), false);
        let [one, two] = best_of(|way| match (way, arena.parts()) {
            (0, (source, _, destination)) => is_refused |= os::copy_through_kernel(source, destination).is_err(),
            (_, (source, chunk, destination)) => in_chunks(source, chunk, destination, |from, to| to.fill_from(from)),
        });
        let cost = if is_refused { f32::INFINITY } else { one / two };
        let kind = if has_quick_string_copy() { "strings" } else { "vectors" };
        crate::log!(DEBUG, "this host copies with {kind}, and the kernel's one copy takes {cost:.2} times as long as two");
        cost
    })
}

/// Two buffers that begin 16 bytes into a page, as long `Vec`s do, and a chunk that begins on one.
struct Arena(Vec<u8>, usize);

impl Arena {
    fn new(len: usize) -> Self {
        Self(vec![1; 2 * len + CHUNK + 2 * PAGE], len)
    }

    fn parts(&mut self) -> (&[u8], &mut [u8], &mut [u8]) {
        let start = self.0.as_ptr().addr().wrapping_neg() % PAGE;
        let (chunk, rest) = black_box(&mut self.0[start..]).split_at_mut(CHUNK);
        let (source, rest) = rest[16..].split_at_mut(self.1);
        (source, chunk, &mut rest[..self.1])
    }
}

fn in_chunks(
    source: &[u8],
    chunk: &mut [u8],
    destination: &mut [u8],
    copy: impl Fn(&[u8], &mut [u8]),
) {
    for (from, to) in source.chunks(CHUNK).zip(destination.chunks_mut(CHUNK)) {
        copy(from, chunk);
        copy(black_box(chunk), to);
    }
}

/// The shortest time of each of two ways, which take turns.
fn best_of(mut run: impl FnMut(usize)) -> [f32; 2] {
    let mut best = [f32::INFINITY; 2];
    for way in (0..2 * ROUNDS).map(|turn| turn % 2) {
        let start = Instant::now();
        run(way);
        best[way] = best[way].min(start.elapsed().as_secs_f32());
    }
    best
}
