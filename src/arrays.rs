//! ndarray's arrays and views as buffers.

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayRef, Dimension};

use crate::{
    Data, DataMut, HostData,
    data::sealed::{Readable, Writable},
    place::{Locate, Tenure},
};

/// A column-major array is contiguous too, but would pair its elements with others on a rank that has rows.
const NOT_STANDARD: &str = "the array is not contiguous and row-major, as a column, a part of each row or a transpose is not. \
                            Pass `as_standard_layout()` of it. To write to it, use such a copy and then `assign`";

pub struct InArray {
    is_standard: bool,
}

impl Locate for InArray {
    fn refusal(&self) -> Option<&'static str> {
        (!self.is_standard).then_some(NOT_STANDARD)
    }
}

macro_rules! arrays {
    ($([$($reads:tt)*] [$($writes:tt)*] $type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Pod + Send + Sync, D: Dimension, $($reads)*> Data for $type where Self: Send + Sync {
            type Element = T;
        }

        #[diagnostic::do_not_recommend]
        impl<T: Pod + Send + Sync, D: Dimension, $($reads)*> HostData for $type where Self: Send + Sync {}

        #[diagnostic::do_not_recommend]
        impl<T: Pod + Send + Sync, D: Dimension, $($writes)*> DataMut for $type where Self: Send + Sync {}

        impl<T: Pod, D: Dimension, $($reads)*> Readable for $type {
            type Place = InArray;

            fn bytes(this: &Self) -> &[u8] {
                bytemuck::cast_slice(this.as_slice().unwrap_or_default())
            }

            fn place(this: &Self, _: Tenure) -> InArray {
                InArray { is_standard: this.is_standard_layout() }
            }
        }

        impl<T: Pod, D: Dimension, $($writes)*> Writable for $type {
            fn bytes_mut(this: &mut Self) -> &mut [u8] {
                bytemuck::cast_slice_mut(this.as_slice_mut().unwrap_or_default())
            }

            fn place_mut(this: &mut Self, tenure: Tenure) -> InArray {
                Self::place(this, tenure)
            }
        }
    )*};
}

arrays!([S: ndarray::Data<Elem = T>] [S: ndarray::DataMut<Elem = T>] ArrayBase<S, D, T>, [] [] ArrayRef<T, D>);
