//! What each computing instruction does, to many threads' registers at once.

use std::{cell::Cell, cmp::Ordering};

use half::f16;

use super::{Class, Operation, Operation::*, Type};

/// One register of each thread that runs.
pub(super) type Lanes<'a> = &'a [Cell<u64>];

#[derive(Default)]
pub(super) struct Operands<'a> {
    pub out: Lanes<'a>,
    pub inputs: [Lanes<'a>; 4],
    pub carry: Lanes<'a>,
}

impl Operands<'_> {
    #[inline(always)]
    fn each(&self, compute: impl Fn(u64, u64, u64, u64) -> u64) {
        let length = self.out.len();
        let [a, b, c, d] = self.inputs;
        let (a, b, c, d) = (&a[..length], &b[..length], &c[..length], &d[..length]);
        for lane in 0..length {
            self.out[lane].set(compute(a[lane].get(), b[lane].get(), c[lane].get(), d[lane].get()));
        }
    }

    #[inline(always)]
    fn pairs(&self, compute: impl Fn(u64, u64) -> u64) {
        self.each(|a, b, _, _| compute(a, b));
    }
}

pub(super) fn is_known(operation: Operation, of: Type) -> bool {
    compute(operation, of, &Operands::default()).is_some()
}

/// Gives `None` if the interpreter does not know the operation for this type.
pub(super) fn compute(operation: Operation, of: Type, operands: &Operands) -> Option<()> {
    match (operation, of.class, of.bits) {
        (Move, ..) => operands.pairs(|a, _| a),
        (Select, ..) => operands.each(|a, b, choice, _| if choice & 1 == 1 { a } else { b }),
        (Convert { from }, ..) => convert(from, of, operands)?,
        (_, Class::Float, 32) => on_f32(operation, operands)?,
        (_, Class::Float, 64) => on_f64(operation, operands)?,
        (_, Class::Float, _) => return None,
        _ => on_integers(operation, of, operands)?,
    }
    Some(())
}

fn holds(cases: u8, order: Option<Ordering>) -> u64 {
    u64::from(cases >> order.map_or(3, |order| order as i32 + 1) & 1)
}

fn on_integers(operation: Operation, of: Type, operands: &Operands) -> Option<()> {
    let (mask, sign, bits, extend) = (of.mask(), of.sign(), of.bits, of.extender());
    // Orders as an unsigned number does.
    let key = |value: u64| (value & mask) ^ sign;
    let distance = |value: u64| (value as u32).min(64);
    match operation {
        Pack => operands.pairs(|low, high| low & mask >> (bits / 2) | high << (bits / 2)),
        Add => operands.pairs(u64::wrapping_add),
        AddSettingCarry | AddWithCarry => {
            let [a, b, ..] = operands.inputs;
            for (lane, carry) in operands.carry.iter().enumerate() {
                let carried = if matches!(operation, AddWithCarry) { carry.get() } else { 0 };
                let terms = [a[lane].get() & mask, b[lane].get() & mask, carried];
                let sum: u128 = terms.into_iter().map(u128::from).sum();
                operands.out[lane].set(sum as u64);
                carry.set((sum >> bits) as u64);
            }
        }
        Subtract => operands.pairs(u64::wrapping_sub),
        CountLeadingZeros => {
            operands.pairs(|a, _| ((a & mask).leading_zeros() - (64 - bits)).into())
        }
        Multiply => operands.pairs(u64::wrapping_mul),
        MultiplyAdd => operands.each(|a, b, c, _| a.wrapping_mul(b).wrapping_add(c)),
        MultiplyWide => operands.pairs(|a, b| extend(a).wrapping_mul(extend(b))),
        MultiplyHigh if sign == 0 => {
            operands.pairs(|a, b| ((u128::from(a & mask) * u128::from(b & mask)) >> bits) as u64);
        }
        MultiplyHigh => operands.pairs(|a, b| {
            ((i128::from(extend(a) as i64) * i128::from(extend(b) as i64)) >> bits) as u64
        }),
        Min => operands.pairs(|a, b| if key(a) < key(b) { a } else { b }),
        Max => operands.pairs(|a, b| if key(a) < key(b) { b } else { a }),
        And => operands.pairs(|a, b| a & b),
        Or => operands.pairs(|a, b| a | b),
        Xor => operands.pairs(|a, b| a ^ b),
        Not => operands.pairs(|a, _| !a),
        ShiftLeft => operands.pairs(|a, by| a.unbounded_shl(distance(by))),
        ShiftRight if sign == 0 => operands.pairs(|a, by| (a & mask).unbounded_shr(distance(by))),
        ShiftRight => operands.pairs(|a, by| (extend(a) as i64).unbounded_shr(distance(by)) as u64),
        Permute => operands.each(|low, high, selectors, _| {
            let bytes = low & mask | high << 32;
            let pick = |place: u64| {
                let selector = selectors >> (4 * place);
                let byte = (bytes >> (8 * (selector & 7))) as i8;
                u64::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * place)
            };
            pick(0) | pick(1) | pick(2) | pick(3)
        }),
        InsertField => operands.each(|field, whole, start, length| {
            let (start, length) = (start as u32 & 0xff, length as u32 & 0xff);
            let place = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            whole & !place | field.unbounded_shl(start) & place
        }),
        Compare(cases) => operands.pairs(|a, b| holds(cases, Some(key(a).cmp(&key(b))))),
        _ => return None,
    }
    Some(())
}

