//! An operator on one element type, over byte slices. All of the algorithms' `unsafe` is here.

use std::marker::PhantomData;

use bytemuck::Pod;
use rankwire_core::group::Overflow;
use rankwire_transport_api::span::Span;
use smallvec::SmallVec;

use crate::kernel::{ElementType, Kernel, Operator};

/// A user's associative function, with its element type erased.
pub trait Combine: Sync {
    /// The size of an element.
    fn element_size(&self) -> usize;

    /// Computes `out[i] = f(left[i], right[i])`.
    ///
    /// # Safety
    /// As for [`Kernel::combine`].
    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, count: usize);
}

/// A function on `T`, as a [`Combine`].
#[derive(Clone, Copy)]
pub struct Custom<T, F>(F, PhantomData<fn(T) -> T>);

impl<T, F> Custom<T, F> {
    /// Wraps `function`.
    pub const fn new(function: F) -> Self {
        Self(function, PhantomData)
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Combine for Custom<T, F> {
    fn element_size(&self) -> usize {
        size_of::<T>()
    }

    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, count: usize) {
        let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        for index in 0..count {
            // SAFETY: the caller vouches for `count` elements, and any bytes are a valid `T`.
            unsafe {
                let result =
                    self.0(left.add(index).read_unaligned(), right.add(index).read_unaligned());
                out.add(index).write_unaligned(result);
            }
        }
    }
}

/// How to reduce.
#[derive(Clone, Copy)]
pub enum Reduction<'a> {
    /// A built-in operator, and where it notes an overflow. These all commute.
    Builtin(Operator, &'static Kernel, Option<&'a Overflow>),
    /// A function whose operands must keep rank order.
    Custom(&'a dyn Combine),
}

/// Where an operand goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    Right,
}

impl<'a> Reduction<'a> {
    #[inline]
    pub(crate) fn can_overflow(self) -> bool {
        matches!(self, Self::Builtin(_, kernel, _) if kernel.can_overflow)
    }

    /// The same, which notes an overflow there.
    #[inline]
    pub(crate) fn noting(self, overflow: Option<&'a Overflow>) -> Self {
        match self {
            Self::Builtin(operator, kernel, _) => Self::Builtin(operator, kernel, overflow),
            custom => custom,
        }
    }

    #[inline]
    pub(crate) fn note(self, has_overflowed: bool) {
        if let Self::Builtin(_, _, Some(overflow)) = self {
            overflow.note(has_overflowed);
        }
    }

    /// A built-in operator, if it applies to the type.
    #[inline]
    pub fn builtin(operator: Operator, element: ElementType) -> Option<Self> {
        Kernel::builtin(operator, element).map(|kernel| Self::Builtin(operator, kernel, None))
    }

    /// The operator, if it is built in.
    #[inline]
    pub fn operator(self) -> Option<Operator> {
        match self {
            Self::Builtin(operator, ..) => Some(operator),
            Self::Custom(_) => None,
        }
    }

    /// Whether the operands may come in any order.
    #[inline]
    pub(crate) fn commutes(self) -> bool {
        matches!(self, Self::Builtin(..))
    }

    #[inline]
    pub(crate) fn element_size(self) -> usize {
        match self {
            Self::Builtin(_, kernel, _) => kernel.element_size,
            Self::Custom(function) => function.element_size(),
        }
    }

    #[inline]
    pub(crate) fn partial_size(self) -> usize {
        match self {
            Self::Builtin(_, kernel, _) => kernel.partial_size,
            Self::Custom(function) => function.element_size(),
        }
    }

    /// Whether partial results are twice as long as elements. Otherwise they are as long.
    #[inline]
    pub(crate) fn widens(self) -> bool {
        self.partial_size() != self.element_size()
    }

    /// The length of the partial results for `len` bytes of elements.
    #[inline]
    pub(crate) fn widened(self, len: usize) -> usize {
        len << u32::from(self.widens())
    }

