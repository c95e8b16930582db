//! Opening the other ranks' memory, and finding out afterwards whether the reads count.

use rankwire_core::{frame::Loan, link::PeerMemory};

use crate::{
    Collective, Outcome, Reduction,
    cargo::{Nothing, Total},
    kernel::{ElementType, Operator},
};

/// By rank. `None` where nothing is needed, or nothing could be opened.
pub(super) type Borrowed = Vec<Option<Box<dyn PeerMemory>>>;

impl Collective {
    /// Lends each peer `lent(peer)`, and opens the `wanted(peer)` bytes that it lends in return.
    pub(super) async fn swap_loans<'a>(
        &mut self,
        lent: impl Fn(usize) -> &'a [u8],
        wanted: impl Fn(usize) -> usize,
    ) -> Outcome<Borrowed> {
        for peer in self.others().filter(|&peer| !lent(peer).is_empty()) {
            let loan = self.call.lend(peer, lent(peer)).await?;
            self.call.send(peer, bytemuck::bytes_of(&loan)).await?;
        }
        let mut borrowed: Borrowed = (0..self.call.size()).map(|_| None).collect();
        for peer in self.others().filter(|&peer| wanted(peer) > 0) {
            let mut loan = Loan::NONE;
            self.call.receive(peer, bytemuck::bytes_of_mut(&mut loan)).await?;
            borrowed[peer] = self.call.borrow(peer, loan, wanted(peer)).ok();
        }
        Ok(borrowed)
    }

    /// The greatest of the ranks' values. It is a barrier too.
    pub(crate) async fn greatest(&mut self, mut value: u64) -> Outcome<u64> {
        let reduction =
            Reduction::builtin(Operator::Max, ElementType::U64).expect("Max applies to integers");
        let rank = self.call.rank();
        self.agree(&mut Total::new(bytemuck::bytes_of_mut(&mut value), reduction, rank)).await?;
        Ok(value)
    }

    /// Waits until every rank has done its reads, and returns whether they all could.
    pub(super) async fn all_could_read(&mut self, could: bool) -> Outcome<bool> {
        Ok(self.greatest((!could).into()).await? == 0)
    }

    /// Shows that every rank still held its memory after all had done reading.
    ///
    /// A future that was dropped or forgotten in between never gets here, and its peers fail or wait.
    pub(crate) async fn confirm_loans(&mut self) -> Outcome {
        self.agree(&mut Nothing).await
    }
}
