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

/// What an operation does with the data, whichever form of call it takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    PointToPoint,
    Allreduce,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
}

impl Operation {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn check_ranks(self, ranks: usize) -> Result<()> {
        ensure!(
            ranks >= 2 || self.pattern() != Pattern::PointToPoint,
            "{} needs at least 2 ranks: raise -n",
            self.name()
        );
        Ok(())
    }

    pub fn pattern(self) -> Pattern {
        use Operation::*;
        match self {
            Pingpong | Stream => Pattern::PointToPoint,
            Step | Barrier | Allreduce | AllreduceInto | AllreduceMany | StartAllreduce => {
                Pattern::Allreduce
            }
            Reduce => Pattern::Reduce,
            ReduceScatter | StartReduceScatter => Pattern::ReduceScatter,
            Scan => Pattern::Scan,
            ExclusiveScan => Pattern::ExclusiveScan,
            Broadcast | BroadcastValue | StartBroadcast => Pattern::Broadcast,
            Allgather | Allgatherv | AllgatherValues | StartAllgather => Pattern::Allgather,
            Gather | Gatherv | GatherValues => Pattern::Gather,
            Scatter | Scatterv | ScatterValues => Pattern::Scatter,
            Alltoall | Alltoallv | AlltoallValues => Pattern::Alltoall,
        }
    }

    pub fn has_algorithms(self) -> bool {
        self != Self::Barrier && self.pattern() != Pattern::PointToPoint
    }

    pub fn reduces(self) -> bool {
        use Pattern::*;
        self != Self::Barrier
            && matches!(self.pattern(), Allreduce | Reduce | ReduceScatter | Scan | ExclusiveScan)
    }

    pub fn has_root(self) -> bool {
        matches!(
            self.pattern(),
            Pattern::Reduce | Pattern::Broadcast | Pattern::Gather | Pattern::Scatter
        )
    }

    /// The reported time is that of one call, divided by this.
    pub fn messages(self) -> usize {
        match self {
            Self::Pingpong => 2,
            Self::Stream => WINDOW,
            _ => 1,
        }
    }
}

impl Pattern {
    /// Whether the largest buffer holds one block for each rank.
    pub fn has_blocks(self) -> bool {
        use Pattern::*;
        matches!(self, ReduceScatter | Allgather | Gather | Scatter | Alltoall)
    }

    /// The least that must cross a rank's link, as a multiple of the size: busbw over algbw.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }
}
