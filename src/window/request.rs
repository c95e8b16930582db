//! What one rank asks of another's progress thread.

use rankwire_collectives::kernel::{ElementType, Operator};

use super::storage::{Fold, Update};

/// The name of the service, in the window's own group.
pub(super) const SERVICE: &str = "window";
/// The most payload in a request or a reply. It holds whole elements of every number type.
pub(super) const CHUNK: usize = 128 << 10;
pub(super) const HEADER: usize = size_of::<Words>();
/// A reply starts with its request's tag.
pub(super) const TAG: usize = size_of::<u64>();

type Words = [u64; 4];

/// Offsets and lengths are in bytes. A rank's requests are served in order.
#[derive(Clone, Copy)]
pub(super) enum Request {
    /// Writes the payload, or folds it in, with no reply.
    Write { offset: usize, fold: Option<Fold> },
    /// Changes one element by the payload, and replies with what it was.
    Update { offset: usize, update: Update },
    /// Replies with the bytes.
    Get { offset: usize, len: usize },
    /// Replies with a key, by which the asker can reach the window in place.
    Expose,
    /// Revokes that key, and then replies.
    Revoke,
    /// Replies, which shows that the earlier requests have taken effect.
    Flush,
}

impl Request {
    pub fn encode(self, tag: u64) -> [u8; HEADER] {
        let word = |fold: Fold| (fold.operator as usize) << 8 | fold.element as usize;
        let (kind, offset, detail) = match self {
            Self::Write { offset, fold: None } => (0, offset, 0),
            Self::Write { offset, fold: Some(fold) } => (1, offset, word(fold)),
            Self::Get { offset, len } => (2, offset, len),
            Self::Expose => (3, 0, 0),
            Self::Revoke => (4, 0, 0),
            Self::Flush => (5, 0, 0),
            Self::Update { offset, update: Update::Fold(fold) } => (6, offset, word(fold)),
            Self::Update { offset, update: Update::CompareExchange } => (7, offset, 0),
        };
        bytemuck::cast::<Words, _>([tag, kind, offset as u64, detail as u64])
    }

    /// The tag, the request and its payload.
    pub fn decode(message: &[u8]) -> Option<(u64, Self, &[u8])> {
        let (header, payload) = message.split_first_chunk::<HEADER>()?;
        let [tag, kind, offset, detail]: Words = bytemuck::cast(*header);
        let (offset, detail) = (usize::try_from(offset).ok()?, usize::try_from(detail).ok()?);
        let fold = || {
            let operator = Operator::ALL.get(detail >> 8)?;
            let element = *ElementType::ALL.get(detail & 0xff)?;
            Some(Fold { operator: operator.wrapping(element), element })
        };
        let request = match kind {
            0 => Self::Write { offset, fold: None },
            1 => Self::Write { offset, fold: Some(fold()?) },
            2 if detail <= CHUNK => Self::Get { offset, len: detail },
            3 => Self::Expose,
            4 => Self::Revoke,
            5 => Self::Flush,
            6 => Self::Update { offset, update: Update::Fold(fold()?) },
            7 => Self::Update { offset, update: Update::CompareExchange },
            _ => return None,
        };
        Some((tag, request, payload))
    }
}
