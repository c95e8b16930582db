//! Test data at any alignment, between bytes that reveal a stray write.

use fastrand::Rng;

use super::reference::{from_float, is_float, mask};
use crate::kernel::ElementType;

const FENCE: u8 = 0xa5;
const FENCE_BYTES: usize = 128;

pub struct Array {
    bytes: Vec<u8>,
    start: usize,
    size: usize,
}

impl Array {
    pub fn new(rng: &mut Rng, element: ElementType, values: &[u128]) -> Self {
        let (start, size) = (FENCE_BYTES + rng.usize(..64), element.size());
        let mut bytes = vec![FENCE; start];
        for value in values {
            bytes.extend_from_slice(&value.to_ne_bytes()[low_bytes(size)]);
        }
        bytes.extend([FENCE; FENCE_BYTES]);
        Self { bytes, start, size }
    }

    pub fn blank(rng: &mut Rng, element: ElementType, count: usize) -> Self {
        Self::new(rng, element, &vec![0x3b; count])
    }

    pub fn pointer(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.start)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let end = self.bytes.len() - FENCE_BYTES;
        &mut self.bytes[self.start..end]
    }

    pub fn values(&self) -> Vec<u128> {
        let (before, rest) = self.bytes.split_at(self.start);
        let (data, after) = rest.split_at(rest.len() - FENCE_BYTES);
        assert!(before.iter().chain(after).all(|&byte| byte == FENCE), "a write went astray");
        let read = |chunk| {
            let mut bytes = [0; 16];
            bytes[low_bytes(self.size)].copy_from_slice(chunk);
            u128::from_ne_bytes(bytes)
        };
        data.chunks(self.size).map(read).collect()
    }
}

fn low_bytes(size: usize) -> std::ops::Range<usize> {
    if cfg!(target_endian = "little") { 0..size } else { 16 - size..16 }
}

/// A mixture of arbitrary bits, ordinary numbers and the edges of the type.
pub fn random_values(rng: &mut Rng, element: ElementType, count: usize) -> Vec<u128> {
    let all = mask(element);
    let sign = all ^ (all >> 1);
    let infinity = if is_float(element) { from_float(element, f64::INFINITY) } else { sign >> 1 };
    // As floats: zero, subnormals, the largest number, infinity, a signalling and a quiet NaN.
    let edges = [0, 1, 77, infinity - 1, infinity, infinity + 1, all >> 1];
    let mut next = || match rng.u8(..3) {
        0 => edges[rng.usize(..edges.len())] | if rng.bool() { sign } else { 0 },
        1 if is_float(element) => from_float(element, rng.f64() * 8.0 - 4.0),
        _ => rng.u128(..) & all,
    };
    (0..count).map(|_| next()).collect()
}
