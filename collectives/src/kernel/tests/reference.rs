//! One value at a time, in wider types, sharing no code with the kernels. A value is its bits.

use half::{bf16, f16};

use crate::kernel::ElementType::{self, *};
use crate::kernel::Operator::{self, *};

pub fn is_float(element: ElementType) -> bool {
    matches!(element, F16 | Bf16 | F32 | F64)
}

pub fn partial_type(element: ElementType) -> ElementType {
    if matches!(element, F16 | Bf16) { F32 } else { element }
}

pub fn mask(element: ElementType) -> u128 {
    u128::MAX >> (128 - 8 * element.size())
}

pub fn to_float(element: ElementType, bits: u128) -> f64 {
    match element {
        F16 => f16::from_bits(bits as u16).to_f64(),
        Bf16 => bf16::from_bits(bits as u16).to_f64(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

pub fn from_float(element: ElementType, value: f64) -> u128 {
    match element {
        F16 if value.is_nan() => 0x7e00,
        Bf16 if value.is_nan() => 0x7fc0,
        F32 if value.is_nan() => 0x7fc0_0000,
        _ if value.is_nan() => 0x7ff8 << 48,
        F16 => f16::from_f32(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits().into(),
    }
}

pub fn widen(element: ElementType, bits: u128) -> u128 {
    if matches!(element, F16 | Bf16) { from_float(F32, to_float(element, bits)) } else { bits }
}

fn scale(ranks: usize) -> f64 {
    ranks.next_power_of_two() as f64
}

/// Whether a sum or a product does not fit, by the standard library's checked arithmetic.
pub fn overflows(operator: Operator, element: ElementType, left: u128, right: u128) -> bool {
    macro_rules! checked {
        ($type:ty) => {
            match operator {
                Sum => (left as $type).checked_add(right as $type).is_none(),
                Prod => (left as $type).checked_mul(right as $type).is_none(),
                _ => false,
            }
        };
    }
    match element {
        I8 => checked!(i8),
        I16 => checked!(i16),
        I32 => checked!(i32),
        I64 => checked!(i64),
        I128 => checked!(i128),
        Isize => checked!(isize),
        U8 => checked!(u8),
        U16 => checked!(u16),
        U32 => checked!(u32),
        U64 => checked!(u64),
        U128 => checked!(u128),
        Usize => checked!(usize),
        F16 | Bf16 | F32 | F64 => false,
    }
}

pub fn combine(
    operator: Operator,
    element: ElementType,
    [left, right]: [u128; 2],
    ranks: [usize; 2],
) -> u128 {
    let partial = partial_type(element);
    if is_float(partial) {
        // `f64` has over twice the precision of `f32`, so rounding twice changes nothing.
        let (left, right) = (to_float(partial, left), to_float(partial, right));
        let result = match operator {
            _ if left.is_nan() || right.is_nan() => f64::NAN,
            Sum => left + right,
            Avg => {
                let round = |value| to_float(partial, from_float(partial, value));
                let sum = |factor: f64| {
                    let terms =
                        [left * (scale(ranks[0]) * factor), right * (scale(ranks[1]) * factor)];
                    round(round(terms[0]) + round(terms[1]))
                };
                let shrink = 1.0 / scale(ranks[0] + ranks[1]);
                if sum(1.0).is_finite() { sum(1.0) * shrink } else { sum(shrink) }
            }
            Prod => left * right,
            Min => std::cmp::min_by(left, right, f64::total_cmp),
            Max => std::cmp::max_by(left, right, f64::total_cmp),
            _ => unreachable!("{operator:?} on floats"),
        };
        return from_float(partial, result);
    }
    let sign = if element.name().starts_with('i') { 1 << (8 * element.size() - 1) } else { 0 };
    let result = match operator {
        Sum | WrappingSum => left.wrapping_add(right),
        Prod | WrappingProd => left.wrapping_mul(right),
        Min => std::cmp::min_by_key(left, right, |bits| bits ^ sign),
        Max => std::cmp::max_by_key(left, right, |bits| bits ^ sign),
        BitAnd => left & right,
        BitOr => left | right,
        BitXor => left ^ right,
        Avg => unreachable!("Avg on integers"),
    };
    result & mask(element)
}

pub fn finish(operator: Operator, element: ElementType, bits: u128, ranks: usize) -> u128 {
    let partial = partial_type(element);
    if operator != Avg && partial == element {
        return bits;
    }
    let divisor = if operator == Avg { ranks as f64 / scale(ranks) } else { 1.0 };
    from_float(element, to_float(partial, bits) / divisor)
}
