//! What each operator does to two numbers, in forms that the compiler vectorises.

/// The type of a partial result.
pub(super) trait Number: Copy + Default + 'static {
    /// Replaces any NaN by the canonical one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

/// An operator on partial results of type `T`.
pub(super) trait Operation<T> {
    /// The operation that merges partial results, named so that operators can share its code.
    type Merge: Operation<T>;
    const IDENTITY: T;
    /// Whether `conclude` does anything.
    const CONCLUDES: bool = false;

    /// May return any NaN where the result is NaN.
    fn apply(left: T, right: T) -> T;

    #[inline(always)]
    fn conclude(partial: T, _ranks: usize) -> T {
        partial
    }
}

pub(super) struct Sum;
pub(super) struct Prod;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct Avg;
pub(super) struct BitAnd;
pub(super) struct BitOr;
pub(super) struct BitXor;

macro_rules! operation {
    ($name:ident, $type:ty, $identity:expr, |$left:ident, $right:ident| $result:expr) => {
        impl Operation<$type> for $name {
            type Merge = Self;
            const IDENTITY: $type = $identity;

            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $result
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {}
        operation!(Min, $type, <$type>::MAX, |left, right| left.min(right));
        operation!(Max, $type, <$type>::MIN, |left, right| left.max(right));
    )*};
}
integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// In two's complement these serve the signed types too.
macro_rules! signless {
    ($($type:ty),*) => {$(
        operation!(Sum, $type, 0, |left, right| left.wrapping_add(right));
        operation!(Prod, $type, 1, |left, right| left.wrapping_mul(right));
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
        operation!(Max, $type, $type::NEG_INFINITY, |left, right| -Min::apply(-left, -right));

        impl Operation<$type> for Avg {
            type Merge = Sum;
            const IDENTITY: $type = 0.0;
            const CONCLUDES: bool = true;

            #[inline(always)]
            fn apply(left: $type, right: $type) -> $type {
                left + right
            }

            #[inline(always)]
            fn conclude(partial: $type, ranks: usize) -> $type {
                partial / ranks as $type
            }
        }
    };
}
float!(f32, 0x7fc0_0000);
float!(f64, 0x7ff8_0000_0000_0000);
