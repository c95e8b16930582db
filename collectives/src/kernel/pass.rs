//! The one loop behind every kernel.
//!
//! It reads a block from every source before it writes that block. The compiler therefore
//! vectorises it with no check for overlap, and the output may be any of the sources.

use std::hint::black_box;
use std::marker::PhantomData;

use super::arithmetic::{Number, Operation};
use super::format::Conversions;
use super::format::{Format, map_lanes};

/// A pass over memory, to be inlined into a function that enables an instruction set.
pub(super) trait Pass {
    /// Returns whether a result has overflowed. The first source holds the values of `ranks[0]`
    /// ranks, and each other those of `ranks[1]`.
    ///
    /// # Safety
    ///
    /// The CPU must have `I`. All pointers must be valid for `count` values of their format, and
    /// `out` must be disjoint from each source or cover the very same bytes.
    unsafe fn run<I: Conversions>(
        out: *mut u8,
        sources: &[*const u8],
        count: usize,
        ranks: [usize; 2],
    ) -> bool;
}

/// Reads the first source as `In` and the others as `Rest`, reduces with `Op` and writes `Out`,
/// `LANES` values at a time.
pub(super) struct Reduce<In, Op, Out, const LANES: usize, Rest = In>(
    PhantomData<(In, Op, Out, Rest)>,
);

impl<In, Op, Out, const LANES: usize, Rest> Pass for Reduce<In, Op, Out, LANES, Rest>
where
    In: Format,
    Rest: Format<Partial = In::Partial>,
    Op: Operation<In::Partial>,
    Out: Format<Partial = In::Partial>,
{
    #[inline(always)]
    unsafe fn run<I: Conversions>(
        out: *mut u8,
        sources: &[*const u8],
        count: usize,
        ranks: [usize; 2],
    ) -> bool {
        let (&first, rest) = sources.split_first().expect("a reduction has at least one source");
        let blocks = count / LANES;
        let (mut carries, mut last_carry) =
            ([In::Partial::default(); LANES], [In::Partial::default()]);
        for block in 0..blocks {
            // SAFETY: the block ends within `count`, and the caller vouches for the rest.
            unsafe { Self::block::<I, LANES>(out, first, rest, block * LANES, ranks, &mut carries) }
        }
        for index in blocks * LANES..count {
            // SAFETY: `index` is below `count`, and the caller vouches for the rest.
            unsafe { Self::block::<I, 1>(out, first, rest, index, ranks, &mut last_carry) }
        }
        Op::CHECKS && carries.into_iter().fold(last_carry[0], Number::or).has_top_bit()
    }
}

impl<In, Op, Out, const LANES: usize, Rest> Reduce<In, Op, Out, LANES, Rest>
where
    In: Format,
    Rest: Format<Partial = In::Partial>,
    Op: Operation<In::Partial>,
    Out: Format<Partial = In::Partial>,
{
    /// # Safety
    ///
    /// The CPU must have `I`, and all pointers must be valid for `start + N` values of their format.
    #[inline(always)]
    unsafe fn block<I: Conversions, const N: usize>(
        out: *mut u8,
        first: *const u8,
        rest: &[*const u8],
        start: usize,
        [mut ranks, ranks_of_each]: [usize; 2],
        carries: &mut [In::Partial; N],
    ) {
        keep_iterations_apart();
        // SAFETY: the caller vouches for the CPU and the range.
        let mut partials = unsafe { load::<I, In, N>(first, start) };
        for &source in rest {
            keep_iterations_apart();
            // SAFETY: as for the first source.
            let operands = unsafe { load::<I, Rest, N>(source, start) };
            for lane in 0..N {
                let (left, right) = (partials[lane], operands[lane]);
                partials[lane] = Op::apply(left, right, [ranks, ranks_of_each]);
                if Op::CHECKS {
                    carries[lane] = carries[lane].or(Op::carry(left, right, partials[lane]));
                }
            }
            ranks += ranks_of_each;
        }
        // Every operator keeps a NaN a NaN, so making it canonical once is enough.
        let results = map_lanes(partials, |partial| Op::conclude(partial, ranks).canonical());
        // SAFETY: the caller vouches for the CPU and the range, and the write needs no alignment.
        unsafe {
            let block = out.cast::<Out::Stored>().add(start).cast::<[Out::Stored; N]>();
            block.write_unaligned(Out::narrow::<I, N>(results));
        }
    }
}

/// # Safety
///
/// The CPU must have `I`, and `source` must be readable for `start + N` values.
#[inline(always)]
unsafe fn load<I: Conversions, F: Format, const N: usize>(
    source: *const u8,
    start: usize,
) -> [F::Partial; N] {
    // SAFETY: the caller vouches for the CPU and the range, and any bits are a valid `Stored`.
    unsafe {
        let block = source.cast::<F::Stored>().add(start).cast::<[F::Stored; N]>();
        F::widen::<I, N>(block.read_unaligned())
    }
}

/// Keeps the compiler from vectorising the enclosing loop, which would gather lanes one by one from
/// different blocks or sources, several times slower than vectorising within a block.
#[inline(always)]
fn keep_iterations_apart() {
    black_box(());
}
