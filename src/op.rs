//! Reduction operators.
//!
//! Every rank gets the same bits, and gets them again in a run with the same version, settings,
//! placement, length and kinds of buffer. Partial results of `f16` and `bf16` stay `f32`, and are
//! rounded once.
//!
//! If a [`Sum`] or a [`Prod`] of integers does not fit, or a partial one over some of the ranks, the
//! call gives `Overflow`, and the group is not broken. Every rank of an allreduce gets that error. In
//! the other reductions, those whose result is wrong get it, and others may.

#![allow(non_upper_case_globals)]

use std::any::type_name;

use bytemuck::Pod;
use derive_more::Debug;
use half::{bf16, f16};
use num_complex::Complex;
use rankwire_collectives::{
    Custom, Element, Reduction,
    kernel::{ElementType, Operator as Builtin},
};

/// A built-in operator. It applies to every [`Numeric`] type, except where its constant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[debug("{}", _0.name())]
pub struct Op(pub(crate) Builtin);

/// The sum. Integers that do not fit are an error.
pub const Sum: Op = Op(Builtin::Sum);
/// The product. Integers that do not fit are an error.
pub const Prod: Op = Op(Builtin::Prod);
/// The sum, modulo the range of the type. For integers only.
pub const WrappingSum: Op = Op(Builtin::WrappingSum);
/// The product, modulo the range of the type. For integers only.
pub const WrappingProd: Op = Op(Builtin::WrappingProd);
/// The least. A NaN wins over every number.
pub const Min: Op = Op(Builtin::Min);
/// The greatest. A NaN wins over every number.
pub const Max: Op = Op(Builtin::Max);
/// The sum, divided by the number of ranks in it, even where that sum would not fit. For floats only.
pub const Avg: Op = Op(Builtin::Avg);
/// Bitwise and. For integers only.
pub const BitAnd: Op = Op(Builtin::BitAnd);
/// Bitwise or. For integers only.
pub const BitOr: Op = Op(Builtin::BitOr);
/// Bitwise exclusive or. For integers only.
pub const BitXor: Op = Op(Builtin::BitXor);

/// An integer of any width, `f16`, `bf16`, `f32` or `f64`.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not one of Rankwire's number types",
    note = "use an integer, `f16`, `bf16`, `f32` or `f64`"
)]
pub trait Number: Numeric + PartialOrd {}

/// A [`Number`], a [`Complex`] one, or an array of those. Arrays are reduced entry by entry.
///
/// Complex numbers take [`Sum`], [`WrappingSum`] and [`Avg`].
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not made of numbers",
    note = "use an integer, a float, a `Complex`, or an array of those, such as `[f64; 3]`"
)]
pub trait Numeric: Pod + Send + Sync + sealed::Typed {}

/// A way to reduce elements of type `T`: an [`Op`], or what [`from_fn`] returns.
///
/// This trait is sealed, and the items of its private supertraits are not a stable interface.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce elements of type `{T}`",
    note = "`Sum` and the other built-in operators take numbers, `Complex` ones, and arrays of those",
    note = "for a struct, derive `bytemuck::Pod` and pass `rankwire::op::from_fn(|a, b| ..)`, which any closure needs round it",
    note = "for a `bool`, use `all` or `any`. For a value with its rank, use `min_loc` or `max_loc`"
)]
pub trait Operator<T>: Send + Sync + sealed::Reduces<T> {}

pub(crate) mod sealed {
    use super::{Element, ElementType, Reduction};

    pub trait Typed {
        #[doc(hidden)]
        const RANKWIRE_ELEMENT: ElementType;
        #[doc(hidden)]
        const RANKWIRE_IS_COMPLEX: bool = false;
        /// How many real or complex numbers it has, if it is an array.
        #[doc(hidden)]
        const RANKWIRE_LEN: Option<usize> = None;

        /// Appends the length of each of its axes.
        #[doc(hidden)]
        fn rankwire_axes(_shape: &mut Vec<usize>) {}
    }

    pub trait Reduces<T>: Send + Sync {
        /// Whether it runs none of the program's code.
        #[doc(hidden)]
        const IS_BUILT_IN: bool = true;

        /// An error says why the operator does not apply.
        #[doc(hidden)]
        fn reduction(this: &Self) -> Result<Reduction<'_>, String>;

        /// The element type, as the operator sees it.
        #[doc(hidden)]
        fn element() -> Element;

        /// Whether there is a `reduction`, which this tells without looking it up.
        #[doc(hidden)]
        fn check(_this: &Self) -> Result<(), String> {
            Ok(())
        }
    }
}

macro_rules! numbers {
    ($($type:ty: $name:ident),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Number for $type {}

        #[diagnostic::do_not_recommend]
        impl Numeric for $type {}

        impl sealed::Typed for $type {
            const RANKWIRE_ELEMENT: ElementType = ElementType::$name;
        }
    )*};
}

