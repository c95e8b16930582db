//! What a seed stands for: a job, its program, and the faults that befall it.

use std::time::Duration;

use fastrand::Rng;

use crate::step::Step;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub size: usize,
    pub buffer: usize,
    pub verify: bool,
    pub longest_delay_millis: u64,
    /// Whether every frame takes just that long, and travels whole.
    pub is_steady: bool,
    /// How many frames a link holds in each direction.
    pub link_capacity: usize,
    /// Whether links outlive their connections, as those of sockets do.
    pub is_resumable: bool,
    /// Whether calls have a deadline, for which a dawdler is left out.
    pub has_deadline: bool,
    /// Whether a newcomer applies.
    pub grows: bool,
    pub steps: Vec<Step>,
    pub faults: Vec<Fault>,
}

/// The part of the recovery loop that a rank is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Attempt,
    Agree,
    Shrink,
    Grow,
    Close,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub rank: usize,
    pub phase: Phase,
    /// The rank arms the fault as it enters that phase this many times. Leaving happens right then.
    pub visits: usize,
    /// How many frames it then sends in that phase unharmed.
    pub frames: usize,
    pub harm: Harm,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Harm {
    Crash,
    Leave,
    Cut(Cut),
    Reset,
    Stop { is_whole_job: bool, lasts: Duration },
}

/// Nothing passes between two sets of ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    pub near: Vec<usize>,
    pub far: Vec<usize>,
    /// What was sent meanwhile arrives after this. `None` is for good.
    pub lasts: Option<Duration>,
}

impl Cut {
    fn around(near: Vec<usize>, size: usize, lasts: Option<Duration>) -> Harm {
        let far = (0..size).filter(|rank| !near.contains(rank)).collect();
        Harm::Cut(Self { near, far, lasts })
    }

    pub fn separates(&self, one: usize, other: usize) -> bool {
        let across = |near, far| self.near.contains(&near) && self.far.contains(&far);
        across(one, other) || across(other, one)
    }
}

impl Scenario {
    /// Ranks compute for long or are stopped, the network hiccups and connections are reset, but no rank fails.
    pub fn healthy(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let size = random.usize(2..=9);
        let mut scenario = Self {
            seed,
            size,
            buffer: [0, 8 << 10, 256 << 20][random.usize(..3)],
            verify: random.u8(..4) == 0,
            longest_delay_millis: [0, 1, 3, 20][random.usize(..4)],
            is_steady: false,
            link_capacity: [1, 2, 5, 64][random.usize(..4)],
            steps: (0..random.usize(2..=6)).map(|_| Step::draw(random, size)).collect(),
            is_resumable: random.u8(..4) > 0,
            has_deadline: false,
            grows: false,
            faults: Vec::new(),
        };
        if random.bool() {
            scenario.add_fault(random, |random, _| {
                Cut::around(some_ranks(random, size), size, Some(PEER_TIMEOUT / 4))
            });
        }
        for _ in 0..if scenario.is_resumable { random.u8(..6) } else { 0 } {
            scenario.add_fault(random, |_, _| Harm::Reset);
        }
        match random.u8(..6) {
            0 => scenario.add_fault(random, |_, _| Harm::Stop {
                is_whole_job: true,
                lasts: 3 * PEER_TIMEOUT,
            }),
            1 => scenario.add_fault(random, |_, _| Harm::Stop {
                is_whole_job: false,
                lasts: PEER_TIMEOUT / 4,
            }),
            _ => {}
        }
        scenario
    }

    /// Ranks crash or leave.
    pub fn with_crashes(seed: u64) -> Self {
        Self::with_faults(seed, |random, _, _| match random.u8(..4) {
            0 => Harm::Leave,
            _ => Harm::Crash,
        })
    }

    /// Ranks also fall silent, alone or as one side of a partition.
    pub fn with_partitions(seed: u64) -> Self {
        Self::with_faults(seed, |random, rank, size| match random.u8(..6) {
            0 => Harm::Leave,
            1 => Harm::Crash,
            2 | 3 => Cut::around(vec![rank], size, None),
            _ => Cut::around(some_ranks(random, size), size, None),
        })
    }

