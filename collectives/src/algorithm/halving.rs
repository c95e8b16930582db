//! Recursive halving, then doubling: the bytes of a ring in logarithmically many steps.
//!
//! In each round a rank gives its partner one half of what it still works on, and reduces the other.
//! The results then retrace those rounds. The partners are those of a plain doubling, so operands keep
//! rank order. A follower gives its leader everything.

use std::ops::Range;

use rankwire_transport_api::{copy::FillFrom, span::Span};

use crate::{
    Buffers, Collective, Outcome, Reduction, doubling::Doubling, plan::Pace, reduction::Side,
    scratch::Scratch, split,
};

/// One round, in bytes of elements.
struct Cut {
    partner: usize,
    kept: Range<usize>,
    given: Range<usize>,
    /// How many ranks are in what the partner sends.
    added: usize,
}

fn cuts((rank, size): (usize, usize), len: usize, element: usize) -> Vec<Cut> {
    let mut share = 0..len;
    let cuts = Doubling::plain(size).rounds(rank).filter_map(|(_, round)| {
        let is_lower = rank < round.partner;
        let (kept, given) = match (round.sends.is_some(), round.receives.is_some(), is_lower) {
            (true, true, _) => {
                let half = |upper: bool| split::part(&share, element, 2, upper.into());
                (half(!is_lower), half(is_lower))
            }
            (false, true, true) => (0..len, 0..0),
            (true, false, false) => (0..0, 0..len),
            _ => return None,
        };
        share = kept.clone();
        let added = round.receives.map_or(0, |ranks| ranks.len());
        Some(Cut { partner: round.partner, kept, given, added })
    });
    cuts.collect()
}

fn apart(bytes: &mut [u8], ranges: [Range<usize>; 2]) -> [&mut [u8]; 2] {
    bytes.get_disjoint_mut(ranges).expect("the two sides of a cut")
}

impl Collective {
    pub(crate) async fn allreduce_halving(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        // A partner of the next round may be sending while this one lasts.
        let pace = self.plan.pace(reduction.partial_size(), 2, 1);
        self.call.set_max_in_flight(pace.window);
        for stage in split::chunks(0..buffers.output.len(), self.plan.stage(self.element_size)) {
            let cuts = cuts(self.place(), stage.len(), self.element_size);
            let Buffers { input, output } = buffers.part(stage);
            let own = cuts.last().map_or(0..output.len(), |cut| cut.kept.clone());
            if reduction.widens() {
                let mut partials = Scratch::new(reduction.widened(output.len()));
                reduction.widen(&mut partials, input.unwrap_or(output).into());
                self.halve(&cuts, &mut partials, reduction, pace).await?;
                let total = &partials[reduction.widened(own.start)..reduction.widened(own.end)];
                reduction.finish(&mut output[own], Some(total.into()), self.call.size());
            } else {
                input.into_iter().for_each(|input| output.fill_from(input));
                self.halve(&cuts, output, reduction, pace).await?;
                reduction.finish(&mut output[own], None, self.call.size());
            }
            self.double(&cuts, output, pace).await?;
        }
        Ok(())
    }

    async fn halve(
        &mut self,
        cuts: &[Cut],
        partials: &mut [u8],
        reduction: Reduction<'_>,
        pace: Pace,
    ) -> Outcome {
        let widened = |run: &Range<usize>| reduction.widened(run.start)..reduction.widened(run.end);
        let mut held = 1;
        for Cut { partner, kept, given, added } in cuts {
            let [kept, given] = apart(partials, [widened(kept), widened(given)]);
            let side = if *partner < self.call.rank() { Side::Left } else { Side::Right };
            for (sent, received) in turns(given.len(), kept.len(), pace) {
                self.call.send(*partner, &given[sent]).await?;
                let (len, chunk) = (received.len(), &mut kept[received]);
                let add = |offset: usize, bytes: Span<'_>| {
                    let run = &mut chunk[offset..][..bytes.len()];
                    reduction.absorb((run, held), (bytes, *added), side)
                };
                self.call.visit(*partner, len, reduction.partial_size(), add).await?;
            }
            held += added;
        }
        Ok(())
    }

    async fn double(&mut self, cuts: &[Cut], output: &mut [u8], pace: Pace) -> Outcome {
        for Cut { partner, kept, given, .. } in cuts.iter().rev() {
            let [kept, given] = apart(output, [kept.clone(), given.clone()]);
            for (sent, received) in turns(kept.len(), given.len(), pace) {
                self.call.send(*partner, &kept[sent]).await?;
                self.call.receive(*partner, &mut given[received]).await?;
            }
        }
        Ok(())
    }
}

/// What to send and then to receive in each turn of a swap. Sending stays `depth` chunks ahead.
fn turns(
    sent: usize,
    received: usize,
    Pace { chunk, depth, .. }: Pace,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    (0..sent.max(received).div_ceil(chunk)).map(move |index| {
        let ahead = split::chunk(&(0..sent), chunk, index + depth);
        let start = if index == 0 { 0 } else { ahead.start };
        (start..ahead.end, split::chunk(&(0..received), chunk, index))
    })
}