macro_rules! floats {
    ($name:ident, $write:ident, $float:ident) => {
        /// A device's NaN is not the host's, so a kernel that relied on it would show.
        fn $write(value: $float) -> u64 {
            let nan = u64::MAX >> (65 - 8 * size_of::<$float>());
            if value.is_nan() { nan } else { value.to_bits().into() }
        }

        fn $name(operation: Operation, operands: &Operands) -> Option<()> {
            let read = |bits: u64| $float::from_bits(bits as _);
            match operation {
                Add => operands.pairs(|a, b| $write(read(a) + read(b))),
                Multiply => operands.pairs(|a, b| $write(read(a) * read(b))),
                Divide => operands.pairs(|a, b| $write(read(a) / read(b))),
                Subtract => operands.pairs(|a, b| $write(read(a) - read(b))),
                Reciprocal => operands.pairs(|a, _| $write(1.0 / read(a))),
                Negate => operands.pairs(|a, _| $write(-read(a))),
                Compare(cases) => {
                    operands.pairs(|a, b| holds(cases, read(a).partial_cmp(&read(b))))
                }
                _ => return None,
            }
            Some(())
        }
    };
}
floats!(on_f32, write_f32, f32);
floats!(on_f64, write_f64, f64);

fn convert(from: Type, to: Type, operands: &Operands) -> Option<()> {
    use Class::{Float, Signed, Unsigned};
    let (read, write) = (from.extender(), to.extender());
    match ((from.class, from.bits), (to.class, to.bits)) {
        ((Signed | Unsigned, _), (Signed | Unsigned, _)) => operands.pairs(|a, _| write(read(a))),
        ((Unsigned, _), (Float, 32)) => operands.pairs(|a, _| write_f32(read(a) as f32)),
        ((Unsigned, _), (Float, 64)) => operands.pairs(|a, _| write_f64(read(a) as f64)),
        ((Float, 16), (Float, 32)) => {
            operands.pairs(|a, _| write_f32(f16::from_bits(a as u16).to_f32()));
        }
        ((Float, 32), (Float, 16)) => operands.pairs(|a, _| {
            let value = f32::from_bits(a as u32);
            if value.is_nan() { 0x7fff } else { f16::from_f32(value).to_bits().into() }
        }),
        _ => return None,
    }
    Some(())
}
