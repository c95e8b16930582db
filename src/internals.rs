//! Hooks for Rankwire's own program and tests. They change without notice.

use std::sync::Arc;

use futures_util::TryFutureExt;
use rankwire_base::settings::Settings;
use rankwire_transport_api::{finding::Finding, link::Transport};

use crate::{Builder, Comm};

pub use crate::transports::built_in_transports;
pub use rankwire_collectives::{Algorithm, Tuning};
/// The same group, with its collectives forced onto other paths.
pub fn tuned(comm: &Comm, tuning: Tuning) -> Comm {
    Comm { tuning, ..comm.clone() }
}

/// A duplicate whose collectives take each rank to be on that host. Its links are as they were.
pub async fn on_hosts(comm: &Comm, host_of_each: &[u32]) -> crate::Result<Comm> {
    let duplicate = rankwire_collectives::Operation::Duplicate;
    let (mut collective, pending) = comm.begin_group::<usize>(duplicate, 0, Ok(()))?;
    let outcome = collective.barrier().await;
    collective.end(outcome)?;
    Ok(comm.with_group(pending.finish_on_hosts(&comm.group, host_of_each)))
}

/// Has each rank use what `transports` makes, in place of the built-in ones.
pub fn with_transports(
    mut builder: Builder,
    transports: impl Fn() -> Vec<Arc<dyn Transport>> + Send + Sync + 'static,
) -> Builder {
    builder.transports = Arc::new(transports);
    builder
}

/// The algorithm of the group's latest collective that had a choice, and the reason for it.
pub fn last_algorithm(comm: &Comm) -> Option<(&'static str, &'static str)> {
    rankwire_collectives::Choice::last_of(&comm.group)
        .map(|it| (it.algorithm().name(), it.reason()))
}

/// The transport to a member, once the two have connected.
pub fn transport_to(comm: &Comm, rank: usize) -> Option<&'static str> {
    comm.group.engine().transport_to(comm.world_rank_of(rank))
}

/// Whether some member competes with other ranks for a core, and so gives it away while it waits.
pub fn is_crowded(comm: &Comm) -> bool {
    comm.group.placement().is_crowded()
}

/// The number that tells this job from another with the same name and secret.
pub fn instance_of(comm: &Comm) -> u64 {
    comm.group.engine().roster().instance
}

/// The group of all ranks of an engine that a test has started itself.
pub fn world_of(engine: Arc<rankwire_core::engine::Engine>) -> Comm {
    Comm::new(rankwire_core::group::Group::world(engine))
}

/// The first group of a newcomer whose engine a test has started itself.
pub fn newcomer_of(
    engine: Arc<rankwire_core::engine::Engine>,
    welcome: rankwire_core::engine::Welcome,
) -> impl Future<Output = crate::Result<Comm>> {
    rankwire_core::group::Group::of_newcomer(engine, welcome).map_ok(Comm::new)
}

/// What each part of this build finds on this host, for `rankwire doctor`.
pub fn inspect_transports(settings: &Settings) -> Vec<(&'static str, Vec<Finding>)> {
    let mut transports = built_in_transports();
    transports.sort_by_key(|transport| transport.cost_nanos());
    let found = transports.iter().map(|transport| (transport.name(), transport.inspect(settings)));
    #[cfg(feature = "cuda")]
    let found = found.chain([("gpu", rankwire_transport_gpu::inspect())]);
    found.collect()
}
