//! What may be passed as a buffer.

use bytemuck::Pod;

use crate::Buffer;

/// Elements that a call reads: a slice, an array, a `Vec`, a `Box<[T]>` or a [`Buffer`].
///
/// This trait is sealed.
pub trait Data: sealed::Read + Send + Sync {
    /// The type of the elements.
    type Element: Pod + Send + Sync;
}

/// [`Data`] that a call may also write.
///
/// This trait is sealed.
pub trait DataMut: Data + sealed::Write {}

pub(crate) mod sealed {
    // Free functions, so that they never shadow a method of the user's types.
    pub trait Read {
        fn bytes(this: &Self) -> &[u8];
    }

    pub trait Write {
        fn bytes_mut(this: &mut Self) -> &mut [u8];
    }
}

#[inline]
pub(crate) fn bytes<B: Data + ?Sized>(data: &B) -> &[u8] {
    sealed::Read::bytes(data)
}

#[inline]
pub(crate) fn bytes_mut<B: DataMut + ?Sized>(data: &mut B) -> &mut [u8] {
    sealed::Write::bytes_mut(data)
}

macro_rules! slice_like {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Pod + Send + Sync, $($generics)*> Data for $type {
            type Element = T;
        }

        impl<T: Pod + Send + Sync, $($generics)*> DataMut for $type {}

        impl<T: Pod, $($generics)*> sealed::Read for $type {
            #[inline]
            fn bytes(this: &Self) -> &[u8] {
                bytemuck::cast_slice(&this[..])
            }
        }

        impl<T: Pod, $($generics)*> sealed::Write for $type {
            #[inline]
            fn bytes_mut(this: &mut Self) -> &mut [u8] {
                bytemuck::cast_slice_mut(&mut this[..])
            }
        }
    )*};
}

slice_like!([] [T], [const N: usize] [T; N], [] Vec<T>, [] Box<[T]>, [] Buffer<T>);

macro_rules! reference {
    ($($type:ty),*) => {$(
        impl<B: Data + ?Sized> Data for $type {
            type Element = B::Element;
        }

        impl<B: Data + ?Sized> sealed::Read for $type {
            #[inline]
            fn bytes(this: &Self) -> &[u8] {
                B::bytes(this)
            }
        }
    )*};
}

reference!(&B, &mut B);

impl<B: DataMut + ?Sized> DataMut for &mut B {}

impl<B: DataMut + ?Sized> sealed::Write for &mut B {
    #[inline]
    fn bytes_mut(this: &mut Self) -> &mut [u8] {
        B::bytes_mut(this)
    }
}
