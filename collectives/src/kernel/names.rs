//! The element types and operators that have built-in kernels.

use strum::{FromRepr, VariantArray, VariantNames};

/// The type of the elements of a reduction.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, VariantArray, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum ElementType {
    /// `i8`
    I8,
    /// `i16`
    I16,
    /// `i32`
    I32,
    /// `i64`
    I64,
    /// `i128`
    I128,
    /// `isize`
    Isize,
    /// `u8`
    U8,
    /// `u16`
    U16,
    /// `u32`
    U32,
    /// `u64`
    U64,
    /// `u128`
    U128,
    /// `usize`
    Usize,
    /// IEEE 754 half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// `f32`
    F32,
    /// `f64`
    F64,
}

impl ElementType {
    /// Every type, each at the index of its discriminant.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// The name of the Rust type, such as `"f32"`.
    pub const fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }

    /// Whether it is no float.
    #[inline]
    pub const fn is_integer(self) -> bool {
        !matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I128 | Self::U128 => 16,
            Self::Isize | Self::Usize => size_of::<usize>(),
        }
    }
}

/// A built-in reduction operator.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, VariantArray, VariantNames)]
pub enum Operator {
    /// Addition. Integers may overflow.
    Sum,
    /// Multiplication. Integers may overflow.
    Prod,
    /// The least value. NaN propagates, and -0 is below +0.
    Min,
    /// The greatest value. NaN propagates, and +0 is above -0.
    Max,
    /// The sum divided by the number of ranks, for floats.
    Avg,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise exclusive or, for integers.
    BitXor,
    /// Modular addition, for integers.
    WrappingSum,
    /// Modular multiplication, for integers.
    WrappingProd,
}

impl Operator {
    /// Every operator, each at the index of its discriminant.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// Whether there is a kernel for that type.
    #[inline]
    pub const fn applies_to(self, element: ElementType) -> bool {
        match self {
            Self::Sum | Self::Prod | Self::Min | Self::Max => true,
            Self::Avg => !element.is_integer(),
            _ => element.is_integer(),
        }
    }

    /// The operator that gives the same bits on `element`, and never reports an overflow.
    pub const fn wrapping(self, element: ElementType) -> Self {
        match self {
            Self::Sum if element.is_integer() => Self::WrappingSum,
            Self::Prod if element.is_integer() => Self::WrappingProd,
            other => other,
        }
    }

    /// The name of the operator, such as `"Sum"`.
    pub const fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }
}
