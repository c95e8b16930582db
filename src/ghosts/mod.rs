//! Copies of other ranks' elements, on a mesh of any shape.

mod indices;
mod plan;
mod transfer;

use std::{panic::Location, sync::Arc};

use bytemuck::Pod;
use derive_more::Debug;
use rankwire_base::error::{error, invalid};
use rankwire_core::{
    activity::{Name, Site},
    group::{Call, Work},
};

use self::transfer::{Direction, Neighbour, Transfer};
use crate::{
    Avg, Comm, DataMut, ErrorKind, HostData, Operator, Pending, Result,
    data::{bytes, bytes_mut},
    op::sealed::Reduces,
    pending::lend,
};

/// A plan for exchanging ghosts, made by [`Comm::ghosts`].
///
/// # Exchanges
///
/// Every rank makes the same exchanges in the same order, and waits only for its neighbours. The plan has a group
/// of its own, so the order of other calls does not matter. It keeps its buffers from one exchange to the next.
///
/// **Errors.** `InvalidArgument` if `ghosts` does not have an element for each need, or if a rank needs an index
/// beyond `owned`. The neighbours that needed that rank fail too, and the plan works on.
/// `Mismatch` if one neighbour fills and the other reduces. `PeerLost` if a neighbour has died, and `Closed` if it
/// has dropped its plan. Those break the plan on every rank. A call that fails so writes nothing.
///
/// **Cancel safety.** An exchange that is dropped writes nothing. It still serves the neighbours, and the next is
/// not affected.
#[derive(Debug)]
#[debug("Ghosts {{ len: {count}, neighbours: {:?} }}", Vec::from_iter(neighbours.iter().map(|it| it.rank)))]
pub struct Ghosts<T: Pod + Send + Sync> {
    comm: Comm,
    neighbours: Arc<[Neighbour]>,
    /// The number of ghosts.
    count: usize,
    /// The highest index that is needed of this rank, and who needs it.
    highest: Option<(usize, usize)>,
    spare: Vec<T>,
    /// The last exchange, unless it has gone to the background.
    transfer: Option<Transfer<T>>,
    /// There, with the neighbour whose elements are void.
    started: Option<Pending<(Transfer<T>, Option<usize>)>>,
}

/// A [fill](Ghosts::fill) that is under way. If it is dropped, its ghosts are thrown away.
#[derive(Debug)]
#[must_use = "call `finish` to fill the ghosts"]
#[debug("GhostExchange({:?})", self.0)]
pub struct GhostExchange<'a, T: Pod + Send + Sync>(&'a mut Ghosts<T>);

