//! Compiles the same passes once for each instruction set.

use super::format::Conversions;
use super::pass::Pass;

/// Every function requires that the CPU has this instruction set. Those that take pointers also
/// share the requirements of [`Pass::run`].
pub(super) trait InstructionSet: Conversions + Sized {
    unsafe fn one_source<P: Pass>(out: *mut u8, source: *const u8, count: usize, ranks: usize);
    unsafe fn two_sources<P: Pass>(
        out: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
        ranks: [usize; 2],
    ) -> bool;
    unsafe fn any_sources<P: Pass>(out: *mut u8, sources: &[*const u8], count: usize) -> bool;
}

/// Writes the required functions of [`InstructionSet`], with the given target features enabled.
macro_rules! entry_points {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn one_source<P: Pass>(out: *mut u8, source: *const u8, count: usize, ranks: usize) {
            // SAFETY: the caller meets the same requirements.
            unsafe { P::run::<Self>(out, &[source], count, [ranks, 0]) };
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn two_sources<P: Pass>(
            out: *mut u8,
            left: *const u8,
            right: *const u8,
            count: usize,
            ranks: [usize; 2],
        ) -> bool {
            // SAFETY: the caller meets the same requirements.
            unsafe { P::run::<Self>(out, &[left, right], count, ranks) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn any_sources<P: Pass>(out: *mut u8, sources: &[*const u8], count: usize) -> bool {
            // SAFETY: the caller meets the same requirements.
            unsafe { P::run::<Self>(out, sources, count, [1, 1]) }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use entry_points;

/// What every CPU of the target has: SSE2 on x86-64, and NEON on AArch64.
pub(super) struct Baseline;

impl Conversions for Baseline {}

impl InstructionSet for Baseline {
    entry_points!();
}
