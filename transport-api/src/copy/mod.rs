//! Copying payload, where the C library's `memcpy` is the slower choice.

mod measure;

use std::ptr;

pub use measure::{force_string_copy, has_quick_string_copy, kernel_copy_cost};

/// From this [`kernel_copy_cost`] on, two cores that each copy at the same time beat the kernel.
pub const TWO_CORES_WIN_FROM: f32 = 0.7;

/// From about here, glibc copies with `rep movsb`.
#[cfg(target_arch = "x86_64")]
const STRING_COPY_FROM: usize = 2048;

/// [`copy`] between slices.
pub trait FillFrom {
    /// As `copy_from_slice`.
    fn fill_from(&mut self, source: &[u8]);
}

impl FillFrom for [u8] {
    #[inline]
    fn fill_from(&mut self, source: &[u8]) {
        assert_eq!(self.len(), source.len());
        // SAFETY: both hold that many bytes, and a `&mut` overlaps nothing.
        unsafe { copy(source.as_ptr(), self.as_mut_ptr(), source.len()) }
    }
}

/// Copies `len` bytes.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the two ranges, and each branch stays within `len` bytes.
    unsafe {
        match len {
            // A call costs more than these do.
            8..=16 => copy_ends::<u64>(source, destination, len),
            17..=32 => copy_ends::<u128>(source, destination, len),
            #[cfg(target_arch = "x86_64")]
            STRING_COPY_FROM..
                if !measure::takes_string_copy(len) && is_x86_feature_detected!("avx2") =>
            {
                copy_vectors(source, destination, len)
            }
            _ => ptr::copy_nonoverlapping(source, destination, len),
        }
    }
}

/// # Safety
/// As for [`copy`], and `len` is from one to two `T`s.
#[inline(always)]
unsafe fn copy_ends<T>(source: *const u8, destination: *mut u8, len: usize) {
    for offset in [0, len - size_of::<T>()] {
        // SAFETY: a `T` at either offset lies within the `len` bytes.
        unsafe {
            ptr::copy_nonoverlapping(source.add(offset), destination.add(offset), size_of::<T>())
        }
    }
}

/// On some cores `rep movsb` is several times slower between a page-aligned chunk and a large `Vec`,
/// which starts 16 bytes into a page.
///
/// # Safety
/// As for [`copy`], the processor has AVX2, and `len` is at least 256.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_vectors(source: *const u8, destination: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_storeu_si256};
    const BLOCK: usize = 128;
    // SAFETY: every block starts at or before `len - BLOCK`.
    let block = |start: usize| unsafe {
        let vectors = [0, 32, 64, 96]
            .map(|offset| (offset, _mm256_loadu_si256(source.add(start + offset).cast())));
        for (offset, vector) in vectors {
            _mm256_storeu_si256(destination.add(start + offset).cast(), vector);
        }
    };
    block(0);
    let mut start = BLOCK - destination.addr() % 64;
    while start < len - BLOCK {
        block(start);
        start += BLOCK;
    }
    block(len - BLOCK);
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_exactly_the_range_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(3);
        let source: Vec<u8> = (0..3000).map(|_| random.u8(1..)).collect();
        for (len, to) in (0..40).chain(2040..2400).flat_map(|len| (0..65).map(move |to| (len, to)))
        {
            let (from, mut copied, mut expected) =
                (random.usize(..64), vec![0; 3000], vec![0; 3000]);
            crate::span::Span::from(&source[from..from + len]).copy_to(&mut copied[to..]);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            assert!(copied == expected, "{len} bytes from {from} to {to}");
            #[cfg(target_arch = "x86_64")]
            if len >= 256 && is_x86_feature_detected!("avx2") {
                copied.fill(0);
                // SAFETY: both ranges were just indexed, and the processor was asked.
                unsafe {
                    super::copy_vectors(source[from..].as_ptr(), copied[to..].as_mut_ptr(), len)
                };
                assert!(copied == expected, "{len} bytes from {from} to {to}, in vectors");
            }
        }
    }
}
