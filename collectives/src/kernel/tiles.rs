//! Folds many arrays of halves through a tile of partial results that stays in the L1 cache.
//!
//! The compiler does not reliably keep widened lanes in whole vectors around a loop over sources.

use std::mem::MaybeUninit;

use super::arithmetic::Operation;
use super::format::Format;
use super::instruction_set::InstructionSet;
use super::pass::Reduce;

const TILE_LENGTH: usize = 512;

#[repr(align(64))]
struct Tile<T>([T; TILE_LENGTH]);

/// # Safety
///
/// The CPU must have `I`. All pointers must be valid for `count` elements, and `out` must be equal
/// to or disjoint from each source.
pub(super) unsafe fn fold_in_tiles<I, F, Op, const LANES: usize>(
    out: *mut u8,
    sources: &[*const u8],
    count: usize,
) -> bool
where
    I: InstructionSet,
    F: Format,
    Op: Operation<F::Partial>,
{
    let widen = I::one_source::<Reduce<F, Op::Merge, F::Partial, LANES>>;
    let accumulate = I::two_sources::<Reduce<F::Partial, Op::Merge, F::Partial, LANES, F>>;
    let finish = I::one_source::<Reduce<F::Partial, Op, F, LANES>>;

    let (first, rest) = sources.split_first().expect("a reduction has at least one source");
    let mut tile = MaybeUninit::<Tile<F::Partial>>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    for start in (0..count).step_by(TILE_LENGTH) {
        let length = TILE_LENGTH.min(count - start);
        let offset = start * size_of::<F::Stored>();
        // SAFETY: the range lies within `count` and fits the tile, which `widen` initialises. Every
        // source is read before that range of `out` is written.
        unsafe {
            widen(tile, first.add(offset), length, 1);
            for (source, ranks) in rest.iter().zip(1..) {
                accumulate(tile, tile, source.add(offset), length, [ranks, 1]);
            }
            finish(out.add(offset), tile, length, sources.len());
        }
    }
    false
}
