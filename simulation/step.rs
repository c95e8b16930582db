//! One step of a program: some communication, and the check of its result.

use fastrand::Rng;
use rankwire::{
    Result,
    internals::{Algorithm, Tuning, tuned},
    prelude::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Allreduce,
    StartAllreduce,
    AllreduceInDuplicate,
    Broadcast,
    Allgather,
    Alltoall,
    ReduceScatter,
    Scan,
    /// Each rank sends to the next while it receives from the one before.
    Ring,
    /// One message passes through all ranks in turn.
    Relay,
    /// All send to the root, which receives from any.
    Funnel,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub operation: Operation,
    pub len: usize,
    pub root: usize,
    pub tuning: Tuning,
    /// This world rank first computes for much longer than the peer timeout.
    pub dawdler: Option<usize>,
    /// This world rank votes against the first attempt, whatever came of it.
    pub dissenter: Option<usize>,
}

/// An attempt's channel. It outlives the attempt, so that a failure does not look like closure.
pub struct Mail {
    sender: Option<Sender<[u64]>>,
    receiver: Receiver<[u64]>,
}

impl Mail {
    pub fn open(comm: &Comm) -> Result<Self> {
        let (sender, receiver) = comm.channel("step")?;
        Ok(Self { sender: Some(sender), receiver })
    }

    async fn send(&self, to: usize, values: &[u64]) -> Result<()> {
        self.sender.as_ref().expect("nothing is sent after the drop").send(to, values).await
    }

    async fn brings(&self, from: usize, expected: &[u64]) -> Result<bool> {
        let mut buffer = vec![0; expected.len()];
        let len = self.receiver.recv_into(from, &mut buffer).await?;
        Ok(buffer[..len] == *expected)
    }
}

impl Step {
    pub fn plain(operation: Operation, len: usize) -> Self {
        Self { operation, len, root: 0, tuning: Tuning::default(), dawdler: None, dissenter: None }
    }

    pub fn draw(random: &mut Rng, size: usize) -> Self {
        use {Algorithm::*, Operation::*};
        let operations = [
            Allreduce,
            StartAllreduce,
            AllreduceInDuplicate,
            Broadcast,
            Allgather,
            Alltoall,
            ReduceScatter,
            Scan,
            Operation::Ring,
            Relay,
            Funnel,
        ];
        let algorithms = [
            None,
            Some(Doubling),
            Some(Algorithm::Ring),
            Some(Pairwise),
            Some(Direct),
            Some(Halving),
        ];
        let (longest, chunk) = [(4, 8), (40, 64), (400, 512), (3000, 16 << 10)][random.usize(..4)];
        Self {
            operation: operations[random.usize(..operations.len())],
            len: random.usize(..=longest),
            root: random.usize(..size),
            tuning: Tuning { algorithm: algorithms[random.usize(..6)], chunk: Some(chunk) },
            dawdler: (random.u8(..10) == 0).then(|| random.usize(..size)),
            dissenter: (random.u8(..6) == 0).then(|| random.usize(..size)),
        }
    }

    pub fn uses_channel(&self) -> bool {
        matches!(self.operation, Operation::Ring | Operation::Relay | Operation::Funnel)
    }

    /// Returns whether the result is right. Each attempt has other values, so stale ones show.
    pub async fn attempt(&self, comm: &Comm, mail: &mut Mail, attempt: usize) -> Result<bool> {
        let comm = &tuned(comm, self.tuning);
        let (rank, size, len) = (comm.rank(), comm.size(), self.len);
        let root = self.root % size;
        // What `from` contributes to the block of the given number.
        let part = |from: usize, block: usize| -> Vec<u64> {
            let seed = attempt << 40 | comm.world_rank_of(from) << 20 | block;
            let mut random = Rng::with_seed(seed as u64);
            (0..len).map(|_| random.u64(..)).collect()
        };
        let sum = |ranks: usize, block: usize| {
            (0..ranks).fold(vec![0u64; len], |sum, from| {
                sum.iter().zip(part(from, block)).map(|(a, b)| a.wrapping_add(b)).collect()
            })
        };
        let for_each_rank =
            |block: &dyn Fn(usize) -> Vec<u64>| -> Vec<u64> { (0..size).flat_map(block).collect() };
        let mut own = part(rank, 0);
        Ok(match self.operation {
            Operation::Allreduce => {
                comm.allreduce(&mut own, WrappingSum).await?;
                own == sum(size, 0)
            }
            Operation::StartAllreduce => {
                comm.start_allreduce(own, WrappingSum).await? == sum(size, 0)
            }
            Operation::AllreduceInDuplicate => {
                comm.duplicate().await?.allreduce(&mut own, WrappingSum).await?;
                own == sum(size, 0)
            }
            Operation::Broadcast => {
                comm.broadcast(&mut own, root).await?;
                own == part(root, 0)
            }
            Operation::Allgather => {
                let mut all = vec![0; len * size];
                comm.allgather(&own, &mut all).await?;
                all == for_each_rank(&|from| part(from, 0))
            }
            Operation::Alltoall => {
                let (parts, mut all) = (for_each_rank(&|to| part(rank, to)), vec![0; len * size]);
                comm.alltoall(&parts, &mut all).await?;
                all == for_each_rank(&|from| part(from, rank))
            }
            Operation::ReduceScatter => {
                let parts = for_each_rank(&|to| part(rank, to));
                comm.reduce_scatter(&parts, &mut own, WrappingSum).await?;
                own == sum(size, rank)
            }
            Operation::Scan => {
                comm.scan(&mut own, WrappingSum).await?;
                own == sum(rank + 1, 0)
            }
            Operation::Ring => {
                let (next, before) = ((rank + 1) % size, (rank + size - 1) % size);
                let expected = part(before, 0);
                let (sent, is_right) =
                    tokio::join!(mail.send(next, &own), mail.brings(before, &expected));
                sent.and(is_right)?
            }
            Operation::Relay => {
                let token = part(0, 0);
                let is_right = rank == 0 || mail.brings(rank - 1, &token).await?;
                if rank + 1 < size {
                    mail.send(rank + 1, &token).await?;
                }
                is_right
            }
            Operation::Funnel if rank == root => {
                let mut received = vec![(rank, own)];
                while received.len() < size {
                    received.push(mail.receiver.recv().await?);
                }
                received.sort();
                received.into_iter().eq((0..size).map(|from| (from, part(from, 0))))
            }
            Operation::Funnel => {
                mail.send(root, &own).await?;
                // The root learns that a rank has left only once all the others are closed too.
                mail.sender = None;
                true
            }
        })
    }
}
