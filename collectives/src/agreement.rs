//! Recursive doubling, in which the ranks compare their descriptions and small payloads ride along.
//!
//! The pattern depends on the group's size alone, so ranks that disagree on everything else still
//! meet. After each round a rank has heard, at first or second hand, from a contiguous run of ranks.
//! That keeps operands in rank order. If the size is no power of two, the first ranks pair up: the
//! odd one of a pair is a guest, which hands its part to its host and later gets the result.
//!
//! A rank whose data is on a device *defers* its cargo, since it cannot know yet whether that has to
//! visit the host. So does each rank that hears of it. The cargo then follows in a pass of its own.

use std::ops::Range;

use rankwire_core::{
    Span,
    error::{Cause, ErrorKind},
    link::BoxFuture,
};

use crate::{Collective, Outcome, cargo::Nothing, description::Description};

/// The bytes of a type's name that travel.
const NAME: usize = 80;

/// One rank's part in one round.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Round {
    pub partner: usize,
    /// The ranks whose parts this rank sends, if it sends.
    pub sends: Option<Range<usize>>,
    /// The ranks whose parts it gets, if it does. A guest gets those of all.
    pub receives: Option<Range<usize>>,
}

/// A payload that travels with the descriptions.
pub(crate) trait Cargo: Send {
    /// Whether the call's payload travels this way.
    #[inline]
    fn rides(&self) -> bool {
        true
    }

    /// What to send for these ranks.
    fn outgoing(&self, ranks: &Range<usize>, partner: usize) -> &[u8];

    /// How many bytes come for these ranks, and the size of the elements among them.
    fn incoming(&self, ranks: &Range<usize>) -> (usize, usize);

    /// Takes in a run of those bytes.
    fn absorb(&mut self, ranks: &Range<usize>, offset: usize, bytes: Span<'_>);
}

/// The rounds whose cargo has yet to move, and whether this rank's has gone in the first of them.
#[derive(Default)]
struct Owed {
    from: usize,
    has_sent: bool,
}

/// The rounds of `rank` in a group of `size`.
#[inline]
pub(crate) fn rounds(rank: usize, size: usize) -> impl Iterator<Item = Round> {
    let levels = size.ilog2();
    let pairs = size - (1 << levels);
    let (is_paired, is_guest) = (rank < 2 * pairs, rank < 2 * pairs && rank % 2 == 1);
    let seat = if is_paired { rank / 2 } else { rank - pairs };
    let first_rank_of = move |seat: usize| seat + seat.min(pairs);
    let doubling = if is_guest { 0 } else { levels };
    let extra = u32::from(is_paired);
    (0..doubling + 2 * extra).map(move |index| {
        if index >= extra && index < extra + doubling {
            let width = 1 << (index - extra);
            let run = |seat: usize| {
                first_rank_of(seat & !(width - 1))..first_rank_of((seat | (width - 1)) + 1)
            };
            return Round {
                partner: first_rank_of(seat ^ width),
                sends: Some(run(seat)),
                receives: Some(run(seat ^ width)),
            };
        }
        let (partner, guest) = (rank ^ 1, rank | 1);
        let ranks = Some(if index == 0 { guest..guest + 1 } else { 0..size });
        if is_guest == (index == 0) {
            Round { partner, sends: ranks, receives: None }
        } else {
            Round { partner, sends: None, receives: ranks }
        }
    })
}

impl Collective {
    /// Succeeds once every rank is known to have made the same call.
    #[inline]
    pub(crate) async fn agree(&mut self, cargo: &mut impl Cargo) -> Outcome {
        self.description.set_rides(cargo.rides());
        if self.description.is_named() || self.description.is_deferred() {
            return self.agree_at_length(cargo, None).await;
        }
        let (rank, size) = self.place();
        for (index, Round { partner, sends, receives }) in rounds(rank, size).enumerate() {
            if let Some(ranks) = sends {
                let description = bytemuck::bytes_of(&self.description);
                self.call.send_parts(partner, description, cargo.outgoing(&ranks, partner)).await?;
            }
            if let Some(ranks) = receives {
                let mut differing = None;
                let accept = |bytes: [u8; size_of::<Description>()]| {
                    let theirs = bytemuck::cast(bytes);
                    differing = (!self.description.merge(theirs)).then_some(theirs);
                    differing.is_none()
                };
                let incoming = cargo.incoming(&ranks);
                self.call
                    .visit_after(partner, accept, incoming, |offset, bytes| {
                        cargo.absorb(&ranks, offset, bytes)
                    })
                    .await?;
                if let Some(theirs) = differing {
                    return self.agree_at_length(cargo, Some((index, theirs))).await;
                }
            }
        }
        Ok(())
    }

