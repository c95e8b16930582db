//! The optional instruction sets of x86-64.

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::cast;

use super::{
    format::{Conversions, VECTOR},
    instruction_set::{InstructionSet, entry_points},
    pass::Pass,
};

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
    unsafe fn widen_f16(halves: [u16; VECTOR]) -> [f32; VECTOR] {
        // SAFETY: the caller vouches for F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(halves)) })
    }

    #[inline(always)]
    unsafe fn narrow_f16(floats: [f32; VECTOR]) -> [u16; VECTOR] {
        // SAFETY: likewise.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)) })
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
