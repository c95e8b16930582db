//! Moving a plan's packed elements between neighbours.
//!
//! Each exchange is a call on the plan's own group, in which only neighbours meet. They send each other a header
//! even where no element goes, so that no rank runs further ahead than one exchange.

use std::{ops::Range, sync::Arc};

use bytemuck::Pod;
use rankwire_base::error::Cause;
use rankwire_core::group::{Call, DEFAULT_WINDOW, Outcome};

use super::indices::Indices;
use crate::ErrorKind;

/// What goes to each neighbour before the rank turns to receiving.
const CHUNK: usize = 64 << 10;
/// What a sender is sure to get rid of while its receiver computes.
const UNATTENDED: usize = DEFAULT_WINDOW / 2;

/// The direction, and whether the sender's arguments were refused. It keeps elements aligned in their frame.
type Header = [u8; 8];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Fill,
    Reduce,
}

/// A neighbour, and its ranges of the two packed buffers. This rank may be one.
pub(super) struct Neighbour {
    pub rank: usize,
    pub owned: Range<usize>,
    pub ghosts: Range<usize>,
    /// Where the elements of those ranges lie in the caller's `owned` and `ghosts`.
    pub wanted: Indices,
    pub places: Indices,
    pub steps: Vec<usize>,
}

/// One exchange after another. Its steps may be dropped, and then go on where they stopped.
pub(super) struct Transfer<T> {
    pub call: Call,
    pub neighbours: Arc<[Neighbour]>,
    pub owned: Vec<T>,
    pub ghosts: Vec<T>,
    pub direction: Direction,
    pub is_refused: bool,
    heard: Vec<Header>,
}

impl Neighbour {
    /// The bytes that go to it, and those that come from it.
    #[inline]
    fn bytes<T>(&self, direction: Direction) -> [Range<usize>; 2] {
        let [owned, ghosts] = [&self.owned, &self.ghosts]
            .map(|it| it.start * size_of::<T>()..it.end * size_of::<T>());
        if direction == Direction::Fill { [owned, ghosts] } else { [ghosts, owned] }
    }
}

impl<T: Pod> Transfer<T> {
    pub fn new(call: Call, neighbours: Arc<[Neighbour]>) -> Self {
        let (owned, ghosts) =
            neighbours.last().map_or((0, 0), |last| (last.owned.end, last.ghosts.end));
        Self {
            call,
            owned: bytemuck::zeroed_vec(owned),
            ghosts: bytemuck::zeroed_vec(ghosts),
            direction: Direction::Fill,
            is_refused: false,
            heard: vec![Header::default(); neighbours.len()],
            neighbours,
        }
    }

    fn header(&self) -> Header {
        [self.direction as u8, self.is_refused.into(), 0, 0, 0, 0, 0, 0]
    }

    /// Sends what needs no wait. Returns whether the neighbours can then finish without this rank.
    pub fn try_send(&mut self) -> bool {
        let (header, own, owned) =
            (self.header(), self.call.rank(), bytemuck::cast_slice::<T, u8>(&self.owned));
        self.neighbours.iter().filter(|it| it.rank != own).all(|neighbour| {
            let [sent, received] = neighbour.bytes::<T>(Direction::Fill);
            sent.len().max(received.len()) <= UNATTENDED
                && self.call.try_send_parts(neighbour.rank, &header, &owned[sent])
        })
    }

    /// Sends and receives the rest. Returns a neighbour whose elements are void, since its arguments were refused.
    pub async fn complete(&mut self) -> Outcome<Option<usize>> {
        let (header, own) = (self.header(), self.call.rank());
        let Self { call, neighbours, owned, ghosts, direction, heard, .. } = self;
        let (outgoing, incoming) =
            if *direction == Direction::Fill { (owned, ghosts) } else { (ghosts, owned) };
        let (outgoing, incoming): (&[u8], &mut [u8]) =
            (bytemuck::cast_slice(outgoing), bytemuck::cast_slice_mut(incoming));
        let (mut end, mut longest, mut refused) = (0, 1, None);
        while end < longest {
            end += CHUNK;
            for neighbour in neighbours.iter().filter(|it| it.rank != own) {
                let ([bytes, _], (sent, _)) =
                    (neighbour.bytes::<T>(*direction), call.progress(neighbour.rank));
                let (prefix, start) =
                    (header.get(sent..).unwrap_or_default(), sent.saturating_sub(header.len()));
                longest = longest.max(bytes.len());
                let run = start..end.clamp(start, bytes.len());
                call.send_parts(neighbour.rank, prefix, &outgoing[bytes][run]).await?;
            }
            for (neighbour, heard) in neighbours.iter().zip(&mut *heard) {
                let [from_own, bytes] = neighbour.bytes::<T>(*direction);
                if neighbour.rank == own {
                    if end == CHUNK {
                        incoming[bytes].copy_from_slice(&outgoing[from_own]);
                    }
                    continue;
                }
                let (_, received) = call.progress(neighbour.rank);
                call.receive(neighbour.rank, heard.get_mut(received..).unwrap_or_default()).await?;
                if heard[0] != header[0] {
                    return Err(other_direction(call, neighbour.rank, *direction));
                }
                // In a reduction, it has also thrown this rank's terms away.
                let matters = !bytes.is_empty() || *direction == Direction::Reduce;
                refused = refused.or((heard[1] != 0 && matters).then_some(neighbour.rank));
                let start = received.saturating_sub(header.len());
                longest = longest.max(bytes.len());
                let run = start..end.clamp(start, bytes.len());
                call.receive(neighbour.rank, &mut incoming[bytes][run]).await?;
            }
        }
        Ok(refused)
    }
}

#[cold]
fn other_direction(call: &Call, peer: usize, own: Direction) -> Box<Cause> {
    let group = call.group();
    let [ours, theirs] =
        if own == Direction::Fill { ["fills", "reduces"] } else { ["reduces", "fills"] };
    let message = format!(
        "the ranks disagree on the plan's exchange number {}: {} {ours} the ghosts at {}, and {} {theirs} them",
        call.sequence() + 1,
        group.describe(group.rank()),
        call.site(),
        group.describe(peer)
    );
    group.cause(ErrorKind::Mismatch, peer.max(group.rank()), message).into()
}
