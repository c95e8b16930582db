//! The operations that can be timed, and how their figures are scaled.

use anyhow::{Result, ensure};
use clap::ValueEnum;

/// How many messages a `stream` sends before its reply.
pub const WINDOW: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    /// A message from rank 0 to rank 1 and back; the time is for one way
    Pingpong,
    /// 64 messages from rank 0 to rank 1, then an empty reply; the time is for one
    Stream,
    /// Rewrites the buffer as a training step does, then allreduces it
    Step,
    Barrier,
    Allreduce,
    AllreduceInto,
    /// Of sixteen parts
    AllreduceMany,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
    Allgatherv,
    Gatherv,
    Scatterv,
    Alltoallv,
    BroadcastValue,
    AllgatherValues,
    GatherValues,
    ScatterValues,
    AlltoallValues,
    StartAllreduce,
    StartBroadcast,
    StartAllgather,
    StartReduceScatter,
}

impl Operation {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn check_ranks(self, ranks: usize) -> Result<()> {
        ensure!(
            ranks >= 2 || self.plain() != Self::Pingpong,
            "{} needs at least 2 ranks: raise -n",
            self.name()
        );
        Ok(())
    }

    /// The plainest operation that does the same with the data, whichever form of call this takes.
    pub fn plain(self) -> Self {
        use Operation::*;
        match self {
            Pingpong | Stream => Pingpong,
            Step | Allreduce | AllreduceInto | AllreduceMany | StartAllreduce => Allreduce,
            ReduceScatter | StartReduceScatter => ReduceScatter,
            Broadcast | BroadcastValue | StartBroadcast => Broadcast,
            Allgather | Allgatherv | AllgatherValues | StartAllgather => Allgather,
            Gather | Gatherv | GatherValues => Gather,
            Scatter | Scatterv | ScatterValues => Scatter,
            Alltoall | Alltoallv | AlltoallValues => Alltoall,
            Barrier | Reduce | Scan | ExclusiveScan => self,
        }
    }

    pub fn has_algorithms(self) -> bool {
        !matches!(self.plain(), Self::Barrier | Self::Pingpong)
    }

    pub fn reduces(self) -> bool {
        use Operation::*;
        matches!(self.plain(), Allreduce | Reduce | ReduceScatter | Scan | ExclusiveScan)
    }

    pub fn has_root(self) -> bool {
        matches!(self.plain(), Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// The reported time is that of one call, divided by this.
    pub fn messages(self) -> usize {
        match self {
            Self::Pingpong => 2,
            Self::Stream => WINDOW,
            _ => 1,
        }
    }

    /// Whether the largest buffer holds one block for each rank.
    pub fn has_blocks(self) -> bool {
        use Operation::*;
        matches!(self.plain(), ReduceScatter | Allgather | Gather | Scatter | Alltoall)
    }

    /// The least that must cross a rank's link, as a multiple of the size: busbw over algbw.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self.plain() {
            Self::Allreduce => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }
}
