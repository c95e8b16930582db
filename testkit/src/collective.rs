//! Collectives on bytes behind one interface, with their serial answers.

use futures_util::{FutureExt, future::BoxFuture};
use rankwire::{
    Comm, Result, WrappingSum,
    internals::{Algorithm, Tuning, tuned},
};

pub fn forced(group: &Comm, algorithm: Algorithm, chunk: Option<usize>) -> Comm {
    tuned(group, Tuning { algorithm: Some(algorithm), chunk })
}

/// Each works on memory whose first half is the input, of one block per rank. The root is rank 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    Allreduce,
    ReduceScatter,
    Scan,
    Broadcast,
    Allgather,
    Alltoall,
}

impl Collective {
    pub fn call<'a>(self, group: &'a Comm, memory: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        let (input, output) = memory.split_at_mut(memory.len() / 2);
        let block = input.len() / group.size();
        match self {
            Self::Allreduce => group.allreduce(input, WrappingSum).boxed(),
            Self::ReduceScatter => {
                group.reduce_scatter(input, &mut output[..block], WrappingSum).boxed()
            }
            Self::Scan => group.scan(input, WrappingSum).boxed(),
            Self::Broadcast => group.broadcast(input, 0).boxed(),
            Self::Allgather => group.allgather(&input[..block], output).boxed(),
            Self::Alltoall => group.alltoall(input, output).boxed(),
        }
    }

    /// Whether `memory` holds the result for `rank`, given every rank's input.
    pub fn is_right(self, memory: &[u8], rank: usize, inputs: &[Vec<u8>]) -> bool {
        let (in_place, output) = memory.split_at(memory.len() / 2);
        let block = in_place.len() / inputs.len();
        let sum = |inputs: &[Vec<u8>]| {
            let mut sums = vec![0u8; in_place.len()];
            for input in inputs {
                sums.iter_mut().zip(input).for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
            }
            sums
        };
        let holds_block_of_each = |index: usize| {
            output.chunks(block).eq(inputs.iter().map(|input| &input[index * block..][..block]))
        };
        match self {
            Self::Allreduce => in_place == sum(inputs),
            Self::ReduceScatter => output[..block] == sum(inputs)[rank * block..][..block],
            Self::Scan => in_place == sum(&inputs[..=rank]),
            Self::Broadcast => in_place == inputs[0],
            Self::Allgather => holds_block_of_each(0),
            Self::Alltoall => holds_block_of_each(rank),
        }
    }
}
