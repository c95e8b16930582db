//! Moving a slice between each pair of ranks that has one to move. Both ends know its length.

use std::mem;

use rankwire_transport_api::copy::FillFrom;

use super::memory::{Slice, SliceMut};
use crate::{Algorithm, Collective, Outcome, plan::Pace, split};

impl Collective {
    /// Sends `outgoing[peer]` and fills `incoming[peer]`, for every rank.
    pub(crate) async fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [&mut [u8]],
        algorithm: Algorithm,
    ) -> Outcome {
        let (rank, size) = self.place();
        let mut own = mem::take(&mut incoming[rank]);
        let mut copied = 0;
        let mut copy_own = |len: usize| {
            let run = own.split_off_mut(..len.min(own.len())).unwrap_or_default();
            run.fill_from(&outgoing[rank][copied..][..run.len()]);
            copied += run.len();
        };
        if algorithm == Algorithm::Direct {
            copy_own(usize::MAX);
            let outgoing: Vec<_> = outgoing.iter().map(|bytes| Slice::Host(bytes)).collect();
            let mut incoming: Vec<_> =
                incoming.iter_mut().map(|bytes| SliceMut::Host(bytes)).collect();
            if self.exchange_direct(&outgoing, &mut incoming, None).await? {
                return Ok(());
            }
        }
        debug_assert!(matches!(algorithm, Algorithm::Direct | Algorithm::Pairwise));
        let Pace { chunk, depth, window } = self.plan.pace(1, size - 1, 1);
        self.call.set_max_in_flight(window);
        let chunk_of = |len, index| split::chunk(&(0..len), chunk, index);

        // Every peer gets a head start, so that short slices all travel at once.
        for to in self.others() {
            self.call.send(to, &outgoing[to][..outgoing[to].len().min(depth * chunk)]).await?;
        }
        // This rank's own slice is copied while its peers are busy, and while that chunk is in the cache.
        copy_own(depth * chunk);
        for to in self.others() {
            let from = (2 * rank + size - to) % size;
            let (sent, received) = (outgoing[to], &mut *incoming[from]);
            for index in 0..sent.len().max(received.len()).div_ceil(chunk) {
                self.call.send(to, &sent[chunk_of(sent.len(), index + depth)]).await?;
                copy_own(chunk);
                let run = chunk_of(received.len(), index);
                self.call.receive(from, &mut received[run]).await?;
            }
        }
        copy_own(usize::MAX);
        Ok(())
    }
}
