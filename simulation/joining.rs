//! The real logic of forming a job: what it costs each rank, and how it fails.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use fastrand::Rng;
use rankwire_base::settings::{Settings, Variables};
use rankwire_core::bootstrap::tree::{self, Application, FAN_OUT, MOST_IN_TRANSIT};
use rankwire_transport_api::{link::MOST_STRANGERS, roster::Host};
use tokio::{
    runtime,
    time::{self, Instant},
};

use crate::{
    seeds::try_each,
    venue::{Costs, Switch, Telephone},
};

const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
/// Children on its own host and on others, rank 0, a parent, and callers that it hangs up on.
const MOST_SOCKETS: usize = 2 * FAN_OUT + 3;
/// Rank 0 also has the callers that it is just referring, and those of a parent that nobody reaches.
const MOST_SOCKETS_OF_RANK_0: usize = MOST_SOCKETS + MOST_STRANGERS + MOST_IN_TRANSIT + FAN_OUT;

#[derive(Clone)]
struct Starter {
    rank: usize,
    host: usize,
    starts: Duration,
    /// How long it lives, if it is killed.
    lives: Option<Duration>,
}

struct Formed {
    /// By process: the job's instance or the error, and when. Nothing if it was killed.
    outcomes: Vec<Option<(Result<u64, String>, Duration)>>,
    costs: Vec<Costs>,
}

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn in_blocks(size: usize, per_host: usize) -> Vec<Starter> {
    let starter = |rank| Starter { rank, host: rank / per_host, starts: millis(0), lives: None };
    (0..size).map(starter).collect()
}

/// Ranks in no order on up to twenty hosts, which start within a second.
fn scattered(random: &mut Rng) -> Vec<Starter> {
    let (size, hosts) = (random.usize(30..80), random.usize(1..20));
    let starter = |rank| Starter {
        rank,
        host: random.usize(..hosts),
        starts: millis(random.u64(..1000)),
        lives: None,
    };
    (0..size).map(starter).collect()
}

fn address_of(host: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0A00_0001 + host as u32)
}

/// Returns the job's instance, once the roster is found to hold what each process applied with.
async fn join(
    switch: Arc<Switch>,
    starters: Arc<[Starter]>,
    process: usize,
    size: usize,
) -> Result<u64, String> {
    let Starter { rank, host, .. } = starters[process];
    let defaults = Settings::new(&Variables::default()).unwrap();
    let settings = Settings { rank, size, join_timeout: JOIN_TIMEOUT, ..defaults };
    let callers = switch.listen(process, host);
    let (name, addresses) = (format!("host{host}"), vec![address_of(host).into()]);
    let host = Host {
        identity: name.clone(),
        name,
        addresses,
        system: rankwire_transport_api::os::System::OWN,
    };
    let own = Application::new(&settings, host, (Ipv4Addr::LOCALHOST, process as u16).into(), true);
    let telephone = Telephone { switch: switch.clone(), process, rank };
    let roster = tree::form(&settings, own, &telephone, callers).await?;
    assert_eq!(roster.members.len(), size);
    for (process, Starter { rank, host, .. }) in starters.iter().enumerate() {
        assert_eq!(usize::from(roster.members[*rank].listener.port()), process);
        assert_eq!(roster.host_of(*rank).addresses, [address_of(*host)]);
    }
    Ok(roster.instance)
}

fn form(starters: &[Starter], size: usize, walled: Option<usize>, seed: u64) -> Formed {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let (switch, begun) = (Switch::new(starters.len(), walled, seed), Instant::now());
        let (all, mut tasks) = (Arc::<[Starter]>::from(starters), Vec::new());
        for (process, &Starter { starts, lives, .. }) in starters.iter().enumerate() {
            let joining = join(switch.clone(), all.clone(), process, size);
            tasks.push(tokio::spawn(async move {
                time::sleep(starts).await;
                let outcome = time::timeout(lives.unwrap_or(2 * JOIN_TIMEOUT), joining).await;
                assert!(outcome.is_ok() || lives.is_some(), "process {process} hangs");
                outcome.ok().map(|outcome| (outcome, begun.elapsed()))
            }));
        }
        let mut outcomes = Vec::new();
        for task in tasks {
            outcomes.push(task.await.unwrap());
        }
        Formed { outcomes, costs: switch.costs() }
    })
}

impl Formed {
    fn assert_all_joined_by(&self, deadline: Duration) {
        let instance = self.outcomes[0].as_ref().map(|(outcome, _)| outcome.as_ref().unwrap());
        for (outcome, at) in self.outcomes.iter().flatten() {
            assert_eq!(outcome.as_ref(), Ok(instance.unwrap()));
            assert!(*at <= deadline, "a rank joined only after {at:?}");
        }
    }

