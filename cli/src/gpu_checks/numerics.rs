//! Each kernel against the same arithmetic done serially on the host.

use anyhow::{Result, ensure};
use rankwire::prelude::*;

use super::rig::{Element, Rig, call, noise, same};

/// Not a whole number of 16-byte loads.
const LEN: usize = 1003;

async fn allreduce<T: Element + Number>(rig: &Rig, own: &[T], op: Op) -> Result<Vec<T>> {
    let mut slice = rig.stream.clone_htod(own)?;
    call!(rig.allreduce(&mut slice, op))?;
    Ok(rig.stream.clone_dtoh(&slice)?)
}

async fn check<T: Element + Number>(
    rig: &Rig,
    op: Op,
    inputs: &[Vec<T>],
    serial: &dyn Fn(Vec<T>) -> T,
) -> Result<()> {
    let expected: Vec<_> =
        (0..LEN).map(|at| serial(inputs.iter().map(|input| input[at]).collect())).collect();
    same(
        &allreduce(rig, &inputs[rig.world.rank()], op).await?,
        &expected,
        (op, std::any::type_name::<T>()),
    )
}

/// `Sum` and `Prod` reach the greatest value of a type, and are an error just past it.
async fn check_overflow<T: Element + Number>(
    rig: &Rig,
    [zero, one, two, greatest]: [T; 4],
) -> Result<()> {
    for (op, identity, excess) in [(Sum, zero, one), (Prod, one, two)] {
        let mut inputs = vec![vec![identity; LEN]; rig.world.size()];
        inputs[0][LEN / 2] = greatest;
        same(&allreduce(rig, &inputs[rig.world.rank()], op).await?, &inputs[0], op)?;
        if let [_, .., last] = &mut inputs[..] {
            last[LEN / 2] = excess;
            let mut slice = rig.stream.clone_htod(&inputs[rig.world.rank()])?;
            let kind = call!(rig.allreduce(&mut slice, op)).map_err(|error| error.kind());
            ensure!(kind == Err(ErrorKind::Overflow), "a {op:?} that does not fit gave {kind:?}");
        }
    }
    Ok(())
}

macro_rules! integers {
    ($rig:ident: $($type:ty),*) => {$(
        let inputs: Vec<_> = (0..$rig.world.size()).map(|rank| noise::<$type>(rank, LEN)).collect();
        let operators: [(Op, fn($type, $type) -> $type); 7] = [
            (WrappingSum, <$type>::wrapping_add),
            (WrappingProd, <$type>::wrapping_mul),
            (Min, Ord::min),
            (Max, Ord::max),
            (BitAnd, |a, b| a & b),
            (BitOr, |a, b| a | b),
            (BitXor, |a, b| a ^ b),
        ];
        for (op, operator) in operators {
            let serial = |all: Vec<$type>| all.into_iter().reduce(operator).unwrap_or_default();
            Box::pin(check($rig, op, &inputs, &serial)).await?;
        }
        Box::pin(check_overflow($rig, [0 as $type, 1, 2, <$type>::MAX])).await?;
    )*};
}

/// Random bits hold NaNs, subnormals and values that overflow. A few zeros and infinities join them.
macro_rules! floats {
    ($rig:ident: $($type:ty as $partial:ident by $narrow:expr),*) => {$(
        let mut inputs: Vec<_> = (0..$rig.world.size()).map(|rank| noise::<$type>(rank, LEN)).collect();
        let special = [0.0, -0.0, $partial::INFINITY, $partial::NEG_INFINITY, $partial::NAN, 1.0, 1e-3];
        for (rank, input) in inputs.iter_mut().enumerate() {
            for (at, element) in input[..100].iter_mut().enumerate() {
                *element = $narrow(special[(at + rank * (at / special.len())) % special.len()]);
            }
        }
        let operators: [(Op, fn($partial, $partial) -> $partial); 5] = [
            (Sum, |a, b| a + b),
            (Avg, |a, b| a + b),
            (Prod, |a, b| a * b),
            (Min, |a, b| if a.is_nan() || !b.is_nan() && a.total_cmp(&b).is_le() { a } else { b }),
            (Max, |a, b| if a.is_nan() || !b.is_nan() && a.total_cmp(&b).is_ge() { a } else { b }),
        ];
        for (op, operator) in operators {
            let serial = |all: Vec<$type>| {
                let terms = if op == Avg { all.len() } else { 1 } as $partial;
                let scaled = |scale: $partial| {
                    let all = all.iter().map(|&term| $partial::from(term) / scale);
                    all.reduce(operator).unwrap_or_default() / terms * scale
                };
                // An average fits even where its sum does not.
                let total = if op == Avg && !scaled(1.0).is_finite() { scaled(64.0) } else { scaled(1.0) };
                $narrow(if total.is_nan() { $partial::NAN } else { total })
            };
            Box::pin(check($rig, op, &inputs, &serial)).await?;
        }
    )*};
}

pub async fn every_kernel(rig: &Rig) -> Result<()> {
    use std::convert::identity;
    integers!(rig: i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
    floats!(rig: f16 as f32 by f16::from_f32, bf16 as f32 by bf16::from_f32, f32 as f32 by identity::<f32>, f64 as f64 by identity::<f64>);
    Ok(())
}