    #[inline]
    pub(crate) fn widen(self, partials: &mut [u8], elements: Span<'_>) {
        assert_eq!(partials.len(), self.widened(elements.len()));
        match self {
            Self::Builtin(_, kernel, _) if self.widens() => {
                let count = elements.len() / kernel.element_size;
                // SAFETY: the lengths were checked, and a span never overlaps a `&mut`.
                unsafe { kernel.widen(partials.as_mut_ptr(), elements.as_ptr(), count) }
            }
            _ => elements.copy_to(partials),
        }
    }

    /// Combines the partial results of so many `ranks` each. An operand that is `None` is `out` itself.
    #[inline]
    pub(crate) fn combine(
        self,
        out: &mut [u8],
        operands: [Option<Span<'_>>; 2],
        ranks: [usize; 2],
    ) {
        let (count, len, out) = (out.len() / self.partial_size(), out.len(), out.as_mut_ptr());
        let [left, right] = operands.map(|operand| pointer(operand, out, len));
        // SAFETY: each operand has the length of `out`, and is `out` or does not overlap it.
        unsafe {
            match self {
                Self::Builtin(_, kernel, _) => {
                    self.note(kernel.combine(out, left, right, count, ranks))
                }
                Self::Custom(function) => function.combine(out, left, right, count),
            }
        }
    }

    /// Combines `other`, on that `side`, into `partials`. Each comes with its number of ranks.
    #[inline(always)]
    pub(crate) fn absorb(
        self,
        (partials, held): (&mut [u8], usize),
        (other, added): (Span<'_>, usize),
        side: Side,
    ) {
        match side {
            Side::Left => self.combine(partials, [Some(other), None], [added, held]),
            Side::Right => self.combine(partials, [None, Some(other)], [held, added]),
        }
    }

    /// Turns the partial results of `ranks` ranks into elements. `None` does so in place.
    #[inline]
    pub(crate) fn finish(self, out: &mut [u8], partials: Option<Span<'_>>, ranks: usize) {
        match (self, partials) {
            (Self::Builtin(_, kernel, _), _) if kernel.needs_finish() => {
                assert!(partials.is_some() || !self.widens());
                let (count, len) = (out.len() / kernel.element_size, self.widened(out.len()));
                let out = out.as_mut_ptr();
                // SAFETY: the source holds `count` partial results, and is `out` only if they are
                // as long as elements.
                unsafe { kernel.finish(out, pointer(partials, out, len), count, ranks) }
            }
            (_, Some(partials)) => partials.copy_to(out),
            (_, None) => {}
        }
    }

    /// Whether [`fold`](Self::fold) takes this many sources.
    pub(crate) fn can_fold(self, sources: usize) -> bool {
        sources == 2 || self.operator().is_some()
    }

    /// The whole reduction of every rank's elements, in one pass. A source that is `None` is `out`.
    pub(crate) fn fold(self, out: &mut [u8], sources: &[Option<Span<'_>>]) {
        match self {
            Self::Custom(_) => self.combine(out, sources.try_into().expect("two sources"), [1, 1]),
            Self::Builtin(_, kernel, _) => {
                let (count, len, out) =
                    (out.len() / kernel.element_size, out.len(), out.as_mut_ptr());
                let sources: SmallVec<[_; 8]> =
                    sources.iter().map(|&source| pointer(source, out, len)).collect();
                // SAFETY: each source has the length of `out`, and is `out` or does not overlap it.
                self.note(unsafe { kernel.fold(out, &sources, count) });
            }
        }
    }

    /// Combines each element of `right` into that of `out`. Returns whether one has overflowed.
    pub fn accumulate(self, out: &mut [u8], right: &[u8]) -> bool {
        let overflow = Overflow::default();
        self.noting(Some(&overflow)).fold(out, &[None, Some(right.into())]);
        overflow.is_set()
    }

    /// Fills `out` with the identity, if the operator has a known one.
    pub(crate) fn identity(self, out: &mut [u8]) {
        if let Self::Builtin(_, kernel, _) = self {
            kernel.identity(out);
        }
    }
}

#[inline]
fn pointer(operand: Option<Span<'_>>, out: *mut u8, len: usize) -> *const u8 {
    operand.map_or(out, |operand| {
        assert_eq!(operand.len(), len);
        operand.as_ptr()
    })
}
