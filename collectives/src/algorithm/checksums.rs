//! Accounting for reads of a peer's memory, which pass through no link that could count or check them.

use super::memory::{Memory, Slice};
use crate::{Collective, Outcome};

/// The offset, the length and the sum of a run that was read.
type Run = [u64; 3];

/// What this rank has read from each peer since its reads were last [checked](Collective::check_reads).
pub(super) struct Reads {
    pub verify: bool,
    by_peer: Vec<(usize, Vec<Run>)>,
}

impl Reads {
    pub fn new(collective: &Collective) -> Self {
        let by_peer = vec![Default::default(); collective.call.size()];
        Self { verify: collective.verifies(), by_peer }
    }

    /// Notes that `len` bytes were read from `offset` on, with their `sum` if they are to be checked.
    pub fn note(&mut self, peer: usize, offset: usize, len: usize, sum: Option<u64>) {
        self.by_peer[peer].0 += len;
        self.by_peer[peer].1.extend(sum.map(|sum| [offset as u64, len as u64, sum]));
    }

    /// The same, for what `copy` now holds.
    pub fn note_copy(&mut self, peer: usize, offset: usize, copy: &[u8]) {
        self.note(peer, offset, copy.len(), self.verify.then(|| rankwire_base::checksum(copy)));
    }
}

impl Collective {
    /// Under `RANKWIRE_VERIFY`, has each peer check the sums of what was read from it, and checks theirs.
    ///
    /// A rank that finds a bad one never confirms, so no rank returns what was made of it.
    pub(super) async fn check_reads<'a>(
        &mut self,
        exposed: impl Fn(usize) -> Slice<'a>,
        reads: &mut Reads,
        memory: &mut Memory<'_, '_>,
    ) -> Outcome {
        let (rank, size) = self.place();
        for to in self.others() {
            let (len, ours) = std::mem::take(&mut reads.by_peer[to]);
            self.call.group().count_read(to, len);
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
                    let (start, end) = (run[0] as usize, run[0].saturating_add(run[1]) as usize);
                    let sum = if end <= exposed(from).len() {
                        exposed(from).part(start..end).checksum(memory).await
                    } else {
                        Ok(!run[2])
                    };
                    if self.checked(sum)? != run[2] {
                        return Err(self.call.group().misread_by(from, start, memory.is_some()));
                    }
                }
            }
        }
        Ok(())
    }
}
