//! Describes the job that a case runs in, and runs it on one transport.

use std::{env, time::Duration};

use rankwire::{Builder, Comm, Result, internals::transport_to};

use super::{
    Ending, Executor, Processes, Transport, assert_carried, assert_says,
    os::refuse_process_vm_readv, rank::CARRIED,
};

const ROUND: &str = "CONFORMANCE_ROUND";

/// Which of its job's [rounds](Job::rounds) this rank is in.
pub fn round() -> usize {
    env::var(ROUND).unwrap().parse().unwrap()
}

pub struct Job {
    /// One per rank.
    variables: Vec<Vec<(&'static str, &'static str)>>,
    endings: Vec<Ending>,
    phrases: Vec<(usize, &'static str)>,
    parts: bool,
    executor: Executor,
    time_limit: Duration,
    rounds: usize,
    builder: fn() -> Builder,
}

impl Job {
    pub fn of(size: usize) -> Self {
        Self {
            variables: vec![Vec::new(); size],
            endings: vec![Ending::SUCCESS; size],
            phrases: Vec::new(),
            parts: false,
            executor: Executor::CurrentThread,
            time_limit: Processes::TIME_LIMIT,
            rounds: 1,
            builder: rankwire::builder,
        }
    }

    pub fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.iter_mut().for_each(|variables| variables.push((name, value)));
        self
    }

    pub fn set_on(mut self, rank: usize, name: &'static str, value: &'static str) -> Self {
        self.variables[rank].push((name, value));
        self
    }

    /// The ranks do not meet again at the end. So the case holds the only `Comm`, and must call
    /// [`assert_carried`] itself.
    pub fn parting(self) -> Self {
        Self { parts: true, ..self }
    }

    /// Expects `rank` to end so. This implies [`parting`](Self::parting).
    pub fn ending(mut self, rank: usize, ending: Ending) -> Self {
        self.endings[rank] = ending;
        self.parting()
    }

    /// Expects `phrase` in the output of `rank`.
    pub fn printing(mut self, rank: usize, phrase: &'static str) -> Self {
        self.phrases.push((rank, phrase));
        self
    }

    pub fn on(self, executor: Executor) -> Self {
        Self { executor, ..self }
    }

    pub fn within(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Runs the case so many times, each with new processes.
    pub fn rounds(self, rounds: usize) -> Self {
        Self { rounds, ..self }
    }

    pub fn built_by(self, builder: fn() -> Builder) -> Self {
        Self { builder, ..self }
    }

    pub fn run(self, transport: Transport, case: impl AsyncFnOnce(Comm) -> Result<()>) {
        self.executor.run_if_rank(async {
            if transport.refuses_reads {
                refuse_process_vm_readv();
            }
            let world = (self.builder)().init().await?;
            if self.parts {
                return case(world).await;
            }
            case(world.clone()).await?;
            check_links_and_close(world).await
        });
        for round in 0..self.rounds {
            eprintln!("round {round}");
            self.run_round(transport, &round.to_string());
        }
    }

    fn run_round(&self, transport: Transport, round: &str) {
        let mut processes = Processes::new(self.endings.len(), transport.loopback, self.time_limit);
        for (rank, variables) in self.variables.iter().enumerate() {
            let common = [("RANKWIRE_TRANSPORTS", transport.name), (ROUND, round)];

            processes.start(rank, &[&transport.nics(rank)[..], variables, &common].concat());
        }
        processes.expect(self.endings.iter().copied().enumerate());
        assert!(processes.is_marked(CARRIED), "no rank checked its transport");
        for &(rank, phrase) in &self.phrases {
            assert_says(&processes.output(rank), &[phrase]);
        }
    }
}

async fn check_links_and_close(world: Comm) -> Result<()> {
    world.barrier().await?;
    (0..world.size())
        .filter(|&peer| peer != world.rank() && transport_to(&world, peer).is_some())
        .for_each(|peer| assert_carried(&world, peer));
    // No link may close before every rank has looked at its own.
    world.barrier().await?;
    world.close().await
}
