//! Enqueueing sends and receives. The other end may enqueue its call, or await it.

use bytemuck::Pod;
use futures_util::future::{FutureExt, OptionFuture, join};
use rankwire_base::error::invalid;
use rankwire_core::channel::{RawReceiver, RawSender};
use rankwire_transport_api::device::{DeviceBuffer, Tenure};
use rankwire_transport_gpu::Enqueued;

use super::{OnStream, collectives::ON_HOST};
use crate::{
    Data, DataMut, ErrorKind, Receiver, Result, Sender, cuda::enqueued::Driven, message::Borrowed,
    place::Locate,
};

/// A channel's half, the other rank, and the buffer.
type Half<'a, H> = Option<(&'a H, usize, &'a dyn DeviceBuffer)>;

fn on_device(place: &impl Locate) -> Result<&dyn DeviceBuffer> {
    place.device().ok_or_else(|| invalid(ON_HOST))
}

/// These follow the [rules for calls on a stream](OnStream#calls), which give their errors.
impl OnStream {
    /// Enqueues a [`send`](Sender::send). It holds the stream for as long as that would wait.
    #[track_caller]
    pub fn send<T: Pod + Send + Sync, S: Data<Element = T> + ?Sized>(
        &self,
        tx: &Sender<[T]>,
        to: usize,
        src: &S,
    ) -> Result<()> {
        let input = S::place(src, Tenure::Enqueued);
        self.transfer::<T>(Some((&tx.raw, to, on_device(&input)?)), None)?;
        // cudarc notes a use of the slice here, so its other streams wait for the kernel.
        drop(S::place(src, Tenure::Enqueued));
        Ok(())
    }

    /// Enqueues a [`recv_into`](Receiver::recv_into). A message that does not fill `dst` is `Mismatch`.
    #[track_caller]
    pub fn recv_into<T: Pod + Send + Sync, D: DataMut<Element = T> + ?Sized>(
        &self,
        rx: &Receiver<[T]>,
        from: usize,
        dst: &mut D,
    ) -> Result<()> {
        let output = D::place_mut(dst, Tenure::Enqueued);
        self.transfer::<T>(None, Some((&rx.raw, from, on_device(&output)?)))?;
        drop(D::place_mut(dst, Tenure::Enqueued));
        Ok(())
    }

    /// Enqueues a send and a receive that run side by side, so that ranks can swap messages of any length.
    #[track_caller]
    pub fn send_recv<
        T: Pod + Send + Sync,
        S: Data<Element = T> + ?Sized,
        D: DataMut<Element = T> + ?Sized,
    >(
        &self,
        (tx, to, src): (&Sender<[T]>, usize, &S),
        (rx, from, dst): (&Receiver<[T]>, usize, &mut D),
    ) -> Result<()> {
        let mut place_both =
            || (S::place(src, Tenure::Enqueued), D::place_mut(dst, Tenure::Enqueued));
        let (input, output) = place_both();
        let (input, output) = (on_device(&input)?, on_device(&output)?);
        self.transfer::<T>(Some((&tx.raw, to, input)), Some((&rx.raw, from, output)))?;
        drop(place_both());
        Ok(())
    }

    #[track_caller]
    fn transfer<T>(&self, send: Half<'_, RawSender>, receive: Half<'_, RawReceiver>) -> Result<()> {
        let element = size_of::<T>();
        self.comm.group.check_process()?;
        send.map(|(tx, to, _)| tx.group().check_rank(to)).transpose()?;
        receive.map(|(rx, from, _)| rx.group().check_rank(from)).transpose()?;
        let buffers = Vec::from_iter(send.map(|it| it.2).into_iter().chain(receive.map(|it| it.2)));
        let queue = &mut *self.calls.queue.lock();
        let enqueued = queue
            .kernels
            .enqueue(&self.stream, Enqueued { buffers: &buffers, reduction: None, schedule: None });
        let (ticket, mut buffers) = enqueued.map_err(|error| self.comm.device_failure(&error))?;
        let mut last = || Box::new(buffers.pop().expect("each half has a buffer"));
        // No closures, which would hide the program's line from errors.
        let (mut receiving, mut sending) = (None, None);
        if let Some((rx, from, buffer)) = receive {
            let (len, group, name) =
                (buffer.range().len(), rx.group().clone(), rx.name().to_owned());
            let received = rx.receive_owned(from, Borrowed::on_device(len, element), Some(last()));
            receiving = Some(async move {
                let (has, holds) = (received.await?, len / element);
                if has == holds {
                    return Ok(());
                }
                let message = format!(
                    "the message from {} on channel {name:?} has {has} elements, and the buffer of its receive on a stream {holds}. They must be as many",
                    group.describe(from)
                );
                Err(group.error(group.cause(ErrorKind::Mismatch, from, message)))
            });
        }
        if let Some((tx, to, _)) = send {
            // The channel stays open until the message is through.
            let (open, sent) = (tx.clone(), tx.send_from_device(to, last()));
            sending = Some(async move { (sent.await, open).0 });
        }
        let both = join(OptionFuture::from(sending), OptionFuture::from(receiving));
        let both = both.map(|(sent, received)| sent.into_iter().chain(received).collect());
        self.calls.start(queue, (&self.comm.group, &self.stream), (ticket, Driven::AtOnce), both);
        Ok(())
    }
}