    fn assert_all_failed_by(&self, deadline: Duration, phrase: &str) {
        for (outcome, at) in self.outcomes.iter().flatten() {
            assert!(outcome.as_ref().is_err_and(|error| error.contains(phrase)), "{outcome:?}");
            assert!(*at <= deadline, "a rank was told only after {at:?}");
        }
    }

    /// The most of any rank but rank 0.
    fn most(&self, cost: fn(&Costs) -> usize) -> usize {
        self.costs[1..].iter().map(cost).max().unwrap()
    }
}

/// All start at once, which is the worst for rank 0. Returns the most bytes that a rank handles.
fn check_costs(size: usize, per_host: usize) -> usize {
    let formed = form(&in_blocks(size, per_host), size, None, 0);
    formed.assert_all_joined_by(Duration::from_secs(10));
    let Costs { most_sockets, messages, bytes, .. } = formed.costs[0];
    let others = [|costs: &Costs| costs.most_sockets, |c: &Costs| c.messages, |c: &Costs| c.bytes];
    let others = others.map(|cost| formed.most(cost));
    println!(
        "{size} ranks, {per_host} to a host: sockets, messages and bytes are {:?} on rank 0, \
         and at most {others:?} elsewhere",
        [most_sockets, messages, bytes]
    );
    assert!(most_sockets <= MOST_SOCKETS_OF_RANK_0 && others[0] <= MOST_SOCKETS);
    assert!(messages <= 5 * size, "rank 0 handles {messages} messages");
    bytes.max(others[2])
}

/// Four times the ranks would take sixteen times the bytes if one rank sent every roster.
fn check_growth(size: usize, per_host: usize) {
    let [fewer, more] = [size / 4, size].map(|size| check_costs(size, per_host));
    assert!(more <= 6 * fewer, "{fewer} bytes grow to {more}");
}

#[test]
fn joining_takes_few_sockets_and_linear_work() {
    check_growth(512, 8);
}

#[test]
#[ignore = "takes ten seconds"]
fn joining_takes_few_sockets_and_linear_work_at_4096_ranks() {
    check_growth(4096, 8);
    check_costs(4096, 4096);
}

#[test]
fn a_job_forms_in_any_order_though_a_host_drops_inbound_traffic() {
    try_each(0..40, |seed| {
        let random = &mut Rng::with_seed(seed);
        let starters = scattered(random);
        let walled = starters[random.usize(..starters.len())].host;
        form(&starters, starters.len(), Some(walled), seed).assert_all_joined_by(millis(1500));
        Ok(())
    });
}

#[test]
fn a_job_forms_though_applicants_die_while_they_wait() {
    try_each(0..40, |seed| {
        let random = &mut Rng::with_seed(seed);
        let mut starters = scattered(random);
        let last = starters.len() - 1;
        starters[last].starts = millis(4000);
        for starter in starters[1..last].iter_mut().filter(|_| random.bool()) {
            starter.lives = Some(millis(2000));
        }
        form(&starters, starters.len(), None, seed).assert_all_joined_by(millis(4500));
        Ok(())
    });
}

#[test]
fn every_applicant_hears_of_a_conflict_at_once() {
    try_each(0..20, |seed| {
        let random = &mut Rng::with_seed(seed);
        let mut starters = scattered(random);
        let (size, rank) = (starters.len() + 1, random.usize(..starters.len()));
        starters.push(Starter { rank, host: 99, starts: millis(2000), lives: None });
        let claim = format!("on host99 both claim rank {rank}.");
        form(&starters, size, None, seed).assert_all_failed_by(millis(2600), &claim);
        Ok(())
    });
}

#[test]
fn every_applicant_hears_who_is_missing() {
    try_each(0..10, |seed| {
        let starters = scattered(&mut Rng::with_seed(seed));
        let (present, deadline) = (starters.len(), JOIN_TIMEOUT + millis(1100));
        let missing = format!("missing ranks {present}, {}", present + 1);
        form(&starters, present + 2, None, seed).assert_all_failed_by(deadline, &missing);
        Ok(())
    });
}

#[test]
fn every_applicant_hears_at_once_that_rank_0_has_died() {
    try_each(0..20, |seed| {
        let mut starters = scattered(&mut Rng::with_seed(seed));
        starters[0].lives = Some(millis(2000));
        form(&starters, starters.len() + 1, None, seed)
            .assert_all_failed_by(millis(3100), "rank 0 went away");
        Ok(())
    });
}
