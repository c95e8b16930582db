//! Wrappers that put a slice on the device before the call, and take it off afterwards.

use std::{
    ops::Deref,
    ptr::NonNull,
    sync::{Arc, LazyLock},
};

use rankwire::{
    Message, Result,
    cuda::{
        self,
        cudarc::driver::{CudaSlice, CudaStream},
    },
};

static STREAM: LazyLock<Arc<CudaStream>> =
    LazyLock::new(|| cuda::context(0).unwrap().default_stream());

/// A copy of some bytes on the device, which stays where it is while its owner moves.
struct Upload(NonNull<CudaSlice<u8>>);

// SAFETY: it is a box, and a `CudaSlice` may move between threads.
unsafe impl Send for Upload {}

impl Upload {
    fn of(bytes: &[u8]) -> Self {
        let slice = if bytes.is_empty() { STREAM.null() } else { STREAM.clone_htod(bytes) };
        Self(Box::leak(Box::new(slice.unwrap())).into())
    }

    /// Makes the call now, so that it takes its turn, and gives the slice back with its outcome.
    fn lend_to<'a, F: Future + Send + 'a>(
        mut self,
        call: impl FnOnce(&'a mut CudaSlice<u8>) -> F,
    ) -> impl Future<Output = (F::Output, Self)> + Send + 'a {
        // SAFETY: only the call's future holds the borrow, and a tuple drops its first field first.
        let parts = (Box::pin(call(unsafe { self.0.as_mut() })), self);
        async move {
            let mut parts = parts;
            let output = parts.0.as_mut().await;
            drop(parts.0);
            (output, parts.1)
        }
    }

    fn read(&self, bytes: &mut [u8]) {
        if !bytes.is_empty() {
            // SAFETY: the borrow that was lent has ended.
            let slice = unsafe { self.0.as_ref() };
            STREAM.memcpy_dtoh(&slice.slice(..bytes.len()), bytes).unwrap();
            STREAM.synchronize().unwrap();
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // SAFETY: this is the box that was leaked, and nothing borrows it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Clone)]
pub struct Comm(pub rankwire::Comm);
pub struct Sender<T: Message + ?Sized>(rankwire::Sender<T>);
pub struct Receiver<T: Message + ?Sized>(rankwire::Receiver<T>);

impl Comm {
    pub fn channel<T: Message + ?Sized>(&self, name: &str) -> Result<(Sender<T>, Receiver<T>)> {
        self.0.channel(name).map(|(tx, rx)| (Sender(tx), Receiver(rx)))
    }

    pub async fn duplicate(&self) -> Result<Self> {
        self.0.duplicate().await.map(Self)
    }
}

impl Sender<[u8]> {
    pub fn send<'a>(
        &'a self,
        to: usize,
        bytes: &[u8],
    ) -> impl Future<Output = Result<()>> + Send + use<'a> {
        let sending = Upload::of(bytes).lend_to(move |slice| self.0.send(to, &*slice));
        async move { sending.await.0 }
    }
}

impl Receiver<[u8]> {
    pub fn recv_into<'a>(
        &'a self,
        from: usize,
        bytes: &'a mut [u8],
    ) -> impl Future<Output = Result<usize>> + Send + 'a {
        let receiving = Upload::of(bytes).lend_to(move |slice| self.0.recv_into(from, slice));
        async move {
            let (len, upload) = receiving.await;
            len.inspect(|&len| upload.read(&mut bytes[..len]))
        }
    }
}

impl<T: Message + ?Sized> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl Deref for Comm {
    type Target = rankwire::Comm;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: Message + ?Sized> Deref for Sender<T> {
    type Target = rankwire::Sender<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: Message + ?Sized> Deref for Receiver<T> {
    type Target = rankwire::Receiver<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
