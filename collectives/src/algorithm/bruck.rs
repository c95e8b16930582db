//! Bruck's all-to-all: each block covers its distance in hops of powers of two.

use crate::{Collective, Outcome, scratch::Scratch};

impl Collective {
    /// `blocks` holds one for each rank, and ends with one from each. It must fit in half a window.
    pub(crate) async fn alltoall_bruck(&mut self, blocks: &mut [u8]) -> Outcome {
        let (rank, size) = self.place();
        let len = blocks.len() / size;
        if len == 0 {
            return Ok(());
        }
        // From here on, a block's index is the distance that it has to go, or has come.
        blocks.rotate_left(rank * len);
        let mut packed = Scratch::new(size / 2 * len);
        for hop in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            let hopping = || {
                (0..size)
                    .filter(move |distance| distance & hop != 0)
                    .map(|distance| distance * len..(distance + 1) * len)
            };
            let packed = &mut packed[..hopping().count() * len];
            for (slot, block) in packed.chunks_mut(len).zip(hopping()) {
                slot.copy_from_slice(&blocks[block]);
            }
            self.call.send((rank + hop) % size, packed).await?;
            self.call.receive((rank + size - hop) % size, packed).await?;
            for (slot, block) in packed.chunks(len).zip(hopping()) {
                blocks[block].copy_from_slice(slot);
            }
        }
        let by_distance = Scratch::copy_of(blocks);
        for (distance, block) in by_distance.chunks(len).enumerate() {
            blocks[(rank + size - distance) % size * len..][..len].copy_from_slice(block);
        }
        Ok(())
    }
}
