//! Filling the ghost cells round each rank's block.

use std::sync::Arc;

use bytemuck::Pod;
use derive_more::Debug;
use rankwire_base::error::invalid;
use rankwire_core::group::Work;

use super::{
    messages::{Packed, Plan},
    packing::Field,
};
use crate::{
    Data, DataMut, Error, Pending, Result,
    data::{source, target},
    pending::lend,
    place::Locate,
};

/// Whether a halo includes the ghosts that lie diagonally beyond a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Corners {
    /// Edges and corners are filled too, as a box stencil needs.
    Yes,
    /// Only the faces are filled, which is enough for a star stencil.
    No,
}

/// A plan for filling the ghost cells of arrays of one shape, made by [`Grid::halo`](crate::Grid::halo).
#[derive(Debug)]
#[debug("Halo {{ neighbours: {:?}, .. }}", Vec::from_iter(plan.packing.receives.iter().map(|it| it.0)))]
pub struct Halo<T: Pod + Send + Sync> {
    plan: Arc<Plan<T>>,
    /// Kept between exchanges, so that they allocate little.
    spare: Option<Packed<T>>,
    /// The exchange that was started last, until it is finished.
    unfinished: Option<Pending<Packed<T>>>,
    /// Its number of fields.
    fields: usize,
    /// The fields that the last packer on a device has room for.
    capacity: usize,
}

/// An exchange that is under way. If it is dropped, its ghosts are thrown away.
///
/// This rank's cells still reach its neighbours, and closing the grid's group waits for that.
#[derive(Debug)]
#[must_use = "call `finish` to fill the ghosts"]
#[debug("Exchange({:?})", self.0)]
pub struct Exchange<'a, T: Pod + Send + Sync>(&'a mut Halo<T>);

fn elsewhere() -> Error {
    invalid("the fields of `start` and `finish` must all be on the host, or on one device")
}

impl<T: Pod + Send + Sync> Halo<T> {
    pub(super) fn new(plan: Plan<T>) -> Self {
        Self { plan: Arc::new(plan), spare: None, unfinished: None, fields: 0, capacity: 0 }
    }

    /// Copies the cells that other ranks need out of `field`, and sends them.
    ///
    /// The exchange advances while the caller works. Every rank must start the same exchanges. If `field` is on a
    /// device, a kernel on its stream does the copying, and the first call blocks while that is set up.
    ///
    /// # Errors
    /// `InvalidArgument` if `field` does not have the padded shape's length. The neighbours' exchange
    /// then fails too.
    pub fn start<B: Data<Element = T> + ?Sized>(&mut self, field: &B) -> Result<Exchange<'_, T>> {
        self.start_many(&[field])
    }

    /// Like [`start`](Self::start), for several fields. They travel in one message to each neighbour.
    ///
    /// # Errors
    /// As for `start`, and `InvalidArgument` if there is no field.
    pub fn start_many<B: Data<Element = T>>(&mut self, fields: &[B]) -> Result<Exchange<'_, T>> {
        self.plan.comm.group.check_process()?;
        let (plan, earlier, packed) =
            (self.plan.clone(), self.unfinished.take(), self.pack(fields));
        // Or each exchange that was dropped would poll the one before it.
        earlier.iter().for_each(Pending::leave);
        let checked = packed.as_ref().map(drop).map_err(Clone::clone);
        let count = if checked.is_ok() { fields.len() } else { 0 };
        let (mut buffer, returned) = lend(packed.unwrap_or(Packed::Host(Vec::new())));
        let bytes = plan.packing.incoming.len() * count * size_of::<T>();
        let exchange = async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            plan.exchange(&mut buffer, count).await
        };
        self.fields = count;
        self.unfinished =
            Some(Pending::start(&self.plan.comm.group, Work::Delivery, bytes, returned, exchange));
        checked.map(|()| Exchange(self))
    }

    fn pack<B: Data<Element = T>>(&mut self, fields: &[B]) -> Result<Packed<T>> {
        let (plan, of) = (&*self.plan, fields.len());
        for (index, array) in fields.iter().enumerate() {
            let (cells, field) = (source(array), Field { index, of });
            plan.check(cells.extent())?;
            match (&mut self.spare, cells.place.device()) {
                (Some(Packed::Host(buffer)), None) if index == 0 => {
                    buffer.resize(plan.packing.incoming.end * of, T::zeroed())
                }
                (Some(Packed::Device(packer)), Some(array))
                    if packer.suits(array) && self.capacity >= of => {}
                _ if index > 0 => {}
                (spare, None) => {
                    *spare =
                        Some(Packed::Host(bytemuck::zeroed_vec(plan.packing.incoming.end * of)))
                }
                (spare, Some(array)) => {
                    let packer = array.packer(&plan.packing.layout(size_of::<T>(), plan.len, of));
                    *spare = Some(Packed::Device(
                        packer.map_err(|error| plan.comm.device_failure(&error))?,
                    ));
                    self.capacity = of;
                }
            }
            match (&mut self.spare, cells.place.device()) {
                (Some(Packed::Host(buffer)), None) => {
                    plan.packing.pack(bytemuck::cast_slice(cells.bytes), field, buffer)
                }
                (Some(Packed::Device(packer)), Some(array)) if packer.suits(array) => plan
                    .packing
                    .pack_on_device(&mut **packer, array, field)
                    .map_err(|error| plan.comm.device_failure(&error))?,
                _ => return Err(elsewhere()),
            }
            // cudarc notes a use of the slice here, so its other streams wait for the kernel.
            drop(source(array));
        }
        self.spare
            .take_if(|_| of > 0)
            .ok_or_else(|| invalid("a halo exchange needs at least one field"))
    }
}