    /// One rank is stopped until it is given up, and then goes on.
    pub fn with_long_stop(seed: u64) -> Self {
        let (mut scenario, random) = (Self::healthy(seed), &mut Rng::with_seed(!seed));
        scenario.faults.retain(|fault| fault.harm == Harm::Reset);
        scenario.add_fault(random, |random, _| Harm::Stop {
            is_whole_job: false,
            lasts: PEER_TIMEOUT * random.u32(2..20),
        });
        scenario
    }

    /// Ranks hang, and are left out at a deadline. Others crash.
    pub fn with_deadlines(seed: u64) -> Self {
        let (mut scenario, random) = (
            if seed.is_multiple_of(2) { Self::healthy(seed) } else { Self::with_crashes(seed) },
            &mut Rng::with_seed(seed ^ 1 << 63),
        );
        let step = random.usize(..scenario.steps.len());
        scenario.steps[step].dawdler = Some(random.usize(..scenario.size));
        Self {
            has_deadline: true,
            longest_delay_millis: scenario.longest_delay_millis.min(3),
            ..scenario
        }
    }

    /// A newcomer is let in, while it and others may crash.
    pub fn with_growth(seed: u64) -> Self {
        let (mut scenario, random) = (
            if seed.is_multiple_of(3) { Self::healthy(seed) } else { Self::with_crashes(seed) },
            &mut Rng::with_seed(seed ^ 1 << 63),
        );
        for _ in 0..seed % 3 {
            let (rank, frames) = (
                random.usize(..=scenario.size),
                random.usize(..6 * scenario.size) >> random.u8(..3),
            );
            let harm = if scenario.is_resumable && random.u8(..4) == 0 {
                Harm::Reset
            } else {
                Harm::Crash
            };
            scenario.faults.push(Fault { rank, phase: Phase::Grow, visits: 1, frames, harm });
        }
        Self { grows: true, ..scenario }
    }

    /// Cuts heal while ranks are timing out, or part one pair only. No rank is then truly at fault.
    pub fn with_unclear_cuts(seed: u64) -> Self {
        Self::with_faults(seed, |random, rank, size| {
            let lasts = PEER_TIMEOUT.mul_f64(0.9 + 2.0 * random.f64().powi(2));
            match random.u8(..6) {
                0 if random.bool() => Harm::Crash,
                0 => Harm::Stop { is_whole_job: false, lasts },
                1 => Cut::around(vec![rank], size, Some(lasts)),
                2 => Cut::around(some_ranks(random, size), size, Some(lasts)),
                _ => {
                    let other = (rank + random.usize(1..size)) % size;
                    Harm::Cut(Cut { near: vec![rank], far: vec![other], lasts: None })
                }
            }
        })
    }

    fn with_faults(seed: u64, harm: impl Fn(&mut Rng, usize, usize) -> Harm) -> Self {
        let (mut scenario, random) = (Self::healthy(seed), &mut Rng::with_seed(!seed));
        let size = scenario.size;
        for _ in 0..random.usize(1..=size.min(4)) {
            scenario.add_fault(random, |random, rank| harm(random, rank, size));
        }
        scenario
    }

    fn add_fault(&mut self, random: &mut Rng, harm: impl Fn(&mut Rng, usize) -> Harm) {
        use Phase::*;
        // The lowest rank that is left coordinates, so its faults are the most telling.
        let lowest = (0..self.size).find(|&rank| self.faults.iter().all(|f| f.rank != rank));
        let rank = lowest.filter(|_| random.bool()).unwrap_or_else(|| random.usize(..self.size));
        let harm = harm(random, rank);
        let phase =
            [Attempt, Attempt, Agree, Agree, Agree, Shrink, Shrink, Close][random.usize(..8)];
        let (visits, frames) = match phase {
            Attempt => (self.steps.len(), 1 << random.u8(..7)),
            Agree if Some(rank) == lowest => (self.steps.len(), 3 * self.size),
            Agree => (self.steps.len(), 3),
            Shrink if Some(rank) == lowest => (1, 4 * self.size),
            Shrink | Grow | Close => (1, 4),
        };
        let (visits, frames) = (random.usize(1..=visits), random.usize(..frames));
        self.faults.push(Fault { rank, phase, visits, frames, harm });
    }
}

fn some_ranks(random: &mut Rng, size: usize) -> Vec<usize> {
    let count = random.usize(1..size);
    random.choose_multiple(0..size, count)
}
