//! The collectives whose blocks differ in length. The lengths go first, with the preflight.

use bytemuck::Pod;
use rankwire_base::error::ErrorKind;
use rankwire_transport_api::copy::FillFrom;

use crate::{Algorithm, Collective, Flow, Outcome, inline::Blocks, scratch::Scratch, select::Task};

/// Where each block starts if they follow each other, and where the last ends.
fn starts(lens: &[usize]) -> Vec<usize> {
    let ends = lens.iter().scan(0usize, |end, &len| {
        *end = end.saturating_add(len);
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

fn as_bytes<T: Pod>(blocks: &mut [Vec<T>]) -> Vec<&mut [u8]> {
    blocks.iter_mut().map(|block| bytemuck::cast_slice_mut(block)).collect()
}

impl Collective {
    /// Leaves every rank's `own` words in every rank's `all`.
    pub async fn allgather<T: Pod>(&mut self, own: &[T], all: &mut [T]) -> Outcome {
        let (own, all) = (bytemuck::cast_slice(own), bytemuck::cast_slice_mut(all));
        self.on_host(Flow::Allgather, Some(own), all).await
    }

    pub(crate) fn allocate<T: Pod>(&self, len: usize) -> Outcome<Vec<T>> {
        bytemuck::try_zeroed_vec(len / size_of::<T>()).map_err(|()| {
            let group = self.call.group();
            let message = format!(
                "{} cannot allocate {len} bytes for the result",
                group.describe(group.rank())
            );
            group.cause(ErrorKind::InvalidArgument, group.rank(), message).into()
        })
    }

    fn allocate_each<T: Pod>(&self, lens: impl IntoIterator<Item = usize>) -> Outcome<Vec<Vec<T>>> {
        lens.into_iter().map(|len| self.allocate(len)).collect()
    }

    /// Every rank's block on every rank, or with a `root`, on that rank alone.
    pub async fn gather_uneven<T: Pod + Send>(
        &mut self,
        own: &[u8],
        root: Option<usize>,
    ) -> Outcome<Option<Vec<Vec<T>>>> {
        let (rank, size) = self.place();
        self.description.root = root.unwrap_or(0) as u16;
        let mut lens = vec![0usize; size];
        self.allgather(&[own.len()], &mut lens).await?;
        let (starts, keeps) = (starts(&lens), root.is_none_or(|root| root == rank));

        if self.piggybacks(Task::Allgather, starts[size], None) {
            let mut all = Scratch::new(starts[size]);
            all[starts[rank]..starts[rank + 1]].fill_from(own);
            self.preflight(&mut Blocks { bytes: &mut all, start: |rank| starts[rank] }).await?;
            let blocks =
                starts.windows(2).map(|ends| bytemuck::pod_collect_to_vec(&all[ends[0]..ends[1]]));
            return Ok(keeps.then(|| blocks.collect()));
        }
        let longest = lens.iter().copied().max().unwrap_or(0);
        let mut blocks = self.allocate_each(lens.into_iter().filter(|_| keeps))?;
        let flow = root.map_or(Flow::Allgather, Flow::Gather);
        self.move_blocks(flow, vec![own], as_bytes(&mut blocks), longest).await?;
        Ok(keeps.then_some(blocks))
    }

    /// This rank's one of the root's `blocks`. The other ranks have none.
    pub async fn scatter_uneven<T: Pod + Send>(
        &mut self,
        blocks: &[&[u8]],
        root: usize,
    ) -> Outcome<Vec<T>> {
        let (rank, size) = self.place();
        let mut lens: Vec<_> = blocks.iter().map(|block| block.len()).collect();
        lens.resize(size, 0);
        self.on_host(Flow::Broadcast(root), None, bytemuck::cast_slice_mut(&mut lens)).await?;
        let starts = starts(&lens);
        if self.piggybacks(Task::Scatter, starts[size], None) {
            let mut all = blocks.concat();
            all.resize(starts[size], 0);
            self.in_preflight(Flow::Broadcast(root), None, &mut all).await?;
            return Ok(bytemuck::pod_collect_to_vec(&all[starts[rank]..starts[rank + 1]]));
        }
        let mut own = self.allocate(lens[rank])?;
        let (output, longest) =
            (bytemuck::cast_slice_mut(&mut own), lens.into_iter().max().unwrap_or(0));
        self.move_blocks(Flow::Scatter(root), blocks.to_vec(), vec![output], longest).await?;
        Ok(own)
    }

    /// The root's `bytes`, whose length the others do not know.
    pub async fn broadcast_uneven(&mut self, mut bytes: Vec<u8>, root: usize) -> Outcome<Vec<u8>> {
        let mut len = bytes.len();
        self.on_host(Flow::Broadcast(root), None, bytemuck::bytes_of_mut(&mut len)).await?;
        if self.call.rank() != root {
            bytes = self.allocate(len)?;
        }
        match self.piggybacks(Task::Broadcast, len, None) {
            true => self.in_preflight(Flow::Broadcast(root), None, &mut bytes).await?,
            false => self.broadcast(&mut bytes, root).await?,
        }
        Ok(bytes)
    }

    /// The block that each rank has for this one.
    pub async fn alltoall_uneven<T: Pod + Send>(
        &mut self,
        blocks: &[&[u8]],
    ) -> Outcome<Vec<Vec<T>>> {
        const LEN: usize = size_of::<usize>();
        let size = self.call.size();
        let sent: Vec<_> = blocks.iter().map(|block| block.len()).collect();
        let longest = self.greatest(sent.iter().copied().max().unwrap_or(0) as u64).await? as usize;

        // Short blocks travel padded, each behind its length.
        let slot = longest.saturating_add(LEN);
        let algorithm = self.select(Task::Alltoall, slot.saturating_mul(size), None);
        if algorithm == Algorithm::Bruck {
            let mut slots = vec![0; slot * size];
            for (slot, block) in slots.chunks_mut(slot).zip(blocks) {
                slot[..LEN].fill_from(&block.len().to_ne_bytes());
                slot[LEN..][..block.len()].fill_from(block);
            }
            self.alltoall_bruck(&mut slots).await?;
            let len = |slot: &[u8]| longest.min(bytemuck::pod_read_unaligned(&slot[..LEN]));
            return Ok(slots
                .chunks(slot)
                .map(|slot| bytemuck::pod_collect_to_vec(&slot[LEN..][..len(slot)]))
                .collect());
        }
        let mut lens = vec![0usize; size];
        self.alltoall(bytemuck::cast_slice(&sent), bytemuck::cast_slice_mut(&mut lens)).await?;
        let mut received = self.allocate_each(lens)?;
        self.exchange(blocks, &mut as_bytes(&mut received), algorithm).await?;
        Ok(received)
    }
}
