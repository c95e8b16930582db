//! Running all ranks of a scenario on one thread, in virtual time.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use rankwire::internals::world_of;
use rankwire_base::settings::{Settings, Variables};
use rankwire_core::engine::{Engine, Spin};
use rankwire_transport_api::roster::{Host, Member, Roster};
use tokio::{runtime, task::JoinHandle, time};

use crate::{
    cluster::{Cluster, Tap},
    journal::Entry,
    network::SimulatedNetwork,
    newcomer,
    program::{self, Place},
    scenario::{PEER_TIMEOUT, Scenario},
};

/// Several times what the unluckiest scenario needs.
const VIRTUAL_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq)]
pub struct Run {
    /// How many ranks the job began with.
    pub size: usize,
    pub journal: Vec<Entry>,
    /// A hash of all frames.
    pub traffic: u64,
    /// What each rank that had not ended by the deadline was waiting for.
    pub hung: Vec<String>,
}

pub fn run(scenario: &Scenario) -> Run {
    run_with(scenario, None, async |_| {})
}

/// `meddle` runs beside the ranks.
pub fn run_with(scenario: &Scenario, tap: Option<Tap>, meddle: impl AsyncFnOnce(&Cluster)) -> Run {
    in_virtual_time(async {
        let deadline = time::Instant::now() + VIRTUAL_DEADLINE;
        let (cluster, shared) = (Cluster::new(scenario, tap), Arc::new(roster(scenario)));
        // A roster that grows is each rank's own.
        let roster = || if scenario.grows { Arc::new(roster(scenario)) } else { shared.clone() };
        let ranks: Vec<_> =
            (0..scenario.size).map(|rank| start(&cluster, roster(), rank)).collect();
        let sponsors = ranks.iter().map(|(engine, _)| engine.clone()).collect();
        let newcomer =
            scenario.grows.then(|| tokio::spawn(newcomer::join(cluster.clone(), sponsors)));
        meddle(&cluster).await;
        let (mut hung, mut ranks, mut newcomer) = (Vec::new(), ranks.into_iter(), newcomer);
        // Once the others have ended, it has joined or never will.
        let mut next = async || match ranks.next() {
            None => time::timeout(PEER_TIMEOUT, newcomer.take()?).await.ok()?.unwrap(),
            rank => rank,
        };
        while let Some((engine, program)) = next().await {
            if time::timeout_at(deadline, program).await.is_err() {
                hung.push(format!("rank {}: {:?}", engine.rank(), engine.report().waits));
            }
        }
        Run { size: scenario.size, journal: cluster.journal(), traffic: cluster.traffic(), hung }
    })
}

pub fn in_virtual_time<T>(future: impl Future<Output = T>) -> T {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(future)
}

fn start(
    cluster: &Arc<Cluster>,
    roster: Arc<Roster>,
    rank: usize,
) -> (Arc<Engine>, JoinHandle<()>) {
    let engine = start_engine(cluster, roster, rank);
    let program = cluster
        .spawn(rank, program::run(cluster.clone(), world_of(engine.clone()), Place::default()));
    (engine, program)
}

pub fn start_engine(cluster: &Arc<Cluster>, roster: Arc<Roster>, rank: usize) -> Arc<Engine> {
    let settings = Settings {
        rank,
        size: cluster.scenario.size,
        buffer: cluster.scenario.buffer,
        peer_timeout: PEER_TIMEOUT,
        // Short enough for a rank that computes to set off a survey.
        stall_warning: 4 * PEER_TIMEOUT,
        ..Settings::new(&Variables::default()).unwrap()
    };
    let network = SimulatedNetwork::new(cluster, rank);
    let (engine, work) =
        Engine::start(&settings, roster, Spin::Never, network, Default::default(), None);
    cluster.spawn(rank, work);
    engine
}

/// One host that claims shared memory, so that every algorithm can be forced.
pub fn roster(scenario: &Scenario) -> Roster {
    let host = Host {
        name: "simulated".into(),
        identity: String::new(),
        addresses: Vec::new(),
        system: rankwire_transport_api::os::System::OWN,
    };
    let listener = (Ipv4Addr::LOCALHOST, 0).into();
    let member = Member { host: 0, listener, shares_memory: true, ranks_per_core: 1 };
    let (hosts, members) = (vec![host].into(), vec![member; scenario.size].into());
    Roster {
        instance: 0,
        verify: scenario.verify,
        algorithm: None,
        hosts,
        members,
        first_size: scenario.size,
    }
}
