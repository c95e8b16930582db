//! AArch64's conversions between `f16` and `f32`. The compiler vectorises everything else with NEON by itself.

use std::arch::{
    aarch64::{float32x4_t, uint16x8_t},
    asm,
};
use std::mem::transmute;

use super::format::{Conversions, VECTOR};
use super::instruction_set::{InstructionSet, entry_points};
use super::pass::Pass;

/// Every AArch64 CPU has it.
pub(super) struct Neon;

impl InstructionSet for Neon {
    entry_points!();
}

impl Conversions for Neon {
    #[inline(always)]
    unsafe fn widen_f16(halves: [u16; VECTOR]) -> [f32; VECTOR] {
        let (low, high);
        // SAFETY: any bits are valid in both types, and the instructions touch only registers.
        unsafe {
            let halves: uint16x8_t = transmute(halves);
            asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h", out(vreg) low, lateout(vreg) high, in(vreg) halves, options(pure, nomem, nostack));
            transmute::<[float32x4_t; 2], _>([low, high])
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16(floats: [f32; VECTOR]) -> [u16; VECTOR] {
        let halves;
        // SAFETY: as above. Rust code always runs with rounding to nearest even.
        unsafe {
            let [low, high]: [float32x4_t; 2] = transmute(floats);
            asm!("fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s", out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack));
            transmute::<uint16x8_t, _>(halves)
        }
    }
}
