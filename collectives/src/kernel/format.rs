//! How elements lie in memory, and their conversion to and from partial results.

use super::arithmetic::Number;

/// How many values are converted at a time.
pub(super) const VECTOR: usize = 8;

/// The conversions that an instruction set may have instructions for. The CPU must have that set.
pub(super) trait Conversions {
    #[inline(always)]
    unsafe fn widen_f16(halves: [u16; VECTOR]) -> [f32; VECTOR] {
        map_lanes(halves, f16_to_f32)
    }

    #[inline(always)]
    unsafe fn narrow_f16(floats: [f32; VECTOR]) -> [u16; VECTOR] {
        map_lanes(floats, f32_to_f16)
    }
}

/// A representation of numbers in memory.
pub(super) trait Format {
    /// Has no padding, and every bit pattern is valid.
    type Stored: Copy + Default;
    type Partial: Number + Format<Stored = Self::Partial, Partial = Self::Partial>;

    /// # Safety
    ///
    /// The CPU must have `I`.
    unsafe fn widen<I: Conversions, const N: usize>(
        stored: [Self::Stored; N],
    ) -> [Self::Partial; N];

    /// NaNs must be canonical already.
    ///
    /// # Safety
    ///
    /// The CPU must have `I`.
    unsafe fn narrow<I: Conversions, const N: usize>(
        partials: [Self::Partial; N],
    ) -> [Self::Stored; N];
}

impl<T: Number> Format for T {
    type Stored = T;
    type Partial = T;

    #[inline(always)]
    unsafe fn widen<I: Conversions, const N: usize>(stored: [T; N]) -> [T; N] {
        stored
    }

    #[inline(always)]
    unsafe fn narrow<I: Conversions, const N: usize>(partials: [T; N]) -> [T; N] {
        partials
    }
}

pub(super) struct F16;

impl Format for F16 {
    type Stored = u16;
    type Partial = f32;

    #[inline(always)]
    unsafe fn widen<I: Conversions, const N: usize>(stored: [u16; N]) -> [f32; N] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { map_vectors(stored, I::widen_f16, f16_to_f32) }
    }

    #[inline(always)]
    unsafe fn narrow<I: Conversions, const N: usize>(partials: [f32; N]) -> [u16; N] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { map_vectors(partials, I::narrow_f16, f32_to_f16) }
    }
}

pub(super) struct Bf16;

impl Format for Bf16 {
    type Stored = u16;
    type Partial = f32;

    #[inline(always)]
    unsafe fn widen<I: Conversions, const N: usize>(stored: [u16; N]) -> [f32; N] {
        map_lanes(stored, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn narrow<I: Conversions, const N: usize>(partials: [f32; N]) -> [u16; N] {
        map_lanes(partials, |partial| shift_to_nearest_even(partial.to_bits(), 16) as u16)
    }
}

/// Unlike `array::map` this is always inlined, so it takes on its caller's instruction set.
#[inline(always)]
pub(super) fn map_lanes<T: Copy, U: Copy + Default, const N: usize>(
    lanes: [T; N],
    convert: impl Fn(T) -> U,
) -> [U; N] {
    let mut converted = [U::default(); N];
    for lane in 0..N {
        converted[lane] = convert(lanes[lane]);
    }
    converted
}

/// Converts the whole vectors with `vector`, which must be safe to call, and the rest with `lane`.
#[inline(always)]
unsafe fn map_vectors<T: Copy, U: Copy + Default, const N: usize>(
    lanes: [T; N],
    vector: unsafe fn([T; VECTOR]) -> [U; VECTOR],
    lane: impl Fn(T) -> U,
) -> [U; N] {
    let mut converted = [U::default(); N];
    let ((vectors, rest), (sources, source_rest)) = (converted.as_chunks_mut(), lanes.as_chunks());
    for (to, &from) in vectors.iter_mut().zip(sources) {
        // SAFETY: the caller vouches for it.
        *to = unsafe { vector(from) };
    }
    for (to, &from) in rest.iter_mut().zip(source_rest) {
        *to = lane(from);
    }
    converted
}

/// How many more mantissa bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between the exponent biases, in the place of an `f32` exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_SIGN: u32 = 0x8000;
const F16_MIN_NORMAL: u32 = 0x0400;
const F16_INFINITY: u32 = 0x7c00;
const F16_NAN: u32 = 0x7e00;
/// The last mantissa bit of this number is worth the least subnormal `f16`, so the FPU converts
/// subnormals when it adds or subtracts it.
const SUBNORMAL_SCALE: f32 = 0.5;

/// Computes every case and then selects, since branches would not vectorise.
#[inline(always)]
pub(super) fn f16_to_f32(bits: u16) -> f32 {
    let sign = u32::from(bits) & F16_SIGN;
    let magnitude = u32::from(bits) & !F16_SIGN;
    let subnormal = f32::from_bits(SUBNORMAL_SCALE.to_bits() | magnitude) - SUBNORMAL_SCALE;
    let rebias = if magnitude >= F16_INFINITY { 2 * REBIAS } else { REBIAS };
    let normal = (magnitude << EXTRA_BITS) + rebias;
    let widened = if magnitude < F16_MIN_NORMAL { subnormal.to_bits() } else { normal };
    f32::from_bits(sign << 16 | widened)
}

/// Computes every case and then selects, since branches would not vectorise.
#[inline(always)]
pub(super) fn f32_to_f16(value: f32) -> u16 {
    let sign = (value.to_bits() >> 16) & F16_SIGN;
    let magnitude = value.abs();
    let subnormal = (magnitude + SUBNORMAL_SCALE).to_bits().wrapping_sub(SUBNORMAL_SCALE.to_bits());
    let normal = shift_to_nearest_even(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS);
    let min_normal = f32::from_bits((F16_MIN_NORMAL << EXTRA_BITS) + REBIAS);
    let rounded = if magnitude < min_normal { subnormal } else { normal.min(F16_INFINITY) };
    (sign | if value.is_nan() { F16_NAN } else { rounded }) as u16
}

#[inline(always)]
fn shift_to_nearest_even(bits: u32, shift: u32) -> u32 {
    let below_half = (1 << (shift - 1)) - 1;
    let odd = (bits >> shift) & 1;
    bits.wrapping_add(below_half + odd) >> shift
}
