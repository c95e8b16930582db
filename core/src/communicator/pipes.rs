//! A pipe is the stream of bytes that one rank sends another during one collective.
//!
//! What waits here is bounded however late the receiver is. Within a collective, the sender may run
//! a window ahead of what the receiver has taken. Beyond its oldest collective, it sends only so
//! much for those that the receiver is not known to have called.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter,
    ops::Range,
    sync::atomic::Ordering::Relaxed,
};

use rankwire_base::error::Cause;

use super::{Communicator, Contact, State};
use crate::{
    attempt::{Attempt, Step},
    matching::{credit::cost, message::Fragment},
    protocol::Control,
};

/// What came for a pipe while its collective was not being polled.
#[derive(Default)]
pub(crate) struct Pipe {
    /// In order of offset.
    fragments: VecDeque<Fragment>,
    /// How much of the opposite pipe the peer has taken.
    pub taken: u64,
    /// Whether a frame has said that the collective has overflowed.
    has_overflowed: bool,
    /// The length that the peer has announced.
    announced: Option<usize>,
}

/// The memory of pipes that have ended. There is never more than was once in use.
#[derive(Default)]
pub(super) struct Spare {
    bytes: Vec<Vec<u8>>,
    queues: Vec<VecDeque<Fragment>>,
}

impl State {
    fn pipe(&mut self, sequence: u64, peer: usize) -> &mut Pipe {
        let new =
            || Pipe { fragments: self.spare.queues.pop().unwrap_or_default(), ..Pipe::default() };
        self.pipes.entry((sequence, peer)).or_insert_with(new)
    }
}

impl Pipe {
    pub fn has_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }

    /// Whether the byte at this offset has come.
    pub fn has(&self, offset: u64) -> bool {
        self.fragments.front().is_some_and(|fragment| fragment.offset <= offset)
    }
}

/// How far this rank's collectives are ahead of one contact's.
#[derive(Default)]
pub(super) struct RunAhead {
    /// The contact has called those before this one.
    called: u64,
    /// What was sent for later ones, and its sum.
    sent: BTreeMap<u64, usize>,
    total: usize,
    /// Those that wait to send, and the one that the contact was asked about.
    held: BTreeSet<u64>,
    asked: Option<u64>,
}

impl RunAhead {
    /// Returns how many collectives no longer count.
    fn advance(&mut self, called: u64) -> usize {
        self.called = self.called.max(called);
        self.sent.extract_if(..self.called, |_, _| true).map(|(_, len)| self.total -= len).count()
    }
}

impl Communicator {
    #[inline]
    pub fn has_unexpected_fragments(&self) -> bool {
        self.unexpected_fragments.load(Relaxed) > 0
    }

    fn expects(state: &mut State, sequence: u64) -> bool {
        state.failure(sequence).is_none()
            && (sequence >= state.next_sequence || state.calls.get(sequence).is_some())
    }

    /// Wakes a collective whose frame is in a link. `None` if that frame is not wanted any more, and
    /// otherwise whether it was parked.
    pub fn announce(&self, sequence: u64) -> Option<bool> {
        self.with(|state| {
            state.wake_call(sequence);
            Self::expects(state, sequence).then_some(!state.woken.is_empty())
        })
    }

    /// Keeps a fragment for its collective. Returns whether that was parked.
    pub fn store_fragment(
        &self,
        sequence: u64,
        peer: usize,
        fragment: Fragment,
        has_overflowed: bool,
    ) -> bool {
        self.with(|state| {
            if Self::expects(state, sequence) {
                let pipe = state.pipe(sequence, peer);
                pipe.has_overflowed |= has_overflowed;
                let index = pipe.fragments.partition_point(|it| it.offset < fragment.offset);
                pipe.fragments.insert(index, fragment);
                self.unexpected_fragments.fetch_add(1, Relaxed);
                state.wake_call(sequence);
            }
            !state.woken.is_empty()
        })
    }

    /// The fragment that holds the byte at `offset`, and whether the collective has overflowed.
    pub fn take_fragment(
        &self,
        sequence: u64,
        peer: usize,
        offset: u64,
    ) -> Option<(Fragment, bool)> {
        self.with(|state| {
            let pipe = state.pipes.get_mut(&(sequence, peer)).filter(|pipe| pipe.has(offset))?;
            self.unexpected_fragments.fetch_sub(1, Relaxed);
            Some((pipe.fragments.pop_front()?, pipe.has_overflowed))
        })
    }

    pub(super) fn drop_pipes(&self, state: &mut State, sequences: Range<u64>) {
        let pipes = state.pipes.extract_if((sequences.start, 0)..(sequences.end, 0), |_, _| true);
        for (_, Pipe { mut fragments, .. }) in pipes {
            self.unexpected_fragments.fetch_sub(fragments.drain(..).len(), Relaxed);
            state.spare.queues.extend(self.keeps_buffers.load(Relaxed).then_some(fragments));
        }
    }

    pub fn keep_buffers(&self) {
        self.keeps_buffers.store(true, Relaxed);
    }

    /// Memory for a fragment.
    pub fn spare_bytes(&self) -> Vec<u8> {
        let spare =
            self.keeps_buffers.load(Relaxed).then(|| self.with(|state| state.spare.bytes.pop()));
        spare.flatten().unwrap_or_default()
    }

