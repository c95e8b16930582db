//! Which frame may be delivered when. No I/O here.
//!
//! A *loose* frame may be overtaken. Any other must be delivered before all that were sent after it.
//! Each frame says how many of either sort it has to wait for, so it can travel on any lane. The
//! oldest undelivered frame is first in its lane and waits for nothing, so lanes cannot deadlock.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

/// Frames stop overtaking a loose one after about this long. Otherwise heartbeats would pass a lane
/// that is stuck for good, and nobody would notice.
const LONGEST_LEAD: Duration = Duration::from_millis(500);

/// Counts of frames, which wrap.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Counts {
    ordered: u32,
    loose: u32,
}

/// A frame's place among those of its link.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Position {
    before: Counts,
    /// How many of the loose frames before it must be delivered first.
    loose_due: u32,
    is_loose: u32,
}

fn lead(count: u32, other: u32) -> i32 {
    count.wrapping_sub(other).cast_signed()
}

impl Counts {
    pub fn add(&mut self, place: &Position) {
        let count = if place.is_loose != 0 { &mut self.loose } else { &mut self.ordered };
        *count = count.wrapping_add(1);
    }

    /// Whether a frame may follow these delivered ones.
    pub fn admits(&self, place: &Position) -> bool {
        lead(self.ordered, place.before.ordered) >= 0 && lead(self.loose, place.loose_due) >= 0
    }

    /// Lower for older frames, and at most zero for the next in the order of sending.
    pub fn distance_to(&self, place: &Position) -> i32 {
        let total = |counts: &Self| counts.ordered.wrapping_add(counts.loose);
        lead(total(&place.before), total(self))
    }
}

/// The sender's side.
#[derive(Default)]
pub struct Numbering {
    pub sent: Counts,
    loose_due: u32,
    /// A count of loose frames, and a time by which they had been sent.
    overtaken: Option<(u32, Instant)>,
}

impl Numbering {
    /// The place of the next frame. It counts once it is added to [`sent`](Self::sent).
    pub fn place(&mut self, is_loose: bool, is_fence: bool, now: impl Fn() -> Instant) -> Position {
        if is_fence {
            (self.loose_due, self.overtaken) = (self.sent.loose, None);
        } else if !is_loose && self.loose_due != self.sent.loose {
            let now = now();
            let &mut (count, since) = self.overtaken.get_or_insert((self.sent.loose, now));
            if now - since >= LONGEST_LEAD {
                (self.loose_due, self.overtaken) = (count, None);
            }
        }
        Position { before: self.sent, loose_due: self.loose_due, is_loose: is_loose.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loose_frame_is_overtaken_only_for_a_while_and_counts_may_wrap() {
        let (start, mut delivered) =
            (Instant::now(), Counts { ordered: u32::MAX, loose: u32::MAX });
        let mut sender = Numbering { sent: delivered, loose_due: u32::MAX, overtaken: None };
        let mut send = |is_loose, after| {
            let place = sender.place(is_loose, false, || start + after);
            sender.sent.add(&place);
            place
        };
        let stuck = send(true, Duration::ZERO);
        let (early, late) = (send(false, Duration::ZERO), send(false, LONGEST_LEAD));
        assert!(delivered.admits(&early));
        delivered.add(&early);
        assert!(!delivered.admits(&late) && delivered.admits(&stuck));
        delivered.add(&stuck);
        assert!(delivered.admits(&late));
    }
}
