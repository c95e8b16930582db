//! Chunks flow from the root down a chain or a binary tree.

use crate::{Collective, Outcome, split};

impl Collective {
    pub(crate) async fn broadcast_tree(&mut self, bytes: &mut [u8], root: usize) -> Outcome {
        let (rank, size) = self.place();
        let (pace, fan_out) = (self.plan.pace(1, 1, 1), self.plan.fan_out(bytes.len(), size));
        self.call.set_max_in_flight(pace.window);
        let node = (rank + size - root) % size;
        let rank_of = |node: usize| (node + root) % size;
        for run in split::chunks(0..bytes.len(), pace.chunk) {
            if node > 0 {
                self.call.receive(rank_of((node - 1) / fan_out), &mut bytes[run.clone()]).await?;
            }
            for child in node * fan_out + 1..size.min((node + 1) * fan_out + 1) {
                self.call.send(rank_of(child), &bytes[run.clone()]).await?;
            }
        }
        Ok(())
    }
}
