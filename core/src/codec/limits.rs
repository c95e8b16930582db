//! The bounds that keep decoding safe. Encoding observes them too, so that the sender finds out.

/// How deeply a value may nest. Each struct, newtype, tuple, sequence, map, `Some` and enum variant
/// with data is one level.
pub const MAX_DEPTH: usize = 256;

/// By how many the elements of a message's sequences and maps may outnumber its bytes, which only
/// elements that take no bytes, such as `()`, can do.
pub const MAX_EMPTY_ELEMENTS: usize = 1 << 20;

/// The size of the longest protocol message.
pub const MAX_PROTOCOL_BYTES: usize = 64 << 20;

/// How much stack decoding may use, half of what a Rust thread has by default. A recursive type
/// with large arrays in it gets there before [`MAX_DEPTH`].
pub(super) const MAX_STACK_BYTES: usize = 1 << 20;

#[inline]
pub(super) fn max_elements(message_bytes: usize) -> usize {
    message_bytes.saturating_add(MAX_EMPTY_ELEMENTS)
}

pub(super) fn too_deep() -> String {
    format!("it nests more than {MAX_DEPTH} levels deep; keep its parts in a flat `Vec` instead")
}

pub(super) fn too_many_empty_elements() -> String {
    format!("it has more than {MAX_EMPTY_ELEMENTS} elements that take no bytes; send their count")
}
