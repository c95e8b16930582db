//! The collectives whose blocks differ in length.

use rankwire_collectives::Operation;

use super::{Comm, run};
use crate::{HostData, Result, buffer::is_shared, data::bytes};

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. Each rank may give any lengths, which need no exchanging first.
impl Comm {
    /// Every rank's `src`, in rank order.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn allgatherv<B: HostData + ?Sized>(
        &self,
        src: &B,
    ) -> impl Future<Output = Result<Vec<Vec<B::Element>>>> + Send {
        let src = bytes(src);
        run!(
            self.begin_on::<B::Element>(Operation::Allgatherv, is_shared(src), Ok(())),
            |collective| {
                collective.gather_uneven(src, None).await.map(Option::unwrap_or_default)
            }
        )
    }

    /// On the `root`, every rank's `src` in rank order. `None` on the others.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn gatherv<B: HostData + ?Sized>(
        &self,
        src: &B,
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<Vec<B::Element>>>>> + Send {
        let src = bytes(src);
        let begun =
            self.begin_on::<B::Element>(Operation::Gatherv, is_shared(src), self.check_root(root));
        run!(begun, |collective| collective.gather_uneven(src, Some(root)).await)
    }

    /// This rank's one of the `root`'s `parts`, which has one for each rank. The others' are not read.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scatterv<B: HostData>(
        &self,
        parts: &[B],
        root: usize,
    ) -> impl Future<Output = Result<Vec<B::Element>>> + Send {
        let (parts, checked) = match self.rank() == root {
            true => {
                (parts.iter().map(bytes).collect(), self.check_one_per_rank("parts", parts.len()))
            }
            false => (vec![&[][..]; self.size()], self.check_root(root)),
        };
        let begun = self.begin_on::<B::Element>(Operation::Scatterv, false, checked);
        run!(begun, |collective| collective.scatter_uneven(&parts, root).await)
    }

    /// Sends `parts[r]` to rank `r`, and returns what each rank sent to this one.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn alltoallv<B: HostData>(
        &self,
        parts: &[B],
    ) -> impl Future<Output = Result<Vec<Vec<B::Element>>>> + Send {
        let begun = self.begin_on::<B::Element>(
            Operation::Alltoallv,
            false,
            self.check_one_per_rank("parts", parts.len()),
        );
        let parts: Vec<_> = parts.iter().map(bytes).collect();
        run!(begun, |collective| collective.alltoall_uneven(&parts).await)
    }
}
