//! What may be passed as a buffer.

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};
use rankwire_transport_api::device::{Region, RegionMut};

use self::sealed::{Readable, Writable};
use crate::{
    Buffer,
    place::{Extent, Locate, OnHost, Source, Target, Tenure},
};

/// Elements that a call reads: [`HostData`], or with the `cuda` feature a cudarc slice or view.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer of plain elements",
    note = "pass a slice, an array, a `Vec` or a `Buffer` of numbers, or of a struct that derives `bytemuck::Pod`",
    note = "for one value, use `allreduce_value` or `std::slice::from_ref`. For `bool`s, use `u8`",
    note = "for a `String`, nested `Vec`s or any other serde type, use a `*_values` collective or a channel of that type",
    note = "ndarray's arrays need the `ndarray` feature, and cudarc's slices the `cuda` feature"
)]
pub trait Data: Readable + Send + Sync {
    /// The type of the elements.
    type Element: Pod + Send + Sync;
}

/// [`Data`] that a call may also write.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer of plain elements that can be written",
    note = "pass `&mut` a slice, an array, a `Vec` or a `Buffer` of numbers, or of a struct that derives `bytemuck::Pod`",
    note = "for one value, use `allreduce_value` or `std::slice::from_mut`. For `bool`s, use `all`, `any` or `u8`",
    note = "for a `String`, nested `Vec`s or any other serde type, use a `*_values` collective or a channel of that type",
    note = "ndarray's arrays need the `ndarray` feature, and cudarc's slices the `cuda` feature"
)]
pub trait DataMut: Data + Writable {}

/// [`Data`] in host memory: a slice, an array, a `Vec`, a `Box<[T]>`, a [`Buffer`], [`Bytes`] or
/// [`BytesMut`].
///
/// With the `ndarray` feature, that crate's arrays and views are too. One that is not contiguous and
/// row-major is `InvalidArgument`.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer of plain elements in host memory",
    note = "pass a slice, an array, a `Vec` or a `Buffer` of numbers, or of a struct that derives `bytemuck::Pod`",
    note = "on a device, use the `*_into` form of the call, or copy to the host first",
    note = "ndarray's arrays need the `ndarray` feature"
)]
pub trait HostData: Data {}

pub(crate) mod sealed {
    use crate::place::{Locate, Tenure};

    // Free functions, so that they never shadow a method of the user's types.
    pub trait Readable {
        type Place: Locate + 'static;

        /// Empty on a device.
        fn bytes(_this: &Self) -> &[u8] {
            &[]
        }

        fn place(this: &Self, tenure: Tenure) -> Self::Place;
    }

    pub trait Writable: Readable {
        fn bytes_mut(_this: &mut Self) -> &mut [u8] {
            &mut []
        }

        fn place_mut(this: &mut Self, tenure: Tenure) -> Self::Place;
    }
}

/// The bytes of a buffer on the host, or why a call cannot take it.
#[inline]
pub(crate) fn bytes<B: HostData + ?Sized>(data: &B) -> Result<&[u8], String> {
    let source = source(data);
    source.extent().check().map(|()| source.bytes)
}

/// Likewise, to write.
#[inline]
pub(crate) fn bytes_mut<B: HostData + DataMut + ?Sized>(data: &mut B) -> Result<&mut [u8], String> {
    let target = target(data);
    target.extent().check().map(|()| target.bytes)
}

/// A buffer that a call borrows to read.
#[inline(always)]
pub(crate) fn source<B: Data + ?Sized>(data: &B) -> Source<'_, B::Place> {
    Source { place: B::place(data, Tenure::Borrowed), bytes: B::bytes(data) }
}

/// A buffer that a call borrows to write.
#[inline(always)]
pub(crate) fn target<B: DataMut + ?Sized>(data: &mut B) -> Target<'_, B::Place> {
    Target { place: B::place_mut(data, Tenure::Borrowed), bytes: B::bytes_mut(data) }
}

/// Where a buffer lay when the `start_*` call that owns it was made.
pub(crate) struct Placed<B: Data>(B::Place);

impl<B: Data> Placed<B> {
    pub fn to_read(data: &B) -> Self {
        Self(B::place(data, Tenure::Owned))
    }

    pub fn extent<'a>(&self, data: &'a B) -> Extent<'a> {
        Extent::new(B::bytes(data), &self.0)
    }

    pub fn region<'a>(&'a self, data: &'a B) -> Region<'a> {
        self.0.device().map_or(Region::Host(B::bytes(data)), Region::Device)
    }
}

impl<B: DataMut> Placed<B> {
    pub fn to_write(data: &mut B) -> Self {
        Self(B::place_mut(data, Tenure::Owned))
    }

    pub fn region_mut<'a>(&'a self, data: &'a mut B) -> RegionMut<'a> {
        self.0.device().map_or(RegionMut::Host(B::bytes_mut(data)), RegionMut::Device)
    }
}

macro_rules! readable {
    ($([$($generics:tt)*] $type:ty: $element:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Data for $type {
            type Element = $element;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> HostData for $type {}

        impl<$($generics)*> Readable for $type {
            type Place = OnHost;

            #[inline]
            fn bytes(this: &Self) -> &[u8] {
                bytemuck::cast_slice(&this[..])
            }

            #[inline]
            fn place(_: &Self, _: Tenure) -> OnHost {
                OnHost
            }
        }
    )*};
}

macro_rules! writable {
    ($([$($generics:tt)*] $type:ty: $element:ty),*) => {$(
        readable!([$($generics)*] $type: $element);

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> DataMut for $type {}

        impl<$($generics)*> Writable for $type {
            #[inline]
            fn bytes_mut(this: &mut Self) -> &mut [u8] {
                bytemuck::cast_slice_mut(&mut this[..])
            }

            #[inline]
            fn place_mut(_: &mut Self, _: Tenure) -> OnHost {
                OnHost
            }
        }
    )*};
}

readable!([] Bytes: u8);
writable!(
    [] BytesMut: u8,
    [T: Pod + Send + Sync] [T]: T,
    [T: Pod + Send + Sync, const N: usize] [T; N]: T,
    [T: Pod + Send + Sync] Vec<T>: T,
    [T: Pod + Send + Sync] Box<[T]>: T,
    [T: Pod + Send + Sync] Buffer<T>: T
);

macro_rules! reference {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<B: Data + ?Sized> Data for $type {
            type Element = B::Element;
        }

        #[diagnostic::do_not_recommend]
        impl<B: HostData + ?Sized> HostData for $type {}

        impl<B: Data + ?Sized> Readable for $type {
            type Place = B::Place;

            #[inline]
            fn bytes(this: &Self) -> &[u8] {
                B::bytes(this)
            }

            #[inline]
            fn place(this: &Self, tenure: Tenure) -> B::Place {
                B::place(this, tenure)
            }
        }
    )*};
}

reference!(&B, &mut B);

#[diagnostic::do_not_recommend]
impl<B: DataMut + ?Sized> DataMut for &mut B {}

impl<B: DataMut + ?Sized> Writable for &mut B {
    #[inline]
    fn bytes_mut(this: &mut Self) -> &mut [u8] {
        B::bytes_mut(this)
    }

    #[inline]
    fn place_mut(this: &mut Self, tenure: Tenure) -> B::Place {
        B::place_mut(this, tenure)
    }
}