numbers!(i8: I8, i16: I16, i32: I32, i64: I64, i128: I128, isize: Isize);
numbers!(u8: U8, u16: U16, u32: U32, u64: U64, u128: U128, usize: Usize);
numbers!(f16: F16, bf16: Bf16, f32: F32, f64: F64);

#[diagnostic::do_not_recommend]
impl<T: Number> Numeric for Complex<T> {}

impl<T: Number> sealed::Typed for Complex<T> {
    const RANKWIRE_ELEMENT: ElementType = T::RANKWIRE_ELEMENT;
    const RANKWIRE_IS_COMPLEX: bool = true;
}

#[diagnostic::do_not_recommend]
impl<T: Numeric, const N: usize> Numeric for [T; N] {}

impl<T: Numeric, const N: usize> sealed::Typed for [T; N] {
    const RANKWIRE_ELEMENT: ElementType = T::RANKWIRE_ELEMENT;
    const RANKWIRE_IS_COMPLEX: bool = T::RANKWIRE_IS_COMPLEX;
    const RANKWIRE_LEN: Option<usize> = Some(match T::RANKWIRE_LEN {
        Some(len) => N * len,
        None => N,
    });

    fn rankwire_axes(shape: &mut Vec<usize>) {
        shape.push(N);
        T::rankwire_axes(shape);
    }
}

impl Op {
    /// Whether it may work on the real and the imaginary parts apart.
    #[inline]
    fn suits<T: Numeric>(self) -> bool {
        !T::RANKWIRE_IS_COMPLEX || [Sum, WrappingSum, Avg].contains(&self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Numeric> Operator<T> for Op {}

impl<T: Numeric> sealed::Reduces<T> for Op {
    #[inline]
    fn element() -> Element {
        let name = type_name::<T>();
        Element::compound(T::RANKWIRE_ELEMENT, T::RANKWIRE_IS_COMPLEX, T::RANKWIRE_LEN, name)
    }

    #[inline]
    fn check(this: &Self) -> Result<(), String> {
        match this.0.applies_to(T::RANKWIRE_ELEMENT) && this.suits::<T>() {
            true => Ok(()),
            false => <Self as sealed::Reduces<T>>::reduction(this).map(drop),
        }
    }

    #[inline]
    fn reduction(this: &Self) -> Result<Reduction<'_>, String> {
        if !this.suits::<T>() {
            return Err(format!(
                "{this:?} does not apply to complex numbers. Pass a function, such as `op::from_fn(|a, b| a * b)`"
            ));
        }
        Reduction::builtin(this.0, T::RANKWIRE_ELEMENT).ok_or_else(|| {
            let kind = if *this == Avg { "floats" } else { "integers" };
            format!("{this:?} applies to {kind}, and the elements are {}", type_name::<T>())
        })
    }
}

/// Stands for the operator in a call that has none.
impl<T: Pod> sealed::Reduces<T> for Reduction<'static> {
    #[inline]
    fn element() -> Element {
        Element::of::<T>()
    }

    fn reduction(this: &Self) -> Result<Reduction<'_>, String> {
        Ok(*this)
    }
}

/// An operator made of a function, by [`from_fn`].
#[derive(Clone, Copy, Debug)]
#[debug("FromFn {{ .. }}")]
pub struct FromFn<T, F>(Custom<T, F>);

/// An operator on any plain type.
///
/// `function` must be associative, and the same on every rank. It need not commute: its left
/// operand always comes from lower ranks than its right. It must not call into Rankwire.
///
/// ```
/// # rankwire::block_on(rankwire::local(3, |world| async move {
/// // The greatest value, and the first rank that has it.
/// let argmax = rankwire::op::from_fn(|a: [u32; 2], b| if b[0] > a[0] { b } else { a });
/// let own = [[5, 9, 9][world.rank()], world.rank() as u32];
/// assert_eq!(world.allreduce_value(own, argmax).await?, [9, 1]);
/// # Ok(()) })).unwrap();
/// ```
pub fn from_fn<T: Pod, F: Fn(T, T) -> T + Send + Sync>(function: F) -> FromFn<T, F> {
    FromFn(Custom::new(function))
}

#[diagnostic::do_not_recommend]
impl<T: Pod, F: Fn(T, T) -> T + Send + Sync> Operator<T> for FromFn<T, F> {}

impl<T: Pod, F: Fn(T, T) -> T + Send + Sync> sealed::Reduces<T> for FromFn<T, F> {
    const IS_BUILT_IN: bool = false;

    fn element() -> Element {
        Element::of::<T>()
    }

    fn reduction(this: &Self) -> Result<Reduction<'_>, String> {
        Ok(Reduction::Custom(&this.0))
    }
}