    pub fn recycle(&self, mut bytes: Vec<u8>) {
        if self.keeps_buffers.load(Relaxed) {
            bytes.clear();
            self.with(|state| state.spare.bytes.push(bytes));
        }
    }

    pub fn on_announce(&self, peer: usize, sequence: u64, len: usize) {
        self.with(|state| {
            if Self::expects(state, sequence) {
                state.pipe(sequence, peer).announced = Some(len);
            }
        });
    }

    /// Each peer that has announced a length. A break throws those away, so it is an error.
    pub fn announced(&self, sequence: u64) -> Result<Vec<(usize, usize)>, Cause> {
        self.try_with(|state| {
            state.failure(sequence).cloned().map_or(Ok(()), Err)?;
            let pipes = state.pipes.range((sequence, 0)..(sequence + 1, 0));
            Ok(pipes.filter_map(|(&(_, peer), pipe)| Some((peer, pipe.announced?))).collect())
        })
    }

    /// Returns whether the collective was parked.
    pub fn on_taken(&self, sequence: u64, peer: usize, taken: u64) -> bool {
        self.with(|state| {
            if let Some(call) = state.calls.get(sequence) {
                call.activity.idle_beats = 0;
                state.pipe(sequence, peer).taken = taken;
                state.wake_call(sequence);
            }
            !state.woken.is_empty()
        })
    }

    pub fn taken(&self, sequence: u64, peer: usize) -> u64 {
        self.with(|state| state.pipes.get(&(sequence, peer)).map_or(0, |pipe| pipe.taken))
    }

    /// Has a collective wait on `peer`, unless it `can_go_on` by now or the wait can never end.
    pub fn block(
        &self,
        sequence: u64,
        (peer, position): (usize, u64),
        attempt: &Attempt<'_>,
        can_go_on: impl FnOnce(&Pipe) -> bool,
    ) -> Result<Step<()>, Cause> {
        self.try_with(|state| {
            if let Some(call) = state.calls.get(sequence) {
                attempt.register(&mut call.waker);
                if call.blocked_on.replace((peer, position)) != Some((peer, position)) {
                    call.activity.idle_beats = 0;
                }
            }
            if state.pipes.get(&(sequence, peer)).is_some_and(can_go_on)
                && state.failure(sequence).is_none()
            {
                return Ok(Step::Moved);
            }
            if let Some(cause) = state.failure(sequence).cloned().or_else(|| self.peers.gone(peer))
            {
                return Err(cause);
            }
            if state.has_left(peer, sequence) {
                let what = "closed the group without making this call. \
                            Every rank must make the same collective calls";
                return Err(self.peers.closed_by(peer, what));
            }
            Ok(Step::Blocked)
        })
    }

    /// Whether a collective may send its first `len` bytes to `peer`, which may not have called it.
    pub fn admit(&self, sequence: u64, peer: usize, len: usize, attempt: &Attempt<'_>) -> bool {
        self.with(|state| {
            // A rank hears from logarithmically many before it has sent anything itself.
            let limit =
                self.peers.budget.capacity / 8 / (state.members.len().max(1).ilog2() as usize + 1);
            let ahead = &mut state.contacts.entry(peer).or_default().run_ahead;
            ahead.advance(state.settled);
            if sequence >= ahead.called
                && state.calls.first() != Some(sequence)
                && !ahead.sent.contains_key(&sequence)
            {
                if ahead.total + cost(len) > limit {
                    if let Some(call) = state.calls.get(sequence) {
                        attempt.register(&mut call.waker);
                    }
                    ahead.held.insert(sequence);
                    self.ask_about_held(ahead, peer);
                    return false;
                }
                ahead.sent.insert(sequence, cost(len));
                ahead.total += cost(len);
            }
            ahead.held.remove(&sequence);
            true
        })
    }

    fn ask_about_held(&self, ahead: &mut RunAhead, peer: usize) {
        if let Some(&sequence) = ahead.held.first()
            && ahead.asked.is_none_or(|asked| sequence < asked)
        {
            ahead.asked = Some(sequence);
            self.peers.tell(peer, &Control::Await { group: self.context, sequence });
        }
    }

    pub fn on_await(&self, peer: usize, sequence: u64) {
        self.with(|state| {
            state.awaiting.retain(|&(known, _)| known != peer);
            state.awaiting.push((peer, sequence));
            self.answer_awaiting(state);
        });
    }

    pub(super) fn answer_awaiting(&self, state: &mut State) {
        let next = state.next_sequence;
        for (peer, _) in state.awaiting.extract_if(.., |(_, sequence)| *sequence < next) {
            self.peers.tell(peer, &Control::Called { group: self.context, next });
        }
    }

    pub fn on_called(&self, peer: usize, next: u64) {
        self.with(|state| {
            let Some(Contact { run_ahead: ahead, .. }) = state.contacts.get_mut(&peer) else {
                return;
            };
            let freed = ahead.advance(next);
            let mut woken: Vec<_> = ahead.held.extract_if(..next, |_| true).collect();
            woken.extend(iter::from_fn(|| ahead.held.pop_first()).take(freed));
            ahead.asked = None;
            self.ask_about_held(ahead, peer);
            woken.into_iter().for_each(|sequence| state.wake_call(sequence));
        });
    }
}