impl<T: Pod + Send + Sync> Exchange<'_, T> {
    /// Waits for the neighbours' cells, and writes them to the ghosts of `field`.
    ///
    /// Ghosts beyond an edge that is not periodic stay as they are. On a device, the writing is enqueued on
    /// the field's stream.
    ///
    /// # Errors
    /// `InvalidArgument` if this or a neighbour's field has the wrong length, or the field is not where that of
    /// `start` was. `PeerLost` if a neighbour has died, and `Closed` if it has dropped its halo or left. After any
    /// error but `InvalidArgument` or `Mismatch`, later exchanges fail alike: make a new halo.
    ///
    /// # Cancel safety
    /// If the future is dropped, `field` is unchanged, and the next exchange is not affected.
    pub async fn finish<B: DataMut<Element = T> + ?Sized>(self, field: &mut B) -> Result<()> {
        self.finish_many(&mut [field]).await
    }

    /// Like [`finish`](Self::finish), whose cancel safety it has, for the fields of [`start_many`](Halo::start_many).
    ///
    /// # Errors
    /// As for `finish`. `InvalidArgument` if the fields are not as many as were started, and `Mismatch` if a
    /// neighbour has started another number.
    pub async fn finish_many<B: DataMut<Element = T>>(self, fields: &mut [B]) -> Result<()> {
        let (Halo { plan, spare, unfinished, fields: started, .. }, of) = (self.0, fields.len());
        if of != *started {
            return Err(invalid(format!(
                "the halo exchange was started with {started} fields, and cannot finish with {of}"
            )));
        }
        fields.iter().try_for_each(|array| plan.check(source(array).extent()))?;
        let Some(exchange) = unfinished else { return Ok(()) };
        let outcome = exchange.await;
        *unfinished = None;
        let packed = spare.insert(outcome?);
        for (index, array) in fields.iter_mut().enumerate() {
            let (cells, field) = (target(array), Field { index, of });
            match (&mut *packed, cells.place.device()) {
                (Packed::Host(buffer), None) => {
                    plan.packing.unpack(buffer, field, bytemuck::cast_slice_mut(cells.bytes))
                }
                (Packed::Device(packer), Some(array)) => plan
                    .packing
                    .unpack_on_device(&mut **packer, array, field)
                    .map_err(|error| plan.comm.device_failure(&error))?,
                _ => return Err(elsewhere()),
            }
            // As in `start`.
            drop(target(array));
        }
        Ok(())
    }
}
