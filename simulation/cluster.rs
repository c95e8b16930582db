//! The simulated machines: which still run, which can reach each other, and when faults strike.

use std::{
    future,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc::UnboundedSender,
    task::{self, AbortHandle},
    time::{self, Instant},
};

use crate::{
    journal::{Entry, Event},
    link::{Frame, Wire},
    network::Conversation,
    scenario::{Cut, Fault, Harm, Phase, Scenario},
};

/// Sees each frame with its sender, and returns the frames that travel in its place.
pub type Tap = Box<dyn FnMut(usize, Frame) -> Vec<Frame> + Send>;

pub struct Cluster {
    pub scenario: Scenario,
    start: Instant,
    random: Mutex<Rng>,
    state: Mutex<State>,
}

struct State {
    processes: Vec<Process>,
    faults_to_come: Vec<Fault>,
    cuts: Vec<(Instant, Cut)>,
    tap: Option<Tap>,
    journal: Vec<Entry>,
    traffic: DefaultHasher,
}

#[derive(Default)]
struct Process {
    crashed: bool,
    phase: Option<Phase>,
    listener: Option<UnboundedSender<Conversation>>,
    tasks: Vec<AbortHandle>,
    outgoing: Vec<Arc<Wire>>,
}

impl Cluster {
    pub fn new(scenario: &Scenario, tap: Option<Tap>) -> Arc<Self> {
        let state = State {
            processes: (0..scenario.size).map(|_| Process::default()).collect(),
            faults_to_come: scenario.faults.clone(),
            cuts: Vec::new(),
            tap,
            journal: Vec::new(),
            traffic: DefaultHasher::new(),
        };
        Arc::new(Self {
            scenario: scenario.clone(),
            start: Instant::now(),
            random: Mutex::new(Rng::with_seed(scenario.seed).fork()),
            state: Mutex::new(state),
        })
    }

    pub fn draw<T>(&self, draw: impl FnOnce(&mut Rng) -> T) -> T {
        draw(&mut self.random.lock())
    }

    /// Runs a task that ends with the process of `rank`.
    pub fn spawn(
        &self,
        rank: usize,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> task::JoinHandle<()> {
        let handle = tokio::spawn(task);
        self.state.lock().processes[rank].tasks.push(handle.abort_handle());
        handle
    }

    pub fn listen(&self, rank: usize, listener: UnboundedSender<Conversation>) {
        self.state.lock().processes[rank].listener = Some(listener);
    }

    pub fn listener(&self, rank: usize) -> Option<UnboundedSender<Conversation>> {
        self.state.lock().processes[rank].listener.clone()
    }

    /// Has a crash of `rank` break this wire.
    pub fn attach(&self, rank: usize, wire: Arc<Wire>) {
        let process = &mut self.state.lock().processes[rank];
        if process.crashed { wire.close() } else { process.outgoing.push(wire) }
    }

    pub fn has_crashed(&self, rank: usize) -> bool {
        self.state.lock().processes[rank].crashed
    }

    /// The wires break first, so that no peer hears what the rank's destructors say.
    pub fn crash(&self, rank: usize) {
        self.note(rank, Event::Crashed);
        let dead = Process { crashed: true, ..Process::default() };
        let process = std::mem::replace(&mut self.state.lock().processes[rank], dead);
        // Sockets may still deliver what they hold, or a whole host may go down with it.
        let loses_all = self.draw(Rng::bool);
        for wire in process.outgoing {
            wire.tear(|sent| if loses_all { 0 } else { self.draw(|random| random.usize(..=sent)) });
        }
        process.tasks.iter().for_each(AbortHandle::abort);
    }

    /// Returns whether the rank is to leave the job instead.
    pub fn enter(&self, rank: usize, phase: Phase) -> bool {
        let state = &mut *self.state.lock();
        state.processes[rank].phase = Some(phase);
        let mut leaves = false;
        for fault in state.faults_to_come.iter_mut().filter(|f| (f.rank, f.phase) == (rank, phase))
        {
            fault.visits = fault.visits.saturating_sub(1);
            leaves |= fault.visits == 0 && fault.harm == Harm::Leave;
        }
        leaves
    }

    /// Lets the faults strike that were waiting for this frame, and returns what travels.
    pub fn on_send(&self, rank: usize, frame: Frame) -> Vec<Frame> {
        for harm in self.count_frame(rank) {
            if let Harm::Cut(cut) = harm {
                self.note(rank, Event::Cut(cut.clone()));
                self.state.lock().cuts.push((Instant::now(), cut));
            } else {
                self.crash(rank);
            }
        }
        let state = &mut *self.state.lock();
        (self.start.elapsed(), rank, &frame).hash(&mut state.traffic);
        match &mut state.tap {
            Some(tap) => tap(rank, frame),
            None => vec![frame],
        }
    }

    fn count_frame(&self, rank: usize) -> Vec<Harm> {
        let state = &mut *self.state.lock();
        let phase = state.processes[rank].phase;
        let due = state.faults_to_come.extract_if(.., |fault| {
            (fault.rank, Some(fault.phase)) == (rank, phase)
                && fault.visits == 0
                && fault.harm != Harm::Leave
                && fault.frames.checked_sub(1).map(|rest| fault.frames = rest).is_none()
        });
        due.map(|fault| fault.harm).collect()
    }

    /// When something that is sent now arrives, unless a cut holds it up.
    pub fn arrival_time(&self) -> Instant {
        let longest = self.scenario.longest_delay_millis;
        let shortest = if self.scenario.is_steady { longest } else { 0 };
        let millis = self.draw(|random| random.u64(shortest..=longest));
        Instant::now() + Duration::from_millis(millis)
    }

    /// Waits until `due`, and then for as long as the two ranks are cut off from each other.
    pub async fn travel(&self, from: usize, to: usize, due: Instant) {
        if due > Instant::now() {
            time::sleep_until(due).await;
        }
        // This shuffles what happens within one tick of the clock.
        for _ in 0..self.draw(|random| random.u8(..3)) {
            task::yield_now().await;
        }
        while let Some(healing) = self.cut_between(from, to) {
            match healing {
                Some(moment) => time::sleep_until(moment).await,
                None => future::pending().await,
            }
        }
    }

    /// The end, if it has one, of a cut that now separates the two.
    fn cut_between(&self, one: usize, other: usize) -> Option<Option<Instant>> {
        let cuts = &self.state.lock().cuts;
        let between = cuts.iter().filter(|(_, cut)| cut.separates(one, other));
        between
            .map(|(since, cut)| cut.lasts.map(|lasts| *since + lasts))
            .find(|end| end.is_none_or(|end| Instant::now() < end))
    }

    /// A crashed rank runs on to the end of its poll. What it sees there never happened.
    pub fn note(&self, rank: usize, event: Event) {
        let state = &mut *self.state.lock();
        if !state.processes[rank].crashed {
            state.journal.push(Entry { at: self.start.elapsed(), rank, event });
        }
    }

    pub fn journal(&self) -> Vec<Entry> {
        self.state.lock().journal.clone()
    }

    /// A hash of every frame so far, with its sender and its time.
    pub fn traffic(&self) -> u64 {
        self.state.lock().traffic.finish()
    }
}
