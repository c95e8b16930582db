//! Six ranks on three test hosts do checked work while they are killed, stopped, reset, cut off and replaced.

use std::{
    collections::BTreeMap,
    env, fs, process, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::{harness::*, recovery::mixed_step};

const PEER_TIMEOUT: Duration = Duration::from_secs(3);
const PLACEMENT: [usize; 6] = [0, 0, 1, 1, 2, 2];
/// The place of a process that is never harmed for good, so that its memory can be watched.
const WITNESS: usize = 1;
/// How a rank ends once the job has gone on without it.
const EXCLUDED: i32 = 3;
const VARIABLES: [(&str, &str); 2] = [("RANKWIRE_PEER_TIMEOUT", "3s"), ("CONFORMANCE_ROUND", "0")];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillNewcomer,
    Reset,
    ShortStop,
    LongStop,
    StopAll,
    ShortCut,
    LongCut,
}

/// Each step is a mix of calls whose results are checked.
async fn work() -> Result<()> {
    let mut world = rankwire::init().await?;
    let (is_witness, mut step) = (world.world_rank_of(world.rank()) == WITNESS, 0);
    loop {
        let attempt = async {
            let step = world.allreduce_value(step, Max).await? + 1;
            mixed_step(&world, step).await?.into_iter().next().map_or(Ok(()), Err)?;
            let is_over =
                world.allreduce_value(u8::from(read_mark("over").is_some()), Max).await? == 1;
            let processes = world.allgather_values(&process::id()).await?;
            Ok((step, is_over, processes, world.newcomers().await?))
        };
        let attempt: Result<_> = attempt.await.inspect_err(|_| world.revoke());
        if !world.agree(attempt.is_ok()).await? {
            world = world.shrink().await?;
            continue;
        }
        let (done, is_over, processes, waiting) = attempt?;
        step = done;
        if is_witness {
            let roots = Vec::from_iter((0..world.size()).filter_map(|rank| world.address(rank)));
            mark_with(
                "state",
                &serde_json::to_string(&(step, processes, roots, memory_status("RssAnon:")))
                    .unwrap(),
            );
        }
        if is_over {
            return world.close().await;
        }
        if waiting > 0
            && let Ok(grown) = world.grow(waiting).await
        {
            world = grown;
        }
    }
}

struct Soak<'a> {
    network: &'a Network,
    job: Processes,
    /// The process in each place.
    places: [usize; 6],
    roots: Vec<String>,
    step: usize,
    memory: usize,
}

