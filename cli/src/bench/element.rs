//! The types and operators that can be timed, by their names in nccl-tests.

use clap::ValueEnum;
use half::{bf16, f16};
use rankwire::op::{self, Number, Op};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Datatype {
    #[value(alias = "i8")]
    Int8,
    #[value(alias = "u8")]
    Uint8,
    #[value(alias = "i32")]
    Int32,
    #[value(alias = "u32")]
    Uint32,
    #[value(alias = "i64")]
    Int64,
    #[value(alias = "u64")]
    Uint64,
    #[value(aliases = ["f16", "float16"])]
    Half,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(aliases = ["f32", "float32"])]
    Float,
    #[value(aliases = ["f64", "float64"])]
    Double,
}

impl Datatype {
    /// Its name in Rust, and its size.
    pub fn layout(self) -> (&'static str, usize) {
        match self {
            Self::Int8 => ("i8", 1),
            Self::Uint8 => ("u8", 1),
            Self::Int32 => ("i32", 4),
            Self::Uint32 => ("u32", 4),
            Self::Int64 => ("i64", 8),
            Self::Uint64 => ("u64", 8),
            Self::Half => ("f16", 2),
            Self::Bfloat16 => ("bf16", 2),
            Self::Float => ("f32", 4),
            Self::Double => ("f64", 8),
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Half | Self::Bfloat16 | Self::Float | Self::Double)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Redop {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
}

impl Redop {
    pub fn operator(self) -> Op {
        match self {
            Self::Sum => op::Sum,
            Self::Prod => op::Prod,
            Self::Min => op::Min,
            Self::Max => op::Max,
            Self::Avg => op::Avg,
        }
    }

    /// The reference that results are checked against. With no terms, an average is 0.
    pub fn apply(self, terms: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = terms.len().max(1) as f64;
        match self {
            Self::Sum => terms.sum(),
            Self::Prod => terms.product(),
            Self::Min => terms.fold(f64::INFINITY, f64::min),
            Self::Max => terms.fold(f64::NEG_INFINITY, f64::max),
            Self::Avg => terms.sum::<f64>() / count,
        }
    }
}

/// A type of element.
pub trait Element: Number + PartialEq {
    /// The relative error of one rounding.
    const EPSILON: f64;

    /// The nearest. An integer saturates.
    fn of(value: f64) -> Self;

    fn value(self) -> f64;

    /// 1, by way of reading `self`.
    fn rewritten(self) -> Self;
}

macro_rules! elements {
    ($($type:ty: $epsilon:expr, $of:expr, $value:expr, $rewritten:expr;)*) => {$(
        impl Element for $type {
            const EPSILON: f64 = $epsilon;

            fn of(value: f64) -> Self {
                $of(value)
            }

            fn value(self) -> f64 {
                $value(self)
            }

            #[inline]
            fn rewritten(self) -> Self {
                $rewritten(self)
            }
        }
    )*};
    ($($integer:ty),*) => {
        elements!($($integer: 0.0, |it| it as Self, |it| it as f64, |it: Self| Self::from(it != Self::MAX);)*);
    };
}

elements!(i8, u8, i32, u32, i64, u64);
elements! {
    f16: f16::EPSILON.to_f64_const(), f16::from_f64, f16::to_f64, |it: f16| if it.is_nan() { it } else { f16::ONE };
    bf16: bf16::EPSILON.to_f64_const(), bf16::from_f64, bf16::to_f64, |it: bf16| if it.is_nan() { it } else { bf16::ONE };
    f32: f32::EPSILON as f64, |it| it as f32, f64::from, |it| it * 0.0 + 1.0;
    f64: f64::EPSILON, f64::from, f64::from, |it| it * 0.0 + 1.0;
}
