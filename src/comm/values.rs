//! The collectives on serde types.

use std::sync::Arc;

use rankwire_collectives::{Collective, Element, Operation};
use rankwire_core::{
    codec::{Codec, Encoded},
    group::Group,
};
use serde::{Serialize, de::DeserializeOwned};

use super::{Checked, Comm};
use crate::{Result, message::decode};

/// A collective whose values have been encoded.
struct Prepared<V> {
    collective: Collective,
    blocks: Vec<Encoded>,
    decoder: Decoder<V>,
}

struct Decoder<V>(Codec<V>, Arc<Group>);

impl<V: Serialize + DeserializeOwned + 'static> Decoder<V> {
    fn one(&self, bytes: Vec<u8>) -> Result<V> {
        decode(&self.0, &self.1, &bytes)
    }

    fn each(&self, blocks: Vec<Vec<u8>>) -> Result<Vec<V>> {
        blocks.into_iter().map(|bytes| self.one(bytes)).collect()
    }
}

fn slices(blocks: &[Encoded]) -> Vec<&[u8]> {
    blocks.iter().map(|block| &block[..]).collect()
}

/// These follow the [rules for collectives](Comm#collectives), which give their errors and cancel
/// safety. As on a channel, the ranks compare the type's structure, and a value that would not
/// arrive as it is gives `InvalidArgument`.
impl Comm {
    #[track_caller]
    fn prepare<V: Serialize + DeserializeOwned + 'static>(
        &self,
        operation: Operation,
        values: &[V],
        checked: Checked,
    ) -> Result<Prepared<V>> {
        let encoded = checked.and_then(|()| {
            let codec = Codec::<V>::new().map_err(|error| error.0)?;
            let mut blocks = vec![Encoded::new(); values.len()];
            for (value, block) in values.iter().zip(&mut blocks) {
                codec.encode(value, block).map_err(|error| error.0)?;
            }
            Ok((codec, blocks))
        });
        let (codec, blocks) = match encoded {
            Ok(encoded) => encoded,
            Err(reason) => return Err(self.refuse(operation, &reason)),
        };
        let collective =
            self.begin(operation, Element::encoded::<V>(codec.signature()), false, Ok(()))?;
        Ok(Prepared { collective, blocks, decoder: Decoder(codec, self.group.clone()) })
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
        let prepared = self.prepare(
            operation,
            std::slice::from_ref(value),
            self.check_root(root.unwrap_or(0)),
        );
        async move {
            let Prepared { mut collective, blocks, decoder } = prepared?;
            let outcome = collective.gather_uneven(&blocks[0], root).await;
            collective.end(outcome)?.map(|blocks| decoder.each(blocks)).transpose()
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
        let prepared = match self.rank() == root {
            true => self.prepare(
                Operation::ScatterValues,
                values,
                self.check_one_per_rank("values", values.len()),
            ),
            false => self.prepare(Operation::ScatterValues, &[], self.check_root(root)),
        };
        async move {
            let Prepared { mut collective, mut blocks, decoder } = prepared?;
            blocks.resize(self.size(), Encoded::new());
            let outcome = collective.scatter_uneven(&slices(&blocks), root).await;
            decoder.one(collective.end(outcome)?)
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
        let prepared = self.prepare(
            Operation::AlltoallValues,
            values,
            self.check_one_per_rank("values", values.len()),
        );
        async move {
            let Prepared { mut collective, blocks, decoder } = prepared?;
            let outcome = collective.alltoall_uneven(&slices(&blocks)).await;
            decoder.each(collective.end(outcome)?)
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
        let prepared = match (self.rank() == root, value) {
            (true, Some(value)) => self.prepare(Operation::BroadcastValue, &[value], Ok(())),
            (true, None) => Err(self.refuse(
                Operation::BroadcastValue,
                "the root gave `None`, and must give `Some(value)`",
            )),
            (false, _) => self.prepare(Operation::BroadcastValue, &[], self.check_root(root)),
        };
        async move {
            let Prepared { mut collective, mut blocks, decoder } = prepared?;
            let outcome = collective
                .broadcast_uneven(blocks.pop().unwrap_or_default().into_vec(), root)
                .await;
            decoder.one(collective.end(outcome)?)
        }
    }
}
