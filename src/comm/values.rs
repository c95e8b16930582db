//! The collectives on serde types.

use std::panic::{self, AssertUnwindSafe};

use rankwire_codec::{Encoded, Signature};
use rankwire_collectives::{Collective, Element, Operation};
use rankwire_core::group::Outcome;
use serde::{Serialize, de::DeserializeOwned};

use super::{Checked, Comm};
use crate::{
    ErrorKind, Result,
    message::{decode, encode},
};

/// Ends a collective that `received` these values, each with its sender.
///
/// Only decoding shows whether the ranks agree on the type, so all wait until all have decoded.
async fn finish<V: Serialize + DeserializeOwned>(
    mut collective: Collective,
    received: Outcome<Vec<(usize, Vec<u8>)>>,
) -> Result<Vec<V>> {
    let group = collective.call().group().clone();
    let decode = |(from, bytes): &(usize, Vec<u8>)| {
        decode::<V>(&group, bytes).map_err(|reason| {
            let message = format!(
                "the ranks disagree on the type: {} cannot take the value of {} as {}: {reason}",
                group.describe(group.rank()),
                group.describe(*from),
                Signature::of_serde::<V>().description,
            );
            Box::new(group.cause(ErrorKind::Mismatch, *from, message))
        })
    };
    let decode_all = |blocks: &[_]| blocks.iter().map(decode).collect::<Outcome<Vec<V>>>();
    let checking = async {
        let blocks = received?;
        // A value need not be `Send`, so none can be kept across the wait.
        drop(decode_all(&blocks)?);
        collective.barrier().await.map(|()| blocks)
    };
    let outcome = checking.await;
    collective.end(outcome.and_then(|blocks| decode_all(&blocks)))
}

fn only<V>(mut values: Vec<V>) -> V {
    values.remove(0)
}

fn numbered(blocks: Vec<Vec<u8>>) -> Vec<(usize, Vec<u8>)> {
    blocks.into_iter().enumerate().collect()
}

fn slices(blocks: &[Encoded]) -> Vec<&[u8]> {
    blocks.iter().map(|block| &block[..]).collect()
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. As on a channel, a value arrives with the meaning that it was sent with. If one would
/// not, every rank gets `Mismatch`, which names the field.
impl Comm {
    #[track_caller]
    fn prepare<V: Serialize + DeserializeOwned + 'static>(
        &self,
        operation: Operation,
        values: &[V],
        checked: Checked,
    ) -> Result<(Collective, Vec<Encoded>)> {
        let encode_one = |value| {
            let mut block = Encoded::new();
            encode(value, &mut block).map(|()| block)
        };
        let encode_all = || checked.and_then(|()| values.iter().map(encode_one).collect());
        match panic::catch_unwind(AssertUnwindSafe(encode_all)) {
            Ok(Ok(blocks)) => Ok((self.begin(operation, Element::NONE, false, Ok(()))?, blocks)),
            Ok(Err(reason)) => Err(self.refuse(operation, &reason)),
            Err(panic) => {
                // The others are in this call, and must not take this rank's next one for it.
                drop(self.begin(operation, Element::NONE, false, Ok(())));
                panic::resume_unwind(panic)
            }
        }
    }

    #[track_caller]
    fn gather_encoded<V>(
        &self,
        operation: Operation,
        value: &V,
        root: Option<usize>,
    ) -> impl Future<Output = Result<Option<Vec<V>>>> + Send + use<V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        let checked = self.check_root(root.unwrap_or(0));
        let prepared = self.prepare(operation, std::slice::from_ref(value), checked);
        async move {
            let (mut collective, blocks) = prepared?;
            let keeps = root.is_none_or(|root| root == collective.call().rank());
            let outcome = collective.gather_uneven(&blocks[0], root).await;
            let outcome = outcome.map(|blocks| numbered(blocks.unwrap_or_default()));
            finish(collective, outcome).await.map(|values| keeps.then_some(values))
        }
    }

    /// Every rank's `value`, in rank order.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let names = world.allgather_values(&format!("worker {}", world.rank())).await?;
    /// assert_eq!(names, ["worker 0", "worker 1"]);
    /// # Ok(()) })).unwrap();
    /// ```
    #[track_caller]
    pub fn allgather_values<V>(
        &self,
        value: &V,
    ) -> impl Future<Output = Result<Vec<V>>> + Send + use<'_, V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        let gathering = self.gather_encoded(Operation::AllgatherValues, value, None);
        async move { gathering.await.map(Option::unwrap_or_default) }
    }

    /// On the `root`, every rank's `value` in rank order. `None` on the others.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn gather_values<V>(
        &self,
        value: &V,
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<V>>>> + Send + use<'_, V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        self.gather_encoded(Operation::GatherValues, value, Some(root))
    }

    /// This rank's one of the `root`'s `values`, which has one for each rank. The others' are not read.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn scatter_values<V>(
        &self,
        values: &[V],
        root: usize,
    ) -> impl Future<Output = Result<V>> + Send + use<'_, V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        let (values, checked) = match self.rank() == root {
            true => (values, self.check_one_per_rank("values", values.len())),
            false => (&[][..], self.check_root(root)),
        };
        let prepared = self.prepare(Operation::ScatterValues, values, checked);
        async move {
            let (mut collective, blocks) = prepared?;
            let outcome = collective.scatter_uneven(&slices(&blocks), root).await;
            finish(collective, outcome.map(|own| vec![(root, own)])).await.map(only)
        }
    }

    /// Sends `values[r]` to rank `r`, and returns what each rank sent to this one.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn alltoall_values<V>(
        &self,
        values: &[V],
    ) -> impl Future<Output = Result<Vec<V>>> + Send + use<'_, V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        let checked = self.check_one_per_rank("values", values.len());
        let prepared = self.prepare(Operation::AlltoallValues, values, checked);
        async move {
            let (mut collective, blocks) = prepared?;
            let outcome = collective.alltoall_uneven(&slices(&blocks)).await;
            finish(collective, outcome.map(numbered)).await
        }
    }

    /// The `root`'s `value`, which must be `Some`. The others' is ignored.
    ///
    /// It is not cancel safe, and has the errors of [every collective](Comm#collectives).
    #[track_caller]
    pub fn broadcast_value<V>(
        &self,
        value: Option<V>,
        root: usize,
    ) -> impl Future<Output = Result<V>> + Send + use<'_, V>
    where
        V: Serialize + DeserializeOwned + 'static,
    {
        let value = value.filter(|_| self.rank() == root);
        let checked = match self.rank() == root && value.is_none() {
            true => Err("the root gave `None`, and must give `Some(value)`".into()),
            false => self.check_root(root),
        };
        let prepared = self.prepare(Operation::BroadcastValue, value.as_slice(), checked);
        async move {
            let (mut collective, blocks) = prepared?;
            let outcome = collective.broadcast_uneven(slices(&blocks).concat(), root).await;
            finish(collective, outcome.map(|bytes| vec![(root, bytes)])).await.map(only)
        }
    }
}
