//! Whether a buffer is on the host or on a device. Its type tells, so the host's calls pay nothing.

use rankwire_transport_api::device::{DeviceBuffer, Region, RegionMut};

use crate::buffer::is_shared;

pub use rankwire_transport_api::device::Tenure;
/// What a call needs of a buffer beyond its bytes on the host.
pub trait Locate: Send + Sync + Sized {
    #[inline(always)]
    fn device(&self) -> Option<&dyn DeviceBuffer> {
        None
    }

    #[inline(always)]
    fn into_device(self) -> Option<Box<dyn DeviceBuffer>> {
        None
    }

    /// Why no call can take the buffer. It then shows no bytes.
    #[inline(always)]
    fn refusal(&self) -> Option<&'static str> {
        None
    }
}

pub struct OnHost;

impl Locate for OnHost {}

/// A buffer that a call reads.
pub(crate) struct Source<'a, P> {
    pub bytes: &'a [u8],
    pub place: P,
}

/// A buffer that a call may write.
pub(crate) struct Target<'a, P> {
    pub bytes: &'a mut [u8],
    pub place: P,
}

/// What the checks of a call's arguments need to know of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Extent<'a> {
    /// In bytes.
    pub len: usize,
    on_host: &'a [u8],
    refusal: Option<&'static str>,
}

impl<'a> Extent<'a> {
    #[inline(always)]
    pub fn new(on_host: &'a [u8], place: &impl Locate) -> Self {
        let len = place.device().map_or(on_host.len(), |buffer| buffer.range().len());
        Self { len, on_host, refusal: place.refusal() }
    }

    /// Its number of elements.
    #[inline]
    pub fn count<T>(self) -> usize {
        self.len / size_of::<T>().max(1)
    }

    /// Fails if no call can take the buffer. Every call must ask before it looks at the length.
    #[inline(always)]
    pub fn check(self) -> Result<(), String> {
        self.refusal.map_or(Ok(()), |reason| Err(reason.into()))
    }

    /// That of `buffer`, or of nothing.
    #[cfg(feature = "cuda")]
    pub fn on_device(buffer: Option<&dyn DeviceBuffer>) -> Self {
        Self { len: buffer.map_or(0, |it| it.range().len()), on_host: &[], refusal: None }
    }

    /// Whether peers on this host can map it.
    #[inline(always)]
    pub fn is_shared(self) -> bool {
        is_shared(self.on_host)
    }
}

impl<P: Locate> Source<'_, P> {
    #[inline(always)]
    pub fn extent(&self) -> Extent<'_> {
        Extent::new(self.bytes, &self.place)
    }

    #[inline(always)]
    pub fn region(&self) -> Region<'_> {
        self.place.device().map_or(Region::Host(self.bytes), Region::Device)
    }
}

impl<P: Locate> Target<'_, P> {
    #[inline(always)]
    pub fn extent(&self) -> Extent<'_> {
        Extent::new(self.bytes, &self.place)
    }

    #[inline(always)]
    pub fn region(&mut self) -> RegionMut<'_> {
        self.place.device().map_or(RegionMut::Host(self.bytes), RegionMut::Device)
    }
}
