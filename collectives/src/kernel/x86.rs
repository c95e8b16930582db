//! The optional instruction sets of x86-64.

use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT, _mm_loadu_si128, _mm_storeu_si128, _mm256_cvtph_ps, _mm256_cvtps_ph,
    _mm256_loadu_ps, _mm256_storeu_ps,
};

use super::{
    format::{Conversions, f16_to_f32, f32_to_f16},
    instruction_set::{InstructionSet, entry_points},
    pass::Pass,
};

/// How many values one F16C instruction converts.
const F16C_LANES: usize = 8;

pub(super) struct Avx2;

impl Avx2 {
    pub(super) fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

impl InstructionSet for Avx2 {
    entry_points!("avx2,f16c");
}

/// An instruction set that includes F16C.
trait HasF16c {}
impl HasF16c for Avx2 {}
impl HasF16c for Avx512 {}

impl<I: HasF16c> Conversions for I {
    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        let mut floats = [0.0; N];
        let (vectors, rest) = floats.as_chunks_mut::<F16C_LANES>();
        let (sources, source_rest) = halves.as_chunks::<F16C_LANES>();
        for (vector, source) in vectors.iter_mut().zip(sources) {
            // SAFETY: the caller vouches for F16C, and each array is exactly one vector long.
            unsafe {
                let widened = _mm256_cvtph_ps(_mm_loadu_si128(source.as_ptr().cast()));
                _mm256_storeu_ps(vector.as_mut_ptr(), widened);
            }
        }
        for (float, &half) in rest.iter_mut().zip(source_rest) {
            *float = f16_to_f32(half);
        }
        floats
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        let mut halves = [0; N];
        let (vectors, rest) = halves.as_chunks_mut::<F16C_LANES>();
        let (sources, source_rest) = floats.as_chunks::<F16C_LANES>();
        for (vector, source) in vectors.iter_mut().zip(sources) {
            // SAFETY: the caller vouches for F16C, and each array is exactly one vector long.
            unsafe {
                let wide = _mm256_loadu_ps(source.as_ptr());
                let narrowed = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                _mm_storeu_si128(vector.as_mut_ptr().cast(), narrowed);
            }
        }
        for (half, &float) in rest.iter_mut().zip(source_rest) {
            *half = f32_to_f16(float);
        }
        halves
    }
}

pub(super) struct Avx512;

impl Avx512 {
    pub(super) fn is_available() -> bool {
        Avx2::is_available()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

impl InstructionSet for Avx512 {
    entry_points!("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl");
}
