//! How much of a message has reached the device, and how the next part gets there.

use std::ops::Range;

use crate::{channel::state::Message, device::DeviceRange};

/// How far the claimed message has come.
#[derive(Default)]
pub(super) struct Progress {
    /// The sender's memory, and whether that is its buffer and not its ring.
    pub mapped: Option<(DeviceRange, bool)>,
    /// How much of the staging memory is in use.
    pub staged: usize,
    /// How much of the first queued piece has been taken.
    pub taken: usize,
    /// Whether the device may still be at work.
    pub is_busy: bool,
    /// The first fetched chunk that failed its checksum. That counts only once the sender confirms.
    pub suspect: Option<usize>,
}

impl Progress {
    /// Moves into `room` the queued pieces that follow one another. Returns their run of the
    /// message, and where it starts in the staging memory.
    pub fn take_pieces(&mut self, message: &mut Message, room: &mut [u8]) -> (Range<usize>, usize) {
        let start = message.pieces.front().map_or(0, |piece| piece.offset as usize + self.taken);
        let mut filled = 0;
        while let Some(piece) = message.pieces.front()
            && piece.offset as usize + self.taken == start + filled
        {
            let len = (piece.bytes.len() - self.taken).min(room.len() - filled);
            room[filled..][..len].copy_from_slice(&piece.bytes[self.taken..][..len]);
            (filled, self.taken) = (filled + len, self.taken + len);
            if self.taken < piece.bytes.len() {
                break;
            }
            self.taken = 0;
            message.pieces.pop_front();
        }
        self.staged += filled;
        (start..start + filled, self.staged - filled)
    }
}
