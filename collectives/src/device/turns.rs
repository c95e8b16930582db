//! The pipeline. In each turn a rank enqueues three chunks' work, talks while that runs, and waits.
//!
//! | turn | chunk `i` |
//! | --- | --- |
//! | `i` | its pieces are offered |
//! | `i + 1` | they are announced, or sent |
//! | `i + 2` | their owners work on them |
//! | `i + 3` | the results are announced, or sent |
//! | `i + 4` | they are collected |
//!
//! A token also says that its sender has done the reads of the turn before, which frees those slots.

use std::{collections::VecDeque, io};

use rankwire_core::group::DEFAULT_WINDOW;

use super::{
    layout::{Item, Kind},
    routes::Access,
    worker::Worker,
};
use crate::{Collective, Outcome};

/// Under `RANKWIRE_VERIFY`: the items that are on their way here, with their checksums.
type Expected = VecDeque<(Item, u64)>;

impl Worker<'_, '_> {
    fn enqueue(&mut self, [offered, worked, collected]: [Option<usize>; 3]) -> io::Result<()> {
        offered.map_or(Ok(()), |index| self.offer(index))?;
        worked.map_or(Ok(()), |index| self.work(index))?;
        collected.map_or(Ok(()), |index| self.collect(index))?;
        self.staging.device.as_mut().map_or(Ok(()), |workspace| workspace.submit())
    }

    async fn finish(&mut self) -> io::Result<()> {
        match &mut self.staging.device {
            Some(workspace) => workspace.finish().await,
            None => Ok(()),
        }
    }
}

impl Collective {
    pub(super) async fn take_turns(&mut self, worker: &mut Worker<'_, '_>) -> Outcome {
        let (layout, mut expected) = (worker.layout, Expected::new());
        self.call.set_window(DEFAULT_WINDOW.max(5 * layout.chunk));
        let has_results = layout.pattern.distinct_results() > 0;
        let chunks = |turn: usize| {
            let behind = |lag| turn.checked_sub(lag).filter(|&index| index < layout.count);
            [behind(0), behind(2), behind(4).filter(|_| has_results)]
        };
        for turn in 0..layout.count + 5 {
            self.checked(worker.enqueue(chunks(turn)))?;
            if let Some(done @ [offered, worked, _]) = turn.checked_sub(1).map(chunks)
                && done != [None; 3]
            {
                let ready = [(Kind::Piece, offered), (Kind::Result, worked)];
                let ready: Vec<_> =
                    ready.into_iter().filter_map(|(kind, index)| Some((kind, index?))).collect();
                self.talk(worker, &ready, &mut expected).await?;
            }
            self.checked(worker.finish().await)?;
            if worker.verify {
                let [_, worked, collected] = chunks(turn);
                self.verify(worker, [worked, collected], &mut expected).await?;
            }
            self.call.pause(if turn < layout.count { layout.chunk } else { 0 }).await;
        }
        Ok(())
    }

    /// Tells of the chunks that became `ready` in the turn before, and hears of the others'.
    async fn talk(
        &mut self,
        worker: &mut Worker<'_, '_>,
        ready: &[(Kind, usize)],
        expected: &mut Expected,
    ) -> Outcome {
        let (layout, rank) = (worker.layout, worker.rank);
        let items = |from, to| {
            let all = ready.iter().map(move |&(kind, index)| Item { kind, from, to, index });
            all.filter(move |&item| !layout.range(item).is_empty())
        };
        if worker.verify {
            for item in items(rank, rank) {
                expected.push_back((item, self.checked(worker.sum_at_source(item).await)?));
            }
        }
        for peer in self.others() {
            let route = worker.routes[peer];
            for item in items(rank, peer) {
                if worker.verify {
                    let sum = self.checked(worker.sum_at_source(item).await)?;
                    self.call.send(peer, &sum.to_le_bytes()).await?;
                }
                if route.outbound == Access::Staged {
                    self.call.send(peer, worker.staging.bytes(layout.staged_out(item))).await?;
                }
            }
            self.call.send(peer, &[0][..route.is_mapped().into()]).await?;
        }
        for peer in self.others() {
            let route = worker.routes[peer];
            for item in items(peer, rank) {
                if worker.verify {
                    let mut sum = [0; 8];
                    self.call.receive(peer, &mut sum).await?;
                    expected.push_back((item, u64::from_le_bytes(sum)));
                }
                match route.ring {
                    Some(_) => self.call.count_read(peer, layout.range(item).len()),
                    None => {
                        self.call
                            .receive(peer, worker.staging.bytes(layout.staged_in(item)))
                            .await?
                    }
                }
            }
            self.call.receive(peer, &mut [0][..route.is_mapped().into()]).await?;
        }
        Ok(())
    }

    /// Checks the pieces and the results of these chunks, which have just reached their ends.
    async fn verify(
        &mut self,
        worker: &mut Worker<'_, '_>,
        [pieces, results]: [Option<usize>; 2],
        expected: &mut Expected,
    ) -> Outcome {
        let is_due = |(item, _): &mut (Item, u64)| {
            Some(item.index) == if item.kind == Kind::Piece { pieces } else { results }
        };
        while let Some((item, sum)) = expected.pop_front_if(is_due) {
            if self.checked(worker.sum_at_destination(item).await)? != sum {
                let (group, offset) = (self.call.group(), worker.layout.range(item).start);
                let (peer, mapped) = (group.members()[item.from], worker.mapped(item).is_some());
                return Err(group.engine().devices().corruption(peer, mapped, offset).into());
            }
        }
        Ok(())
    }
}
