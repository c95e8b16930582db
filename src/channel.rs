//! The two halves of a typed channel.

use std::{
    future::ready,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use bytemuck::Pod;
use derive_more::Debug;
use futures_util::{
    FutureExt, Stream, StreamExt, TryFutureExt,
    future::Either,
    stream::{self, BoxStream},
};
use rankwire_base::error::invalid;
use rankwire_codec::Encoded;
use rankwire_core::channel::{self, RawReceiver, RawSender};
use rankwire_transport_api::device::Region;
use serde::{Serialize, de::DeserializeOwned};
use sync_wrapper::SyncWrapper;

use crate::{
    Comm, Data, DataMut, ErrorKind, Message, Pending, Result,
    data::{source, target},
    message::{Borrowed, Posted, encode},
    pending::lend,
    place::{Extent, Locate, Source, Target, Tenure},
};

/// Sends on a channel, to any rank of its group.
///
/// Sends to one rank arrive in the order in which they were called, whatever order they are polled
/// in. So a send that is neither polled nor dropped holds up the later ones.
///
/// When the last clone is dropped, receivers get its queued messages and then `Closed`. If a panic
/// dropped any clone, they get `Cancelled` in between, which names this rank.
#[derive(Debug)]
#[debug("Sender({:?})", raw.name())]
pub struct Sender<T: Message + ?Sized> {
    pub(crate) raw: RawSender,
    message: PhantomData<fn(&T)>,
}

/// Receives on a channel, from any rank of its group.
///
/// Receives that could take the same message get their turns in the order in which they were called.
///
/// Dropping it, or closing its group, throws the queued messages away, and
/// sends to this rank eventually give `Closed`.
#[derive(Debug)]
#[debug("Receiver({:?})", raw.name())]
pub struct Receiver<T: Message + ?Sized> {
    pub(crate) raw: RawReceiver,
    message: PhantomData<fn(&T)>,
}

impl Comm {
    /// Opens a channel. `T` is a serde type, or `[E]` for slices of plain elements.
    ///
    /// Opening is local. The n-th opening of a name on one rank pairs with the n-th on the others,
    /// and messages that are sent before it wait for it.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(2, |world| async move {
    /// let (tx, rx) = world.channel::<String>("greetings")?;
    /// let other = 1 - world.rank();
    /// tx.send(other, &format!("from {}", world.rank())).await?;
    /// assert_eq!(rx.recv().await?, (other, format!("from {other}")));
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if `name` is longer than 255 bytes. `Closed` if the group is.
    pub fn channel<T: Message + ?Sized>(&self, name: &str) -> Result<(Sender<T>, Receiver<T>)> {
        let (sender, receiver) =
            channel::open(&self.group, name, T::signature()?, self.terms.deadline)?;
        Ok((
            Sender { raw: sender, message: PhantomData },
            Receiver { raw: receiver, message: PhantomData },
        ))
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Sender<T> {
    /// Sends `value` to rank `to`.
    ///
    /// It completes without a matching receive while the message fits in that rank's free
    /// `RANKWIRE_BUFFER`. Otherwise it waits for room, or for a receive.
    ///
    /// # Errors
    /// `InvalidArgument` if `to` is out of range, or if the value's `Serialize` fails or nests too
    /// deeply. `Closed` or `PeerLost` once the receiver is known to be gone.
    ///
    /// # Cancel safety
    /// A dropped send delivers the whole message or none of it.
    #[inline(always)]
    #[track_caller]
    pub fn send(
        &self,
        to: usize,
        value: &T,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, T> {
        let mut bytes = Encoded::new();
        // An `async` block around it would hold, and copy, the future twice.
        match encode(value, &mut bytes) {
            Ok(()) => Either::Left(self.raw.send(to, bytes)),
            Err(reason) => Either::Right(ready(Err(invalid(reason)))),
        }
    }
}

impl<T: Pod + Send + Sync> Sender<[T]> {
    /// Sends `elements` to rank `to`, with no encoding.
    ///
    /// It completes without a matching receive while the message fits in that rank's free
    /// `RANKWIRE_BUFFER`. Otherwise it waits for room, or for a receive.
    ///
    /// # Errors
    /// `InvalidArgument` if `to` is out of range. `Closed` or `PeerLost` once the receiver is known
    /// to be gone.
    ///
    /// # Cancel safety
    /// A dropped send delivers the whole message or none of it. One that is dropped halfway copies
    /// the message, in case the receiver has begun on it.
    #[inline(always)]
    #[track_caller]
    pub fn send<'a>(
        &'a self,
        to: usize,
        elements: &'a (impl Data<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send + 'a {
        let Source { bytes, place } = source(elements);
        match (place.refusal(), place.into_device()) {
            (None, None) => Either::Left(self.raw.send(to, bytes)),
            (None, Some(buffer)) => Either::Right(self.raw.send_from_device(to, buffer)),
            (Some(reason), _) => Either::Right(ready(Err(invalid(reason))).boxed()),
        }
    }

    /// Starts a [`send`](Self::send) that advances while the caller computes.
    ///
    /// [`Pending`] gives the errors and cancel safety.
    #[track_caller]
    pub fn start_send<B: Data<Element = T> + 'static>(&self, to: usize, elements: B) -> Pending<B> {
        let (sender, place) = (self.raw.clone(), B::place(&elements, Tenure::Owned));
        let (bytes, (elements, returned)) = (B::bytes(&elements).len(), lend(elements));
        if let Some(reason) = place.refusal() {
            let refused = async move { (Err(invalid(reason)), elements).0 };
            return Pending::send(self.raw.group(), 0, returned, refused);
        }
        let sending = match place.into_device() {
            None => {
                sender.send_owned(to, elements, |lent| Region::Host(B::bytes(lent))).left_future()
            }
            Some(buffer) => {
                sender.send_from_device(to, buffer).inspect(|_| drop(elements)).right_future()
            }
        };
        // The channel stays open until the message is through.
        Pending::send(self.raw.group(), bytes, returned, sending.inspect(|_| drop(sender)))
    }
}

impl<T: Message + ?Sized> Receiver<T> {
    /// Receives from any rank, taking the senders in turn. Returns the sender and the message.
    ///
    /// # Errors
    /// `PeerLost` once for each lost rank, and `Cancelled` once for each on which a panic dropped a
    /// sender, after its queued messages. The next call goes on with the rest. `Mismatch` in place
    /// of a message of another type.
    ///
    /// `Closed` once every other rank has dropped its senders or gone. This rank's own count too from
    /// its first send to itself, and always in a group of one.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message.
    #[inline(always)]
    #[track_caller]
    pub fn recv(&self) -> impl Future<Output = Result<(usize, T::Owned)>> + Send + '_ {
        self.raw.receive_any(T::destination(self.raw.group()))
    }

    /// Receives the next message from rank `from`.
    ///
    /// # Errors
    /// After that rank's queued messages, `Closed` if it has dropped its senders or left, `Cancelled` if
    /// a panic dropped one, and `PeerLost` if it has died. `Mismatch` in place of a message of another type.
    /// `InvalidArgument` if `from` is out of range.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message.
    #[inline(always)]
    #[track_caller]
    pub fn recv_from(&self, from: usize) -> impl Future<Output = Result<T::Owned>> + Send + '_ {
        self.raw.receive(Some(from), T::destination(self.raw.group()), None, |_, message| message)
    }

    /// Like [`recv`](Self::recv), but gives `None` in place of waiting.
    ///
    /// A long message may take several calls, each of which brings it further. So may finding out that the
    /// senders are gone.
    ///
    /// # Errors
    /// As for `recv`.
    #[track_caller]
    pub fn try_recv(&self) -> Result<Option<(usize, T::Owned)>> {
        self.raw.try_receive(|| T::destination(self.raw.group()))
    }

    /// Waits for the next message, and returns its sender and its length. It stays queued, and is the one that
    /// the next [`recv`](Self::recv) takes.
    ///
    /// The length is in elements, or for a serde type, in bytes of its encoding.
    ///
    /// # Errors
    /// As for `recv`.
    ///
    /// # Cancel safety
    /// A dropped probe changes nothing.
    #[track_caller]
    pub fn probe(&self) -> impl Future<Output = Result<(usize, usize)>> + Send + '_ {
        self.raw.probe(None).map_ok(|(from, len)| (from, len / T::UNIT))
    }

    /// Like [`probe`](Self::probe), for the next message from rank `from`.
    ///
    /// It has the errors of [`recv_from`](Self::recv_from), and is cancel safe.
    #[track_caller]
    pub fn probe_from(&self, from: usize) -> impl Future<Output = Result<usize>> + Send + '_ {
        self.raw.probe(Some(from)).map_ok(|(_, len)| len / T::UNIT)
    }

    /// What [`recv`](Self::recv) gives, as a stream that ends in place of `Closed`.
    ///
    /// Its items have the errors of `recv`. Dropping a call of `next` loses no message.
    pub fn into_stream(self) -> Messages<T> {
        let messages = stream::unfold(self, |receiver| async move {
            let received = receiver.recv().await;
            let closed = matches!(&received, Err(error) if error.kind() == ErrorKind::Closed);
            (!closed).then_some((received, receiver))
        });
        Messages(SyncWrapper::new(messages.fuse().boxed()))
    }
}