    /// The agreement's rare cases. `heard` is the round in which a description came that differs.
    fn agree_at_length<'a>(
        &'a mut self,
        cargo: &'a mut dyn Cargo,
        heard: Option<(usize, Description)>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let owed = if self.description.is_deferred() {
                Some(Owed::default())
            } else {
                self.compare(cargo, heard).await?
            };
            let Some(Owed { from, has_sent }) = owed else { return Ok(()) };
            self.description.set_deferred(false);
            self.meets_device = true;
            let (rank, size) = self.place();
            for (index, round) in rounds(rank, size).enumerate().skip(from) {
                if let Some(ranks) = round.sends.filter(|_| index > from || !has_sent) {
                    self.call.send(round.partner, cargo.outgoing(&ranks, round.partner)).await?;
                }
                if let Some(ranks) = round.receives {
                    self.take_cargo(cargo, round.partner, &ranks).await?;
                }
            }
            Ok(())
        })
    }

    /// The agreement of a rank whose data is on a device. Returns whether others have cargo.
    ///
    /// If so, the next [`agree`](Self::agree) moves the cargo alone.
    pub(crate) async fn agree_without_cargo(&mut self) -> Outcome<bool> {
        self.description.set_deferred(true);
        self.compare(&mut Nothing, None).await?;
        self.description.set_deferred(self.description.rides());
        Ok(self.description.rides())
    }

    /// The rounds, with the type's name after each description so that a mismatch can give both.
    async fn compare(
        &mut self,
        cargo: &mut dyn Cargo,
        mut heard: Option<(usize, Description)>,
    ) -> Outcome<Option<Owed>> {
        let ((rank, size), mut owed) = (self.place(), None);
        // The end of a long name tells more than its start.
        let name = &self.type_name.as_bytes()[self.type_name.len().saturating_sub(NAME)..];
        let mut prefix = [b' '; size_of::<Description>() + NAME];
        prefix[size_of::<Description>()..][..name.len()].copy_from_slice(name);
        let prefix_len = prefix.len() - if self.description.is_named() { 0 } else { NAME };
        let first = heard.map_or(0, |(index, _)| index);
        for (index, Round { partner, sends, receives }) in
            rounds(rank, size).enumerate().skip(first)
        {
            if let Some(ranks) = sends.filter(|_| heard.is_none()) {
                prefix[..size_of::<Description>()]
                    .copy_from_slice(bytemuck::bytes_of(&self.description));
                let is_deferred = self.description.is_deferred();
                let bytes = if is_deferred { &[] } else { cargo.outgoing(&ranks, partner) };
                self.call.send_parts(partner, &prefix[..prefix_len], bytes).await?;
            }
            let Some(ranks) = receives else { continue };
            let mut theirs = self.description;
            match heard.take() {
                Some((_, heard)) => theirs = heard,
                None => self.call.receive(partner, bytemuck::bytes_of_mut(&mut theirs)).await?,
            }
            let name = self.receive_name(partner, &theirs).await?;
            if !self.description.merge_fully(theirs) {
                return Err(self.mismatch(partner, &theirs, &name).into());
            }
            if self.description.is_deferred() {
                owed.get_or_insert(Owed { from: index, has_sent: true });
            } else {
                self.take_cargo(cargo, partner, &ranks).await?;
            }
        }
        Ok(owed)
    }

    async fn take_cargo(
        &mut self,
        cargo: &mut dyn Cargo,
        partner: usize,
        ranks: &Range<usize>,
    ) -> Outcome {
        let (len, element) = cargo.incoming(ranks);
        self.call
            .visit(partner, len, element, |offset, bytes| cargo.absorb(ranks, offset, bytes))
            .await
    }

    async fn receive_name(&mut self, partner: usize, theirs: &Description) -> Outcome<[u8; NAME]> {
        let mut name = [b' '; NAME];
        if theirs.is_named() {
            self.call.receive(partner, &mut name).await?;
        }
        Ok(name)
    }

    #[cold]
    fn mismatch(&self, partner: usize, theirs: &Description, their_type: &[u8]) -> Cause {
        let their_type = String::from_utf8_lossy(their_type);
        let (what, [our_value, their_value]) =
            self.description.difference(theirs, [self.type_name, their_type.trim_end()]);
        let group = self.call.group();
        let message = format!(
            "the ranks disagree on the {what} of the group's collective number {}: {} has {our_value} \
             at {}, and {} has {their_value}. Every rank must make the same calls in the same order",
            self.call.sequence() + 1,
            group.describe(group.rank()),
            self.call.site(),
            group.describe(partner),
        );
        // Neither side is known to be the wrong one. Both name the higher, so that they concur.
        Cause::new(ErrorKind::Mismatch, group.members()[partner.max(group.rank())], message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_hears_of_all_in_order_within_logarithmic_rounds() {
        for size in (1..=70).chain([1000, 1024]) {
            let all: Vec<Vec<_>> = (0..size).map(|rank| rounds(rank, size).collect()).collect();
            for (rank, own) in all.iter().enumerate() {
                assert!(own.len() <= size.ilog2() as usize + 2);
                let mut known = rank..rank + 1;
                for round in own {
                    let mirrored = Round {
                        partner: rank,
                        sends: round.receives.clone(),
                        receives: round.sends.clone(),
                    };
                    assert!(all[round.partner].contains(&mirrored), "{rank} of {size}: {round:?}");
                    assert!(round.sends.as_ref().is_none_or(|sent| *sent == known));
                    if let Some(heard) = round.receives.clone() {
                        assert!(
                            heard == (0..size)
                                || heard.end == known.start
                                || known.end == heard.start
                        );
                        known = known.start.min(heard.start)..known.end.max(heard.end);
                    }
                }
                assert_eq!(known, 0..size);
            }
        }
    }
}
