//! A process's number among the ranks of its host.

use std::sync::atomic::{AtomicUsize, Ordering};

use rankwire_core::launchers;

use crate::Comm;

/// As counted in the job that this process joined last.
static COUNTED: AtomicUsize = AtomicUsize::new(0);

/// This process's number among the job's ranks on its host, from 0. Use it to pick a GPU.
///
/// `rankwire run`, `srun`, `mpirun`, `mpiexec` and `torchrun` tell it, so it is right before
/// [`init`](crate::init) too. `RANKWIRE_LOCAL_RANK` overrides them. For ranks that are started in
/// another way it is 0 until `init` has returned, and then the number of lower ranks on this host.
///
/// It belongs to the process, so the ranks of [`local`](crate::local) all get the same.
///
/// ```
/// let gpus = 4;
/// let device = rankwire::local_rank() % gpus;
/// ```
pub fn local_rank() -> usize {
    launchers::local_rank().unwrap_or_else(|| COUNTED.load(Ordering::Relaxed))
}

pub(crate) fn count_in(world: &Comm) {
    let (members, rank) = (&world.group.engine().roster().members, world.rank());
    let host_of = |rank| members[world.world_rank_of(rank)].host;
    let neighbours = (0..rank).filter(|&other| host_of(other) == host_of(rank));
    COUNTED.store(neighbours.count(), Ordering::Relaxed);
}
