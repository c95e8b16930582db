//! Exchanges in which a rank has parts for few of the others, and touches nothing of the rest.

use bytemuck::Pod;
use rankwire_core::group::DEFAULT_WINDOW;

use crate::{Algorithm, Collective, Flow, Outcome, select::Task};

/// What goes to each neighbour before the rank turns to receiving.
const CHUNK: usize = DEFAULT_WINDOW / 8;

impl Collective {
    /// Sends each of `parts` to its rank, and returns those for this one. Both are in order of rank.
    pub async fn sparse<T: Pod + Send>(
        &mut self,
        parts: &[(usize, &[u8])],
    ) -> Outcome<Vec<(usize, Vec<T>)>> {
        let mut received = Vec::new();
        for (from, len) in self.discover(parts).await? {
            received.push((from, self.allocate::<T>(len)?));
        }
        let incoming =
            received.iter_mut().map(|(from, part)| (*from, bytemuck::cast_slice_mut(part)));
        self.exchange_parts(parts.to_vec(), incoming.collect()).await?;
        Ok(received)
    }

    /// The ranks that have a part for this one, with its length. This includes the preflight.
    async fn discover(&mut self, parts: &[(usize, &[u8])]) -> Outcome<Vec<(usize, usize)>> {
        let (rank, size) = self.place();
        if self.select(Task::Discover, 0, None) == Algorithm::Pairwise {
            let lens = parts.iter().map(|(to, part)| (*to, part.len()));
            // Hoefler's NBX: a rank joins the barrier only once its neighbours know of it.
            self.call.announce(lens.clone().filter(|(to, _)| *to != rank)).await?;
            self.barrier().await?;
            let mut heard = self.call.announced()?;
            heard.extend(lens.filter(|(to, _)| *to == rank));
            heard.sort_unstable();
            return Ok(heard);
        }
        let (mut told, mut heard) = (vec![usize::MAX; size], vec![0usize; size]);
        parts.iter().for_each(|(to, part)| told[*to] = part.len());
        let incoming = bytemuck::cast_slice_mut(&mut heard);
        self.on_host(Flow::Alltoall, Some(bytemuck::cast_slice(&told)), incoming).await?;
        Ok(heard.into_iter().enumerate().filter(|&(_, len)| len != usize::MAX).collect())
    }

    /// Moves parts whose lengths both their ends know. There is at most one each way for a pair of ranks.
    pub async fn exchange_parts(
        &mut self,
        mut outgoing: Vec<(usize, &[u8])>,
        mut incoming: Vec<(usize, &mut [u8])>,
    ) -> Outcome {
        let rank = self.call.rank();
        let mut own =
            outgoing.extract_if(.., |(to, _)| *to == rank).next().map_or(&[][..], |it| it.1);
        self.call.set_max_in_flight(DEFAULT_WINDOW);
        while !outgoing.is_empty() || !incoming.is_empty() {
            for (to, rest) in &mut outgoing {
                self.call
                    .send(*to, rest.split_off(..CHUNK.min(rest.len())).unwrap_or_default())
                    .await?;
            }
            for (from, rest) in &mut incoming {
                let run = rest.split_off_mut(..CHUNK.min(rest.len())).unwrap_or_default();
                if *from == rank {
                    run.copy_from_slice(own.split_off(..run.len()).unwrap_or_default());
                    self.call.pause(run.len()).await;
                } else {
                    self.call.receive(*from, run).await?;
                }
            }
            outgoing.retain(|(_, rest)| !rest.is_empty());
            incoming.retain(|(_, rest)| !rest.is_empty());
        }
        Ok(())
    }
}
