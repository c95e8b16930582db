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

pub fn combine(operator: Operator, element: ElementType, left: u128, right: u128) -> u128 {
    let partial = partial_type(element);
    if is_float(partial) {
        // `f64` has over twice the precision of `f32`, so rounding twice changes nothing.
        let (left, right) = (to_float(partial, left), to_float(partial, right));
        let result = match operator {
            _ if left.is_nan() || right.is_nan() => f64::NAN,
            Sum | Avg => left + right,
            Prod => left * right,
            Min => std::cmp::min_by(left, right, f64::total_cmp),
            Max => std::cmp::max_by(left, right, f64::total_cmp),
            _ => unreachable!("{operator:?} on floats"),
        };
        return from_float(partial, result);
    }
    let sign = if element.name().starts_with('i') { 1 << (8 * element.size() - 1) } else { 0 };
    let result = match operator {
        Sum => left.wrapping_add(right),
        Prod => left.wrapping_mul(right),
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
    let divisor = if operator == Avg { ranks as f64 } else { 1.0 };
    from_float(element, to_float(partial, bits) / divisor)
}