impl<T: Pod + Send + Sync> Ghosts<T> {
    /// Copies to each of `ghosts` the element of its owner's `owned`.
    ///
    /// The [rules for exchanges](Self#exchanges) give its errors and cancel safety.
    #[track_caller]
    pub fn fill<'a>(
        &'a mut self,
        owned: &(impl HostData<Element = T> + ?Sized),
        ghosts: &'a mut (impl HostData<Element = T> + DataMut + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let (owned, ghosts) =
            (self.check_owned(bytes(owned)), self.check_ghosts(bytes_mut(ghosts)));
        let packed = ghosts.as_ref().map_err(String::clone).and(owned);
        let begun = self.begin(&"fill", Direction::Fill, packed, Location::caller());
        async move { begun?.fill(ghosts.unwrap_or_default()).await }
    }

    /// Starts a [`fill`](Self::fill), which advances while the caller works. `owned` is copied at once.
    ///
    /// The [rules for exchanges](Self#exchanges) give its errors and cancel safety.
    #[track_caller]
    pub fn start(
        &mut self,
        owned: &(impl HostData<Element = T> + ?Sized),
    ) -> Result<GhostExchange<'_, T>> {
        let owned = self.check_owned(bytes(owned));
        let exchange = self.begin(&"fill", Direction::Fill, owned, Location::caller())?;
        match exchange.0.transfer.as_mut().and_then(|it| it.try_send().then_some(it)) {
            Some(transfer) => transfer.call.suspend(),
            None => exchange.0.started = exchange.0.hand_over(),
        }
        Ok(exchange)
    }

    /// Combines each of `ghosts` into the element of its owner's `owned`, as when forces are assembled.
    ///
    /// The order is fixed: first the owner's element, and then the ghosts by rank and by their place in `needs`.
    /// Each step is rounded to the element type.
    ///
    /// # Errors
    /// `InvalidArgument` for `Avg`. `Overflow` on the owner of an integer that does not fit, which then holds the
    /// wrapped result. The [rules for exchanges](Self#exchanges) give its other errors and cancel safety.
    #[track_caller]
    pub fn reduce<'a, O: Operator<T> + 'a>(
        &'a mut self,
        ghosts: &(impl HostData<Element = T> + ?Sized),
        owned: &'a mut (impl HostData<Element = T> + DataMut + ?Sized),
        op: O,
    ) -> impl Future<Output = Result<()>> + Send {
        let applies =
            <O as Reduces<T>>::reduction(&op).and_then(|it| match it.operator() == Some(Avg.0) {
                true => Err("Avg needs the number of terms. Reduce with Sum, and divide".into()),
                false => Ok(()),
            });
        let ghosts = self.check_ghosts(bytes(ghosts));
        let (owned, site) = (self.check_owned(bytes_mut(owned)), Location::caller());
        let packed = applies.and(owned.as_ref().map_err(String::clone)).and(ghosts);
        let begun = self.begin(&"reduce", Direction::Reduce, packed, site);
        async move {
            let exchange = begun?;
            exchange.0.complete().await?;
            let Ghosts { transfer, spare, .. } = &mut *exchange.0;
            let transfer = transfer.as_ref().expect("it has completed");
            let owned = bytemuck::cast_slice_mut(owned.unwrap_or_default());
            let reduction = O::reduction(&op).expect("it was checked");
            let mut has_overflowed = false;
            for it in &*transfer.neighbours {
                let terms = &transfer.owned[it.owned.clone()];
                has_overflowed |= it.wanted.reduce(&it.steps, terms, owned, reduction, spare);
            }
            if has_overflowed {
                let message = format!(
                    "reduce at {site} has a result that does not fit the integer type. Use a wider type, or `WrappingSum` or `WrappingProd`"
                );
                return Err(error(ErrorKind::Overflow, message));
            }
            Ok(())
        }
    }

    fn check_owned<B: AsRef<[u8]>>(&self, owned: Result<B, String>) -> Result<B, String> {
        match (owned.as_ref().map_err(String::clone)?.as_ref().len() / size_of::<T>(), self.highest)
        {
            (len, Some((index, rank))) if index >= len => Err(format!(
                "{} needs the element at index {index}, which is out of range: `owned` has {len}",
                self.comm.group.describe(rank)
            )),
            _ => owned,
        }
    }

    fn check_ghosts<B: AsRef<[u8]>>(&self, ghosts: Result<B, String>) -> Result<B, String> {
        match ghosts.as_ref().map_err(String::clone)?.as_ref().len() / size_of::<T>() {
            len if len == self.count => ghosts,
            len => Err(format!(
                "`ghosts` has {len} elements, and must have {}: one for each of `needs`",
                self.count
            )),
        }
    }

    /// Takes the next place in the order, and packs `array`. If that is refused, the neighbours are told.
    fn begin(
        &mut self,
        name: Name,
        direction: Direction,
        array: Result<&[u8], String>,
        site: Site,
    ) -> Result<GhostExchange<'_, T>> {
        self.comm.group.check_process()?;
        self.abandon();
        let deadline = self.comm.terms.deadline;
        let transfer = match &mut self.transfer {
            Some(transfer) => transfer.call.begin_again(name, site, deadline).map(|()| transfer)?,
            empty => empty.insert(Transfer::new(
                Call::begin(&self.comm.group, name, site, deadline)?,
                self.neighbours.clone(),
            )),
        };
        (transfer.direction, transfer.is_refused) = (direction, array.is_err());
        let array = match array {
            Ok(bytes) => bytemuck::cast_slice(bytes),
            Err(reason) => {
                self.abandon();
                return Err(self.comm.group.error(self.comm.group.refusal(name, site, &reason)));
            }
        };
        for it in &*self.neighbours {
            match direction {
                Direction::Fill => it.wanted.pack(0, array, &mut transfer.owned[it.owned.clone()]),
                Direction::Reduce => {
                    it.places.pack(0, array, &mut transfer.ghosts[it.ghosts.clone()])
                }
            }
        }
        Ok(GhostExchange(self))
    }

    /// Has an exchange that has not ended go on in the background.
    fn hand_over(&mut self) -> Option<Pending<(Transfer<T>, Option<usize>)>> {
        let mut transfer = self.transfer.take_if(|it| !it.call.has_ended())?;
        transfer.call.resume(self.comm.terms.deadline);
        let bytes = (transfer.owned.len() + transfer.ghosts.len()) * size_of::<T>();
        let (mut lent, returned) = lend((transfer, None));
        Some(Pending::start(&self.comm.group, Work::Delivery, bytes, returned, async move {
            let outcome = lent.0.complete().await;
            lent.0.call.end(outcome).map(|void| lent.1 = void)
        }))
    }

    #[inline]
    fn abandon(&mut self) {
        self.started = None;
        if self.transfer.as_ref().is_some_and(|it| !it.call.has_ended()) {
            self.hand_over();
        }
    }

    /// Waits until the packed buffer holds what the neighbours have sent.
    async fn complete(&mut self) -> Result<()> {
        let (transfer, void) = match (&mut self.started, &mut self.transfer) {
            (Some(started), empty) => {
                let (transfer, void) = started.await?;
                self.started = None;
                (empty.insert(transfer), void)
            }
            (None, transfer) => {
                let transfer = transfer.as_mut().expect("it has begun");
                let outcome = transfer.complete().await;
                let void = transfer.call.end(outcome)?;
                (transfer, void)
            }
        };
        let Some(peer) = void else { return Ok(()) };
        let group = &self.comm.group;
        let message = format!(
            "the exchange of ghosts at {} failed on {}, whose arguments were refused, as for an index out of range",
            transfer.call.site(),
            group.describe(peer)
        );
        Err(group.error(group.cause(ErrorKind::InvalidArgument, peer, message)))
    }
}

impl<T: Pod + Send + Sync> GhostExchange<'_, T> {
    /// Waits for the neighbours' elements, and writes them to `ghosts`.
    ///
    /// The [rules for exchanges](Ghosts#exchanges) give its errors and cancel safety.
    pub async fn finish(
        self,
        ghosts: &mut (impl HostData<Element = T> + DataMut + ?Sized),
    ) -> Result<()> {
        self.0.comm.group.check_process()?;
        let ghosts = self.0.check_ghosts(bytes_mut(ghosts)).map_err(invalid)?;
        self.0.transfer.iter_mut().for_each(|it| it.call.resume(self.0.comm.terms.deadline));
        self.fill(ghosts).await
    }

    async fn fill(self, ghosts: &mut [u8]) -> Result<()> {
        self.0.complete().await?;
        let (transfer, ghosts) =
            (self.0.transfer.as_ref().expect("it has completed"), bytemuck::cast_slice_mut(ghosts));
        for it in &*transfer.neighbours {
            it.places.unpack(0, &transfer.ghosts[it.ghosts.clone()], ghosts);
        }
        Ok(())
    }
}

impl<T: Pod + Send + Sync> Drop for GhostExchange<'_, T> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
