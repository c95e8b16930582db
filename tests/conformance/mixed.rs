//! One job of ranks that were built for different systems and processors.

use std::{env, fs};

use half::{bf16, f16};
use rankwire_base::{checksum, settings::Algorithm};

use crate::harness::*;

type Inputs = (Vec<f16>, Vec<bf16>, Vec<f32>, Vec<f64>, Vec<i64>);

/// Arbitrary bits for the halves, so that NaNs, infinities and subnormals occur. Wider floats mostly need rounding.
fn inputs(rank: usize, len: usize) -> Inputs {
    let mut random = fastrand::Rng::with_seed((rank + len) as u64);
    let bits = Vec::from_iter((0..len).map(|_| random.u64(..)));
    let wide = |&bits: &u64| {
        if bits % 8 == 0 {
            f64::from_bits(bits)
        } else {
            (bits >> 11) as f64 / (1u64 << 52) as f64 - 1.0
        }
    };
    (
        bits.iter().map(|&bits| f16::from_bits(bits as u16)).collect(),
        bits.iter().map(|&bits| bf16::from_bits(bits as u16)).collect(),
        bits.iter()
            .map(
                |bits| {
                    if bits % 8 == 0 {
                        f32::from_bits((bits >> 8) as u32)
                    } else {
                        wide(bits) as f32
                    }
                },
            )
            .collect(),
        bits.iter().map(wide).collect(),
        bits.iter().map(|&bits| bits as i64).collect(),
    )
}

/// A line for each result, with its checksum.
async fn results(world: &Comm) -> Result<String> {
    let mut lines = format!(
        "{:?}\n",
        world.allgather_values(&(world.rank(), "ß".repeat(world.rank()), u128::MAX)).await?
    );
    for (algorithm, len) in
        [(Algorithm::Doubling, 67), (Algorithm::Pairwise, 5003), (Algorithm::Ring, 40_001)]
    {
        let (group, (halves, brains, singles, doubles, integers)) =
            (forced(world, algorithm, None), inputs(world.rank(), len));
        macro_rules! reduce {
            ($($input:ident)*; $operators:tt) => { $(reduce!($input: $operators);)* };
            ($input:ident: [$($operator:ident)*]) => {$(
                let mut buffer = $input.clone();
                group.allreduce(&mut buffer, $operator).await?;
                lines += &format!("{algorithm:?} {} {} {:x}\n", stringify!($input), stringify!($operator), checksum(bytemuck::cast_slice(&buffer)));
            )*};
        }
        reduce!(halves brains singles doubles; [Sum Prod Min Max Avg]);
        reduce!(integers; [WrappingSum WrappingProd Min]);
    }
    Ok(lines)
}

#[test]
#[ignore = "needs tests/slow"]
fn every_rank_gets_the_bits_that_a_native_job_does() {
    as_rank(async {
        let world = rankwire::init().await?;
        mark_with(&format!("results-{}", world.rank()), &results(&world).await?);
        world.close().await
    });
    let (own, others) = (env::current_exe().unwrap(), env::var("MIXED_PROGRAMS").unwrap());
    let own = own.to_str().unwrap();
    let run =
        |programs: &[&str], transports| {
            let mut job = Processes::of(programs.len());
            for (rank, program) in programs.iter().enumerate() {
                job.start_under(
                    &["sh", "-c", r#"shift && exec "$0" "$@""#, program],
                    rank,
                    &[("RANKWIRE_TRANSPORTS", transports)],
                );
            }
            job.expect_success(0..programs.len());
            Vec::from_iter((0..programs.len()).map(|rank| {
                fs::read_to_string(job.folder().join(format!("results-{rank}"))).unwrap()
            }))
        };
    let mut programs = Vec::from_iter(others.split(':').chain([own]));
    // Each is the root once, and reduces another share.
    for transports in ["tcp", "shm,tcp", "quic"] {
        // A ring is cut to suit the transport, and that decides the order of operands.
        let native = run(&vec![own; programs.len()], transports);
        assert!(programs.len() > 1 && native[0].lines().count() == 70);
        assert_eq!(run(&programs, transports), native, "{programs:?} over {transports}");
        programs.rotate_left(1);
    }
}
