//! Reduction kernels for host memory.
//!
//! A reduction has three steps: [`Kernel::widen`] turns elements into partial results,
//! [`Kernel::combine`] merges partial results, and [`Kernel::finish`] turns them back into elements.
//! [`Kernel::fold`] does all three in one pass.
//!
//! - Pointers need no alignment, and no reference is ever formed over the memory behind them.
//! - The bits of a result do not depend on the instruction set, on the position in the array or on
//!   the order of two operands. To that end every computed NaN is the positive quiet NaN without a
//!   payload. The steps that are documented as copies keep whatever bits they are given.

mod arithmetic;
mod format;
mod instruction_set;
mod names;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pass;
mod table;
#[cfg(test)]
mod tests;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

pub use names::{ElementType, Operator};

type OneSource = unsafe fn(out: *mut u8, source: *const u8, count: usize, ranks: usize);
type TwoSources = unsafe fn(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
    ranks: [usize; 2],
) -> bool;
type AnySources = unsafe fn(out: *mut u8, sources: &[*const u8], count: usize) -> bool;

/// One operator on one element type, compiled for an instruction set that this CPU has.
#[derive(Debug)]
pub struct Kernel {
    /// The size of an element in bytes.
    pub element_size: usize,
    /// The size of a partial result in bytes: 4 for `f16` and `bf16`, whose partial results stay
    /// `f32` so that they round once, and otherwise the size of an element.
    pub partial_size: usize,
    /// Whether it is the `Sum` or the `Prod` of integers.
    pub can_overflow: bool,
    /// `None` where the step is a copy.
    widen: Option<OneSource>,
    /// `None` where the step is a copy.
    finish: Option<OneSource>,
    combine: TwoSources,
    fold_two: TwoSources,
    fold_any: AnySources,
    identity: fn(&mut [u8]),
}

impl Kernel {
    /// The fastest kernel for this CPU, or `None` for `Avg` on integers and for bit and wrapping
    /// operators on floats. It takes a few nanoseconds and does not allocate.
    #[inline]
    pub fn builtin(operator: Operator, element: ElementType) -> Option<&'static Kernel> {
        static FASTEST: LazyLock<table::Lookup> = LazyLock::new(table::fastest);
        FASTEST(operator, element)
    }

    /// Whether [`finish`](Self::finish) is more than a copy, as it is for the halves and for `Avg`.
    #[inline]
    pub fn needs_finish(&self) -> bool {
        self.finish.is_some()
    }

    /// Turns elements into partial results. This is a copy except for `f16` and `bf16`.
    ///
    /// # Safety
    ///
    /// `elements` must be readable for `count` elements and `out` writable for `count` partial
    /// results. The two must be disjoint, or equal if the two sizes are.
    #[inline]
    pub unsafe fn widen(&self, out: *mut u8, elements: *const u8, count: usize) {
        // SAFETY: the caller vouches for the memory, and `table` for the instruction set.
        unsafe {
            match self.widen {
                Some(widen) => widen(out, elements, count, 1),
                None => self.copy(out, elements, count),
            }
        }
    }

    /// Computes `out[i] = left[i] op right[i]` on the partial results of so many `ranks` each.
    /// Returns whether one has overflowed, and so wrapped.
    ///
    /// # Safety
    ///
    /// `left` and `right` must be readable and `out` writable for `count` partial results. `out`
    /// must be equal to or disjoint from each of the others.
    #[inline]
    pub unsafe fn combine(
        &self,
        out: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
        ranks: [usize; 2],
    ) -> bool {
        // SAFETY: the caller vouches for the memory, and `table` for the instruction set.
        unsafe { (self.combine)(out, left, right, count, ranks) }
    }

    /// Turns partial results into elements: `Avg` divides by `ranks`, and the halves round to
    /// nearest even. Otherwise this is a copy.
    ///
    /// # Safety
    ///
    /// `partials` must be readable for `count` partial results and `out` writable for `count`
    /// elements. The two must be disjoint, or equal if the two sizes are.
    #[inline]
    pub unsafe fn finish(&self, out: *mut u8, partials: *const u8, count: usize, ranks: usize) {
        // SAFETY: the caller vouches for the memory, and `table` for the instruction set.
        unsafe {
            match self.finish {
                Some(finish) => finish(out, partials, count, ranks),
                None => self.copy(out, partials, count),
            }
        }
    }

    /// Reduces arrays of elements from left to right in one pass over memory. The bits are those of
    /// the three separate steps, finished with `ranks = sources.len()`. Returns whether a step has
    /// overflowed.
    ///
    /// # Safety
    ///
    /// Each source must be readable and `out` writable for `count` elements. `out` must be equal to
    /// or disjoint from each source.
    ///
    /// # Panics
    ///
    /// If there is no source.
    #[inline]
    pub unsafe fn fold(&self, out: *mut u8, sources: &[*const u8], count: usize) -> bool {
        // SAFETY: the caller vouches for the memory, and `table` for the instruction set.
        unsafe {
            match *sources {
                [left, right] => (self.fold_two)(out, left, right, count, [1, 1]),
                [only] if !self.needs_finish() => {
                    self.copy(out, only, count);
                    false
                }
                _ => (self.fold_any)(out, sources, count),
            }
        }
    }

    /// Fills `out`, a whole number of elements, with the operator's identity element. That is +0
    /// for `Sum` and `Avg`, and an infinity for `Min` and `Max` on floats.
    pub fn identity(&self, out: &mut [u8]) {
        (self.identity)(out);
    }

    /// # Safety
    ///
    /// Both pointers must be valid for `count` elements, and equal or disjoint.
    #[inline]
    unsafe fn copy(&self, out: *mut u8, source: *const u8, count: usize) {
        if out.cast_const() != source {
            // SAFETY: the ranges are valid, and being unequal they are disjoint.
            unsafe { out.copy_from_nonoverlapping(source, count * self.element_size) }
        }
    }
}
