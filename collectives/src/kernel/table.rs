//! Assembles the kernels, and hands out only those that this CPU can run.

use super::arithmetic::{
    Avg, BitAnd, BitOr, BitXor, Max, Min, Operation, Prod, Sum, WrappingProd, WrappingSum,
};
use super::format::{Bf16, F16, Format};
use super::instruction_set::{Baseline, InstructionSet};
use super::pass::Reduce;
use super::tiles::fold_in_tiles;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{ElementType, Kernel, Operator};

/// The partial results of one block: few enough for registers, enough to hide the loop's overhead.
const BLOCK_BYTES: usize = 128;

/// Finds a kernel of one instruction set.
pub(super) type Lookup = fn(Operator, ElementType) -> Option<&'static Kernel>;

/// The instruction sets of this CPU by name, the fastest first.
pub(super) fn available() -> impl Iterator<Item = (&'static str, Lookup)> {
    [
        #[cfg(target_arch = "x86_64")]
        Avx512::is_available().then_some(("AVX-512", lookup::<Avx512> as Lookup)),
        #[cfg(target_arch = "x86_64")]
        Avx2::is_available().then_some(("AVX2", lookup::<Avx2> as Lookup)),
        #[cfg(target_arch = "aarch64")]
        Some(("NEON", lookup::<super::neon::Neon> as Lookup)),
        Some(("baseline", lookup::<Baseline> as Lookup)),
    ]
    .into_iter()
    .flatten()
}

pub(super) fn fastest() -> Lookup {
    available().next().expect("the baseline is always available").1
}

fn lookup<I: InstructionSet>(operator: Operator, element: ElementType) -> Option<&'static Kernel> {
    macro_rules! kernel {
        ($set:ty, $format:ty, $operation:ty) => {{
            const LANES: usize = BLOCK_BYTES / size_of::<<$format as Format>::Partial>();
            Some(&const { assemble::<$set, $format, $operation, LANES>() })
        }};
    }
    macro_rules! integer {
        ($set:ty, $type:ty, $unsigned:ty) => {
            match operator {
                Operator::Sum => kernel!($set, $type, Sum),
                Operator::Prod => kernel!($set, $type, Prod),
                Operator::WrappingSum => kernel!($set, $unsigned, WrappingSum),
                Operator::WrappingProd => kernel!($set, $unsigned, WrappingProd),
                Operator::Min => kernel!($set, $type, Min),
                Operator::Max => kernel!($set, $type, Max),
                Operator::BitAnd => kernel!($set, $unsigned, BitAnd),
                Operator::BitOr => kernel!($set, $unsigned, BitOr),
                Operator::BitXor => kernel!($set, $unsigned, BitXor),
                Operator::Avg => None,
            }
        };
    }
    macro_rules! float {
        ($format:ty) => {
            match operator {
                Operator::Sum => kernel!(I, $format, Sum),
                Operator::Prod => kernel!(I, $format, Prod),
                Operator::Min => kernel!(I, $format, Min),
                Operator::Max => kernel!(I, $format, Max),
                Operator::Avg => kernel!(I, $format, Avg),
                _ => None,
            }
        };
    }
    const { assert!(usize::BITS == 32 || usize::BITS == 64) };
    match element {
        ElementType::I8 => integer!(I, i8, u8),
        ElementType::U8 => integer!(I, u8, u8),
        ElementType::I16 => integer!(I, i16, u16),
        ElementType::U16 => integer!(I, u16, u16),
        ElementType::I32 => integer!(I, i32, u32),
        ElementType::U32 => integer!(I, u32, u32),
        ElementType::Isize if usize::BITS == 32 => integer!(I, i32, u32),
        ElementType::Usize if usize::BITS == 32 => integer!(I, u32, u32),
        ElementType::I64 | ElementType::Isize => integer!(I, i64, u64),
        ElementType::U64 | ElementType::Usize => integer!(I, u64, u64),
        // No vector unit has 128-bit lanes, so more copies would only cost compile time.
        ElementType::I128 => integer!(Baseline, i128, u128),
        ElementType::U128 => integer!(Baseline, u128, u128),
        ElementType::F16 => float!(F16),
        ElementType::Bf16 => float!(Bf16),
        ElementType::F32 => float!(f32),
        ElementType::F64 => float!(f64),
    }
}

const fn assemble<I, F, Op, const LANES: usize>() -> Kernel
where
    I: InstructionSet,
    F: Format,
    Op: Operation<F::Partial>,
{
    let element_size = size_of::<F::Stored>();
    let partial_size = size_of::<F::Partial>();
    let widens = element_size != partial_size;
    Kernel {
        element_size,
        partial_size,
        can_overflow: Op::CHECKS,
        widen: if widens {
            Some(I::one_source::<Reduce<F, Op::Merge, F::Partial, LANES>>)
        } else {
            None
        },
        finish: if widens || Op::CONCLUDES {
            Some(I::one_source::<Reduce<F::Partial, Op, F, LANES>>)
        } else {
            None
        },
        combine: I::two_sources::<Reduce<F::Partial, Op::Merge, F::Partial, LANES>>,
        fold_two: I::two_sources::<Reduce<F, Op, F, LANES>>,
        fold_any: if widens {
            fold_in_tiles::<I, F, Op, LANES>
        } else {
            I::any_sources::<Reduce<F, Op, F, LANES>>
        },
        identity: fill_with_identity::<F, Op>,
    }
}

fn fill_with_identity<F: Format, Op: Operation<F::Partial>>(out: &mut [u8]) {
    // SAFETY: every CPU has the baseline.
    let [identity] = unsafe { F::narrow::<Baseline, 1>([Op::IDENTITY]) };
    for element in out.chunks_exact_mut(size_of::<F::Stored>()) {
        // SAFETY: the chunk is as long as the value, which has no padding.
        unsafe { element.as_mut_ptr().cast::<F::Stored>().write_unaligned(identity) }
    }
}
