//! The rounds in which the ranks compare their descriptions, and small payloads piggyback.
//!
//! The [pattern](crate::doubling) depends on the group's size, placement and settings alone, so ranks that
//! disagree on everything else still meet.
//!
//! A rank whose data is on a device *defers* its inline payload, since it cannot know yet whether that has to
//! visit the host. So does each rank that hears of it. The inline payload then follows in a pass of its own.

use std::ops::Range;

use rankwire_base::error::{Cause, ErrorKind};
use rankwire_transport_api::{BoxFuture, span::Span};

use crate::{
    Collective, Outcome,
    description::{DEFERRED, Description, Identity, PIGGYBACKS},
    doubling::Round,
    inline::{InlinePayload, Nothing},
};

/// The bytes of a type's name that travel.
const NAME: usize = 64;
/// An identity and a name.
const APPENDIX: usize = size_of::<Identity>() + NAME;

/// The rounds whose inline payload has yet to move, and whether this rank's has gone in the first of them.
#[derive(Default)]
struct Owed {
    from: usize,
    has_sent: bool,
}

impl Collective {
    /// Succeeds once every rank is known to have made the same call.
    #[inline]
    pub(crate) async fn preflight(&mut self, payload: &mut impl InlinePayload) -> Outcome {
        self.description.set(PIGGYBACKS, payload.piggybacks());
        if self.description.is_named() || self.description.has(DEFERRED) {
            return self.preflight_at_length(payload, None).await;
        }
        let rank = self.call.rank();
        for (index, Round { partner, sends, receives }) in self.plan.doubling().rounds(rank) {
            if let Some(ranks) = sends {
                let description = bytemuck::bytes_of(&self.description);
                self.call
                    .send_parts(partner, description, payload.outgoing(&ranks, partner))
                    .await?;
            }
            if let Some(ranks) = receives {
                let mut differing = None;
                let accept = |bytes: [u8; size_of::<Description>()]| {
                    let theirs = bytemuck::cast(bytes);
                    differing = (!self.description.merge(theirs)).then_some(theirs);
                    differing.is_none()
                };
                let incoming = payload.incoming(&ranks);
                let absorb = |offset, bytes: Span<'_>| payload.absorb(&ranks, offset, bytes);
                self.call.visit_after(partner, accept, incoming, absorb).await?;
                if let Some(theirs) = differing {
                    return self.preflight_at_length(payload, Some((index, theirs))).await;
                }
            }
        }
        self.call.note_all_have_called();
        Ok(())
    }

    /// The preflight's rare cases. `heard` is the round in which a description came that differs.
    fn preflight_at_length<'a>(
        &'a mut self,
        payload: &'a mut dyn InlinePayload,
        heard: Option<(usize, Description)>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let owed = if self.description.has(DEFERRED) {
                Some(Owed::default())
            } else {
                self.compare(payload, heard).await?
            };
            let Some(Owed { from, has_sent }) = owed else { return Ok(()) };
            self.description.set(DEFERRED, false);
            self.meets_device = true;
            let rank = self.call.rank();
            for (index, round) in self.plan.doubling().rounds(rank).skip(from) {
                if let Some(ranks) = round.sends.filter(|_| index > from || !has_sent) {
                    self.call.send(round.partner, payload.outgoing(&ranks, round.partner)).await?;
                }
                if let Some(ranks) = round.receives {
                    self.take_payload(payload, round.partner, &ranks).await?;
                }
            }
            Ok(())
        })
    }

    /// The preflight of a rank whose data is on a device. Returns whether others have inline payload.
    ///
    /// If so, the next [`preflight`](Self::preflight) moves the inline payload alone.
    pub(crate) async fn preflight_without_payload(&mut self) -> Outcome<bool> {
        self.description.set(DEFERRED, true);
        self.compare(&mut Nothing, None).await?;
        self.description.set(DEFERRED, self.description.has(PIGGYBACKS));
        Ok(self.description.has(PIGGYBACKS))
    }

    /// The rounds, with the identity after each description, and the type's name for a mismatch.
    async fn compare(
        &mut self,
        payload: &mut dyn InlinePayload,
        mut heard: Option<(usize, Description)>,
    ) -> Outcome<Option<Owed>> {
        let (rank, mut owed) = (self.call.rank(), None);
        // The end of a long name tells more than its start.
        let name = &self.type_name.as_bytes()[self.type_name.len().saturating_sub(NAME)..];
        let mut prefix = [b' '; size_of::<Description>() + APPENDIX];
        let appendix = [bytemuck::bytes_of(&self.identity), name].concat();
        prefix[size_of::<Description>()..][..appendix.len()].copy_from_slice(&appendix);
        let prefix_len = prefix.len() - if self.description.is_named() { 0 } else { APPENDIX };
        let first = heard.map_or(0, |(index, _)| index);
        for (index, Round { partner, sends, receives }) in
            self.plan.doubling().rounds(rank).skip(first)
        {
            if let Some(ranks) = sends.filter(|_| heard.is_none()) {
                prefix[..size_of::<Description>()]
                    .copy_from_slice(bytemuck::bytes_of(&self.description));
                let is_deferred = self.description.has(DEFERRED);
                let bytes = if is_deferred { &[] } else { payload.outgoing(&ranks, partner) };
                self.call.send_parts(partner, &prefix[..prefix_len], bytes).await?;
            }
            let Some(ranks) = receives else { continue };
            let mut theirs = self.description;
            match heard.take() {
                Some((_, heard)) => theirs = heard,
                None => self.call.receive(partner, bytemuck::bytes_of_mut(&mut theirs)).await?,
            }
            let (identity, name) = self.receive_appendix(partner, &theirs).await?;
            if !self.description.merge_fully(theirs) || identity != self.identity {
                self.has_other_counts = self.description.has_other_counts(&theirs);
                return Err(self.mismatch(partner, &theirs, identity, &name).into());
            }
            if self.description.has(DEFERRED) {
                owed.get_or_insert(Owed { from: index, has_sent: true });
            } else {
                self.take_payload(payload, partner, &ranks).await?;
            }
        }
        self.call.note_all_have_called();
        Ok(owed)
    }

    async fn take_payload(
        &mut self,
        payload: &mut dyn InlinePayload,
        partner: usize,
        ranks: &Range<usize>,
    ) -> Outcome {
        let (len, element) = payload.incoming(ranks);
        self.call
            .visit(partner, len, element, |offset, bytes| payload.absorb(ranks, offset, bytes))
            .await
    }

    async fn receive_appendix(
        &mut self,
        partner: usize,
        theirs: &Description,
    ) -> Outcome<(Identity, [u8; NAME])> {
        let (mut identity, mut name) = (Identity::default(), [b' '; NAME]);
        if theirs.is_named() {
            self.call.receive(partner, bytemuck::bytes_of_mut(&mut identity)).await?;
            self.call.receive(partner, &mut name).await?;
        }
        Ok((identity, name))
    }

    #[cold]
    fn mismatch(
        &self,
        partner: usize,
        theirs: &Description,
        identity: Identity,
        their_type: &[u8],
    ) -> Cause {
        let their_type = String::from_utf8_lossy(their_type);
        let names = [self.type_name, their_type.trim_end()];
        let (what, [our_value, their_value]) =
            self.description.difference(theirs, [self.identity, identity], names);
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
        group.cause(ErrorKind::Mismatch, partner.max(group.rank()), message)
    }
}
