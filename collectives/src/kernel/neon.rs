//! AArch64's conversions between `f16` and `f32`. The compiler vectorises everything else with NEON by itself.

use std::arch::{
    aarch64::{vld1_u16, vld1q_f32, vst1_u16, vst1q_f32},
    asm,
};

use super::format::{Conversions, f16_to_f32, f32_to_f16};
use super::instruction_set::{InstructionSet, entry_points};
use super::pass::Pass;

const LANES: usize = 4;

/// Every AArch64 CPU has it.
pub(super) struct Neon;

impl InstructionSet for Neon {
    entry_points!();
}

impl Conversions for Neon {
    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(halves: [u16; N]) -> [f32; N] {
        let mut floats = [0.0; N];
        let ((vectors, rest), (sources, source_rest)) =
            (floats.as_chunks_mut::<LANES>(), halves.as_chunks::<LANES>());
        for (vector, source) in vectors.iter_mut().zip(sources) {
            let widened;
            // SAFETY: each array is exactly one vector long, and the instruction touches only registers.
            unsafe {
                asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) widened, in(vreg) vld1_u16(source.as_ptr()), options(pure, nomem, nostack));
                vst1q_f32(vector.as_mut_ptr(), widened);
            }
        }
        rest.iter_mut().zip(source_rest).for_each(|(float, &half)| *float = f16_to_f32(half));
        floats
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(floats: [f32; N]) -> [u16; N] {
        let mut halves = [0; N];
        let ((vectors, rest), (sources, source_rest)) =
            (halves.as_chunks_mut::<LANES>(), floats.as_chunks::<LANES>());
        for (vector, source) in vectors.iter_mut().zip(sources) {
            let narrowed;
            // SAFETY: as above. Rust code always runs with rounding to nearest even.
            unsafe {
                asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) narrowed, in(vreg) vld1q_f32(source.as_ptr()), options(pure, nomem, nostack));
                vst1_u16(vector.as_mut_ptr(), narrowed);
            }
        }
        rest.iter_mut().zip(source_rest).for_each(|(half, &float)| *half = f32_to_f16(float));
        halves
    }
}
