//! The collectives whose blocks differ in length, and that return them.

use bytemuck::Pod;
use rankwire_collectives::Operation;

use super::{Checked, Comm, run};
use crate::{HostData, Result, buffer::is_shared, data::bytes};

/// What `found` holds, or else nothing and the reason for that.
fn or_refusal<T: Default>(found: Result<T, String>) -> (T, Checked) {
    found.map_or_else(|reason| (T::default(), Err(reason)), |it| (it, Ok(())))
}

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
        let (src, checked) = or_refusal(bytes(src));
        let begun = self.begin_on::<B::Element>(Operation::Allgatherv, is_shared(src), checked);
        run!(begun, |collective| collective
            .gather_uneven(src, None)
            .await
            .map(Option::unwrap_or_default))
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
        let (src, checked) = or_refusal(bytes(src));
        let checked = checked.and(self.check_root(root));
        let begun = self.begin_on::<B::Element>(Operation::Gatherv, is_shared(src), checked);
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
            true => or_refusal(self.bytes_of_each(parts)),
            false => (Vec::new(), self.check_root(root)),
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
        let (parts, checked) = or_refusal(self.bytes_of_each(parts));
        run!(self.begin_on::<B::Element>(Operation::Alltoallv, false, checked), |collective| {
            collective.alltoall_uneven(&parts).await
        })
    }

    fn bytes_of_each<'a, B: HostData>(&self, parts: &'a [B]) -> Result<Vec<&'a [u8]>, String> {
        self.check_one_per_rank("parts", parts.len())?;
        parts.iter().map(bytes).collect()
    }

    /// Sends each part to its rank, and returns those that were sent to this one, in order of their senders.
    ///
    /// No rank need know who sends to it. Its time, memory and links grow with the parts that it sends and gets,
    /// and with the logarithm of the group's size. An empty part arrives too, and a rank may send to itself.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let leaving = [world.rank() as f64; 2];
    /// let arrived = world.exchange(&[(0, &leaving[..world.rank()])]).await?;
    /// # if world.rank() == 0 {
    /// assert_eq!(arrived, [(0, vec![]), (1, vec![1.0]), (2, vec![2.0, 2.0])]); // on rank 0
    /// # } Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if a rank is out of range, or has two parts. It is not cancel safe, and has the errors of
    /// [every collective](Comm#collectives).
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn exchange<T: Pod + Send + Sync>(
        &self,
        parts: &[(usize, &[T])],
    ) -> impl Future<Output = Result<Vec<(usize, Vec<T>)>>> + Send {
        let mut parts = Vec::from_iter(
            parts.iter().map(|&(to, part)| (to, bytemuck::cast_slice::<T, u8>(part))),
        );
        parts.sort_by_key(|&(to, _)| to);
        let checked = match (parts.last(), parts.windows(2).find(|pair| pair[0].0 == pair[1].0)) {
            (Some(&(to, _)), _) if to >= self.size() => Err(self.group.out_of_range("rank", to)),
            (_, Some(pair)) => {
                Err(format!("there are two parts for rank {}. Join them into one", pair[0].0))
            }
            _ => Ok(()),
        };
        let begun = self.begin_on::<T>(Operation::Exchange, false, checked);
        run!(begun, |collective| collective.sparse(&parts).await)
    }
}
