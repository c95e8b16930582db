//! The fixed part of what ranks say to each other over a link.

use bytemuck::{Contiguous, Pod, Zeroable};

/// A link sends and shows a payload of up to this many bytes in one piece.
pub const WHOLE_FRAME: usize = 4096;
/// In the offset of a [`Kind::Pipe`] frame: its sender knows that the collective has overflowed.
pub const OVERFLOWED: u64 = 1 << 63;

/// The fixed part of a frame. Links carry it without looking inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The kind in the low byte, and a sequence number above it.
    tag: u64,
    /// The id of a group or a channel.
    pub context: u64,
    /// An offset, a length or an amount, as the kind says.
    pub value: u64,
}

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub enum Kind {
    /// A collective's bytes, at offset `value` of its pipe.
    Pipe,
    /// The receiver has taken `value` bytes from a pipe.
    Taken,
    /// The start of a message of `value` bytes, paid for from the sender's credit.
    Eager,
    /// More of such a message, at offset `value`.
    More,
    /// Announces a message of `value` bytes. The payload may say where to read its first part.
    RequestToSend,
    /// The announced message may be sent.
    ClearToSend,
    /// Part of a message that was cleared, at offset `value`.
    Data,
    /// The receiver has read the message from the sender's memory, up to offset `value`.
    Read,
    /// The sender still held that memory after the last read. The payload is its checksums, if any.
    Confirm,
    /// The sender gave the message up. If `value` is 1, it can send it again, and wants to know.
    Abort,
    /// The sender's credit grows by `value`.
    Credit,
    /// The payload is a message of the engine. If `value` is 1, the frame is a fence.
    Control,
    /// Confirms the reads so far, and says where to read the part from offset `value` on.
    NextPart,
    /// Answers an `Abort`. If `value` is 1, a receive has begun on the message, and needs it whole.
    Aborted,
    /// Between the two ends of a link that outlives its connections. The context says which note it is.
    Resume,
}

impl Header {
    /// `sequence` numbers a group's collectives, or the messages to one peer.
    #[inline]
    pub fn new(kind: Kind, context: u64, sequence: u64, value: u64) -> Self {
        Self { tag: sequence << 8 | kind as u64, context, value }
    }

    /// `None` if the frame is malformed.
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::from_integer(self.tag as u8)
    }

    /// The collective or the message that it belongs to.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.tag >> 8
    }

    /// Where the payload starts in its message or pipe.
    #[inline]
    pub fn offset(&self) -> u64 {
        match self.kind() {
            Some(Kind::Pipe) => self.value & !OVERFLOWED,
            Some(Kind::More | Kind::Data) => self.value,
            _ => 0,
        }
    }

    /// The header for what follows the first `len` bytes of this frame's payload.
    pub fn after(self, len: usize) -> Self {
        match self.kind() {
            _ if len == 0 => self,
            Some(Kind::Eager) => Self::new(Kind::More, self.context, self.sequence(), len as u64),
            _ => Self { value: self.value.wrapping_add(len as u64), ..self },
        }
    }

    /// Whether a link may deliver this frame later than frames sent after it.
    ///
    /// This lets a link stripe bulk data, or give it streams of its own. Other frames keep their
    /// order, and a [fence](Self::is_fence) overtakes nothing.
    pub fn may_be_overtaken(&self) -> bool {
        matches!(self.kind(), Some(Kind::Pipe | Kind::Data))
    }

    /// Whether every frame sent earlier must be delivered before this one.
    pub fn is_fence(&self) -> bool {
        self.kind() == Some(Kind::Control) && self.value != 0
    }
}