impl<T: Pod + Send + Sync> Receiver<[T]> {
    /// Receives the next message from rank `from` into the start of `buffer`, and returns its length.
    ///
    /// The elements past that length stay as they are.
    ///
    /// # Errors
    /// As [`recv_from`](Self::recv_from). A message that is too long is `InvalidArgument`, and stays
    /// queued.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, and leaves the contents of `buffer` unspecified.
    #[inline(always)]
    #[track_caller]
    pub fn recv_into<'a>(
        &'a self,
        from: usize,
        buffer: &'a mut (impl DataMut<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<usize>> + Send + 'a {
        let Target { bytes, place } = target(buffer);
        if let Some(reason) = place.refusal() {
            return Either::Right(ready(Err(invalid(reason))));
        }
        let room = Borrowed::new(Extent::new(bytes, &place).len, bytes, size_of::<T>());
        Either::Left(self.raw.receive(Some(from), room, place.into_device(), |_, len| len))
    }

    /// Starts a [`recv_into`](Self::recv_into) that advances while the caller computes. It gives the buffer back
    /// with the message's length, and has the same errors.
    ///
    /// # Cancel safety
    /// Dropping the [`Pending`] takes the receive back, so that its message goes to the next. One that it has got
    /// already is dropped with the buffer, so pass `&mut pending` to `select!` or a timeout.
    #[track_caller]
    pub fn start_recv<B: DataMut<Element = T> + 'static>(
        &self,
        from: usize,
        mut buffer: B,
    ) -> Pending<(B, usize)> {
        let place = B::place_mut(&mut buffer, Tenure::Owned);
        let (group, (lent, returned)) = (self.raw.group(), lend((buffer, 0)));
        if let Some(reason) = place.refusal() {
            let refused = async move { (Err(invalid(reason)), lent).0 };
            return Pending::receive(group, returned, refused);
        }
        let fit = Borrowed::on_device(Extent::new(B::bytes(&lent.0), &place).len, size_of::<T>());
        let receiving = self.raw.receive_owned(from, Posted { lent, fit }, place.into_device());
        Pending::receive(group, returned, receiving)
    }
}

type Item<T> = Result<(usize, <T as Message>::Owned)>;

/// A channel's messages with their senders, from [`Receiver::into_stream`].
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
#[debug("Messages {{ .. }}")]
pub struct Messages<T: Message + ?Sized>(SyncWrapper<BoxStream<'static, Item<T>>>);

impl<T: Message + ?Sized> Stream for Messages<T> {
    type Item = Result<(usize, T::Owned)>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.get_mut().poll_next_unpin(context)
    }
}

impl<T: Message + ?Sized> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { raw: self.raw.clone(), message: PhantomData }
    }
}