impl Soak<'_> {
    /// Waits until just the processes in their places have done some more steps together.
    fn until_whole(&mut self) {
        let mut expected = self.places.map(|process| self.job.id(process));
        expected.sort();
        let (mut first, start) = (None, Instant::now());
        (self.step, self.roots, self.memory) = self.job.until(|job| {
            assert!(
                start.elapsed() < 20 * PEER_TIMEOUT,
                "the job hangs, or has lost a healthy rank"
            );
            let state = fs::read_to_string(job.folder().join("state")).ok()?;
            let (step, mut processes, roots, memory): (usize, Vec<u32>, _, _) =
                serde_json::from_str(&state).ok()?;
            processes.sort();
            (processes == expected && step >= *first.get_or_insert(step) + 10)
                .then_some((step, roots, memory))
        });
    }

    fn start_newcomer(&mut self, place: usize) -> usize {
        let roots = self.roots.join(" ");
        let variables =
            [&VARIABLES[..], &[("RANKWIRE_RANK", "new"), ("RANKWIRE_ROOT", &roots)]].concat();
        self.network.start_rank(&mut self.job, PLACEMENT[place], 0, &[], &variables)
    }

    fn replace(&mut self, place: usize, ending: Ending) {
        self.job.expect([(self.places[place], ending)]);
        self.places[place] = self.start_newcomer(place);
    }

    fn stop(&self, places: &[usize], time: Duration) {
        places.iter().for_each(|&place| signal(self.job.id(self.places[place]), SIGSTOP));
        thread::sleep(time);
        places.iter().for_each(|&place| signal(self.job.id(self.places[place]), SIGCONT));
    }

    fn cut(&self, host: usize, time: Duration) {
        self.network.run_on(host, "ip link set eth0 down");
        thread::sleep(time);
        self.network.run_on(host, "ip link set eth0 up");
    }

    fn strike(&mut self, fault: Fault, random: &mut Rng) {
        let (place, far_host) = (random.choice([0, 2, 3, 4, 5]).unwrap(), random.usize(1..3));
        match fault {
            Fault::Kill => {
                signal(self.job.id(self.places[place]), SIGKILL);
                self.replace(place, Ending::KILLED);
            }
            Fault::KillNewcomer => {
                let newcomer = self.start_newcomer(place);
                thread::sleep(Duration::from_millis(random.u64(..150)));
                signal(self.job.id(newcomer), SIGKILL);
                self.job.expect([(newcomer, Ending::KILLED)]);
            }
            Fault::Reset => assert!(
                self.network
                    .run_on(random.usize(..3), "ss -K -H -t state established")
                    .contains("10.77")
            ),
            Fault::ShortStop => self.stop(&[random.usize(..6)], PEER_TIMEOUT / 3),
            Fault::LongStop => {
                self.stop(&[place], 2 * PEER_TIMEOUT);
                self.replace(place, Ending::Status(EXCLUDED));
            }
            Fault::StopAll => self.stop(&[0, 1, 2, 3, 4, 5], 3 * PEER_TIMEOUT / 2),
            Fault::ShortCut => self.cut(random.usize(..3), PEER_TIMEOUT / 4),
            Fault::LongCut => {
                self.cut(far_host, 3 * PEER_TIMEOUT);
                [2 * far_host, 2 * far_host + 1]
                    .into_iter()
                    .for_each(|place| self.replace(place, Ending::Status(EXCLUDED)));
            }
        }
        self.until_whole();
    }
}

#[test]
#[ignore = "needs root and network namespaces, and takes 20 minutes"]
fn checked_work_outlives_every_outage() {
    use Fault::*;
    as_rank(async {
        match work().await {
            Err(error) if error.kind() == ErrorKind::PeerLost && error.rank().is_some() => {
                eprintln!("{error}");
                process::exit(EXCLUDED)
            }
            outcome => outcome,
        }
    });
    let length =
        Duration::from_secs(env::var("SOAK_SECONDS").map_or(1200, |it| it.parse().unwrap()));
    let limit = length + 4 * Processes::TIME_LIMIT;
    Network::within(limit, 3, |network| {
        let mut job = Processes::new(PLACEMENT.len(), Transport::SHM.loopback, limit);
        let places = std::array::from_fn(|rank| {
            network.start_rank(&mut job, PLACEMENT[rank], rank, &[], &VARIABLES)
        });
        let mut soak = Soak { network, job, places, roots: Vec::new(), step: 0, memory: 0 };
        let (mut random, mut counts, mut memory, start) =
            (Rng::with_seed(1), BTreeMap::new(), Vec::new(), Instant::now());
        soak.until_whole();
        while start.elapsed() < length {
            let mut faults = [
                Kill,
                Kill,
                KillNewcomer,
                Reset,
                Reset,
                Reset,
                ShortStop,
                LongStop,
                StopAll,
                ShortCut,
                LongCut,
            ];
            random.shuffle(&mut faults);
            for fault in faults {
                eprintln!("{:?}: {fault:?}", start.elapsed());
                soak.strike(fault, &mut random);
                *counts.entry(fault).or_insert(0) += 1;
                memory.push(soak.memory);
            }
        }
        soak.job.mark("over");
        soak.job.expect_success(soak.places);
        // The most in each third of the run.
        let peaks = Vec::from_iter(
            memory.chunks(memory.len().div_ceil(3)).map(|third| third.iter().max().unwrap() / KIB),
        );
        println!("report: {} steps, {counts:?}, and {peaks:?} KiB of memory", soak.step);
        assert!(peaks[2] <= peaks[0].max(peaks[1]) + 8 * KIB, "memory grows");
    });
}
