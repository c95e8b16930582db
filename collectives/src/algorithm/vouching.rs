//! Accounting for reads of a peer's memory, which pass through no link that could count or check them.

use rankwire_core::{group::Call, verified::checksum};

use crate::{Collective, Outcome};

/// The offset, the length and the sum of a run that was read.
type Run = [u64; 3];

/// What this rank has read from each peer since it last [vouched](Collective::vouch).
pub(super) struct Reads {
    pub verify: bool,
    by_peer: Vec<(usize, Vec<Run>)>,
}

impl Reads {
    pub fn new(call: &Call) -> Self {
        Self {
            verify: call.group().engine().roster().verify,
            by_peer: vec![Default::default(); call.size()],
        }
    }

    pub fn count(&mut self, peer: usize, len: usize) {
        self.by_peer[peer].0 += len;
    }

    /// Notes that `copy` now holds what lies at `offset` in the peer's loan.
    pub fn note(&mut self, peer: usize, offset: usize, copy: &[u8]) {
        self.count(peer, copy.len());
        if self.verify {
            self.by_peer[peer].1.push([offset as u64, copy.len() as u64, checksum(copy)]);
        }
    }
}

impl Collective {
    /// Under `RANKWIRE_VERIFY`, has each peer check the sums of what was read from it, and checks theirs.
    ///
    /// A rank that finds a bad one never confirms its loans, so no rank returns what was made of it.
    pub(super) async fn vouch<'a>(
        &mut self,
        lent: impl Fn(usize) -> &'a [u8],
        reads: &mut Reads,
    ) -> Outcome {
        let (rank, size) = self.place();
        for to in self.others() {
            let (len, ours) = std::mem::take(&mut reads.by_peer[to]);
            self.call.count_read(to, len);
            if !reads.verify {
                continue;
            }
            let (from, mut count) = ((2 * rank + size - to) % size, 0usize);
            self.call.send(to, bytemuck::bytes_of(&ours.len())).await?;
            self.call.receive(from, bytemuck::bytes_of_mut(&mut count)).await?;
            // One at a time in each direction, so that no window can fill.
            for index in 0..ours.len().max(count) {
                if let Some(run) = ours.get(index) {
                    self.call.send(to, bytemuck::bytes_of(run)).await?;
                }
                if index < count {
                    let mut run = Run::default();
                    self.call.receive(from, bytemuck::bytes_of_mut(&mut run)).await?;
                    let (offset, len, sum) = (run[0] as usize, run[1] as usize, run[2]);
                    if lent(from).get(offset..offset.saturating_add(len)).map(checksum) != Some(sum)
                    {
                        return Err(self.call.misread_by(from, offset));
                    }
                }
            }
        }
        Ok(())
    }
}
