//! Cutting a range of bytes at element boundaries.

use std::ops::Range;

/// Where it can, a cut also falls on a cache line, so that two ranks never write one.
const LINE: usize = 64;
/// The most by which that makes a part of a part of a part longer.
pub(crate) const ROUNDING: usize = 3 * LINE;

/// Part `index` of `parts` nearly equal ones.
pub(crate) fn part(
    range: &Range<usize>,
    element: usize,
    parts: usize,
    index: usize,
) -> Range<usize> {
    let unit =
        if LINE.is_multiple_of(element) && range.len() >= parts * LINE { LINE } else { element };
    let units = range.len().div_ceil(unit);
    let start = |index: usize| {
        range.end.min(range.start + (units / parts * index + index.min(units % parts)) * unit)
    };
    start(index)..start(index + 1)
}

/// Chunk `index` of `chunk` bytes. Past the end it is empty.
pub(crate) fn chunk(range: &Range<usize>, chunk: usize, index: usize) -> Range<usize> {
    let start = range.end.min(range.start + index * chunk);
    start..range.end.min(start + chunk)
}

/// All the chunks.
pub(crate) fn chunks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..range.len().div_ceil(len)).map(move |index| chunk(&range, len, index))
}

/// `bytes` cut into consecutive slices of these lengths.
pub(crate) fn slices(
    mut bytes: &mut [u8],
    lens: impl IntoIterator<Item = usize>,
) -> Vec<&mut [u8]> {
    lens.into_iter().map(|len| bytes.split_off_mut(..len).unwrap_or_default()).collect()
}
