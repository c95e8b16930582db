//! What each operator does to two numbers, in forms that the compiler vectorises.

/// The type of a partial result.
pub(super) trait Number: Copy + Default + 'static {
    /// Replaces any NaN by the canonical one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }

    /// Merges two [carries](Operation::carry).
    #[inline(always)]
    fn or(self, _other: Self) -> Self {
        self
    }

    #[inline(always)]
    fn has_top_bit(self) -> bool {
        false
    }
}

/// An operator on partial results of type `T`.
pub(super) trait Operation<T> {
    /// The operation that merges partial results, named so that operators can share its code.
    type Merge: Operation<T>;
    const IDENTITY: T;
    /// Whether `conclude` does anything.
    const CONCLUDES: bool = false;

    /// Whether `carry` does anything.
    const CHECKS: bool = false;

    /// Merges the partial results of so many `ranks` each. May return any NaN for NaN.
    fn apply(left: T, right: T, ranks: [usize; 2]) -> T;

    /// Has its top bit set if `result` has wrapped. It is a number so as to stay in a vector.
    #[inline(always)]
    fn carry(_left: T, _right: T, result: T) -> T {
        result
    }

    #[inline(always)]
    fn conclude(partial: T, _ranks: usize) -> T {
        partial
    }
}

pub(super) struct Sum;
pub(super) struct Prod;
pub(super) struct WrappingSum;
pub(super) struct WrappingProd;
/// The partial results of `Avg`.
pub(super) struct ScaledSum;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct Avg;
pub(super) struct BitAnd;
pub(super) struct BitOr;
pub(super) struct BitXor;

macro_rules! operation {
    ($name:ident, $type:ty, $identity:expr, |$left:ident, $right:ident| $result:expr
        $(, carry: |$wrapped:ident| $carry:expr)?) => {
        impl Operation<$type> for $name {
            type Merge = Self;
            const IDENTITY: $type = $identity;

            #[inline(always)]
            fn apply($left: $type, $right: $type, _: [usize; 2]) -> $type {
                $result
            }

            $(const CHECKS: bool = true;

            #[inline(always)]
            fn carry($left: $type, $right: $type, $wrapped: $type) -> $type {
                $carry
            })?
        }
    };
}

/// Whether a product fits. A wider multiplication vectorises, where there is one.
macro_rules! fits {
    ($left:ident, $right:ident, $product:ident) => {
        $left.checked_mul($right).is_some()
    };
    // A product that has wrapped is off by 2^64 at least, and rounding makes far less of one that fits.
    ($left:ident, $right:ident, $product:ident, f64) => {
        ($left as f64 * $right as f64 - $product as f64).abs() < (1u64 << 63) as f64
    };
    ($left:ident, $right:ident, $product:ident, $wide:ident) => {
        <$wide>::from($left).wrapping_mul($right.into()) == <$wide>::from($product)
    };
}

macro_rules! integers {
    ($($type:ty $(as $wide:ident)?),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn or(self, other: Self) -> Self {
                self | other
            }

            #[inline(always)]
            fn has_top_bit(self) -> bool {
                self.leading_zeros() == 0
            }
        }

        operation!(Sum, $type, 0, |left, right| left.wrapping_add(right), carry: |sum| {
            match <$type>::MIN {
                0 => left & right | (left | right) & !sum,
                _ => (left ^ sum) & (right ^ sum),
            }
        });
        operation!(Prod, $type, 1, |left, right| left.wrapping_mul(right), carry: |_product| {
            let fits = fits!(left, right, _product $(, $wide)?);
            if fits { 0 } else { !0 }
        });
        operation!(Min, $type, <$type>::MAX, |left, right| left.min(right));
        operation!(Max, $type, <$type>::MIN, |left, right| left.max(right));
    )*};
}
integers!(i8 as i16, i16 as i32, i32 as i64, i64 as f64, i128);
integers!(u8 as u16, u16 as u32, u32 as u64, u64 as f64, u128);

/// In two's complement these serve the signed types too.
macro_rules! signless {
    ($($type:ty),*) => {$(
        operation!(WrappingSum, $type, 0, |left, right| left.wrapping_add(right));
        operation!(WrappingProd, $type, 1, |left, right| left.wrapping_mul(right));
        operation!(BitAnd, $type, !0, |left, right| left & right);
        operation!(BitOr, $type, 0, |left, right| left | right);
        operation!(BitXor, $type, 0, |left, right| left ^ right);
    )*};
}
signless!(u8, u16, u32, u64, u128);

macro_rules! float {
    ($type:ident, $canonical_nan:literal) => {
        impl Number for $type {
            #[inline(always)]
            fn canonical(self) -> Self {
                $type::from_bits(if self.is_nan() { $canonical_nan } else { self.to_bits() })
            }
        }

        operation!(Sum, $type, 0.0, |left, right| left + right);
        operation!(Prod, $type, 1.0, |left, right| left * right);
        // The two choices differ only for zeros and NaNs, and there the union of their bits is -0
        // if either is -0, and NaN if either is NaN.
        operation!(Min, $type, $type::INFINITY, |left, right| {
            let one = if left < right { left } else { right };
            let other = if right < left { right } else { left };
            $type::from_bits(one.to_bits() | other.to_bits())
        });
        operation!(Max, $type, $type::NEG_INFINITY, |left, right| {
            -Min::apply(-left, -right, [1, 1])
        });

        // The sum of `n` ranks is kept divided by the next power of two, so that it always fits.
        // That is exact, and so changes no bit of an average, but among the subnormal numbers.
        impl Operation<$type> for ScaledSum {
            type Merge = Self;
            const IDENTITY: $type = 0.0;

            #[inline(always)]
            fn apply(left: $type, right: $type, ranks: [usize; 2]) -> $type {
                let scale = |ranks: usize| ranks.next_power_of_two() as i32 as $type;
                let (of_left, of_right) = (scale(ranks[0]), scale(ranks[1]));
                let shrink = 1.0 / scale(ranks[0] + ranks[1]);
                // Scaling down last keeps the least bits, and first the greatest.
                let sum = left * of_left + right * of_right;
                let scaled = left * (of_left * shrink) + right * (of_right * shrink);
                if sum.abs() < $type::INFINITY { sum * shrink } else { scaled }
            }
        }

        impl Operation<$type> for Avg {
            type Merge = ScaledSum;
            const IDENTITY: $type = 0.0;
            const CONCLUDES: bool = true;

            #[inline(always)]
            fn apply(left: $type, right: $type, ranks: [usize; 2]) -> $type {
                ScaledSum::apply(left, right, ranks)
            }

            #[inline(always)]
            fn conclude(partial: $type, ranks: usize) -> $type {
                partial / (ranks as i32 as $type / ranks.next_power_of_two() as i32 as $type)
            }
        }
    };
}
float!(f32, 0x7fc0_0000);
float!(f64, 0x7ff8_0000_0000_0000);
