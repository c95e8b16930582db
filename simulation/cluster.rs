//! The simulated machines: which still run, which can reach each other, and when faults strike.

use std::{
    future,
    hash::{DefaultHasher, Hash, Hasher},
    pin::pin,
    sync::Arc,
    task::ready,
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
    program::Place,
    scenario::{Cut, Fault, Harm, Phase, Scenario},
};

/// Sees each frame with its sender, and returns the frames that travel in its place.
pub type Tap = Box<dyn FnMut(usize, Frame) -> Vec<Frame> + Send>;

/// Each attempt to grow may use a number up.
const SPARE_RANKS: usize = 8;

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
    /// The port of the newcomer, whose listener takes calls before it knows its rank.
    applicant: Option<u16>,
    growth: Place,
}

#[derive(Default)]
struct Process {
    crashed: bool,
    phase: Option<Phase>,
    listener: Option<UnboundedSender<Conversation>>,
    tasks: Vec<AbortHandle>,
    /// Each with the rank that it leads to.
    outgoing: Vec<(usize, Arc<Wire>)>,
    stopped_until: Option<Instant>,
}

impl Cluster {
    pub fn new(scenario: &Scenario, tap: Option<Tap>) -> Arc<Self> {
        let state = State {
            processes: (0..scenario.size + SPARE_RANKS).map(|_| Process::default()).collect(),
            faults_to_come: scenario.faults.clone(),
            cuts: Vec::new(),
            tap,
            journal: Vec::new(),
            traffic: DefaultHasher::new(),
            applicant: None,
            growth: Place::default(),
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
        self: &Arc<Self>,
        rank: usize,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> task::JoinHandle<()> {
        let handle = tokio::spawn(self.clone().unless_stopped(rank, task));
        self.state.lock().processes[rank].tasks.push(handle.abort_handle());
        handle
    }

    /// Polls `task` only while the process of `rank` runs.
    pub async fn unless_stopped(self: Arc<Self>, rank: usize, task: impl Future<Output = ()>) {
        let (mut task, mut pause) = (pin!(task), pin!(time::sleep(Duration::ZERO)));
        future::poll_fn(|context| {
            let stopped_until = self.state.lock().processes[rank].stopped_until;
            if let Some(until) = stopped_until.filter(|&until| until > Instant::now()) {
                pause.as_mut().reset(until);
                ready!(pause.as_mut().poll(context));
            }
            task.as_mut().poll(context)
        })
        .await
    }

    pub fn set_applicant(&self, port: Option<u16>) {
        self.state.lock().applicant = port;
    }

    pub fn is_applicant(&self, port: u16) -> bool {
        self.state.lock().applicant == Some(port)
    }

    /// Stands for the state that a newcomer fetches.
    pub fn place_of_growth(&self) -> Place {
        self.state.lock().growth
    }

    pub fn note_growth(&self, place: Place) {
        let growth = &mut self.state.lock().growth;
        *growth = place.max(*growth);
    }

    pub fn listen(&self, rank: usize, listener: UnboundedSender<Conversation>) {
        let state = &mut *self.state.lock();
        state.processes[rank].listener = Some(listener);
        state.applicant.take_if(|_| rank >= self.scenario.size);
    }

    pub fn listener(&self, rank: usize) -> Option<UnboundedSender<Conversation>> {
        self.state.lock().processes[rank].listener.clone()
    }

    /// Has a crash of `rank` break this wire.
    pub fn attach(&self, rank: usize, to: usize, wire: Arc<Wire>) {
        let process = &mut self.state.lock().processes[rank];
        if process.crashed { wire.close() } else { process.outgoing.push((to, wire)) }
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
        for (_, wire) in process.outgoing {
            wire.tear(|sent| if loses_all { 0 } else { self.draw(|random| random.usize(..=sent)) });
        }
        process.tasks.iter().for_each(AbortHandle::abort);
    }

    /// Breaks some of the connections of `rank`, with some of what is on its way in each direction.
    fn reset(&self, rank: usize) {
        self.note(rank, Event::Reset);
        let count = self.state.lock().processes.len();
        for peer in (0..count).filter(|_| self.draw(|random| random.u8(..3) > 0)) {
            for (from, to) in [(rank, peer), (peer, rank)] {
                let wires: Vec<_> = self.state.lock().processes[from]
                    .outgoing
                    .extract_if(.., |it| it.0 == to)
                    .collect();
                wires.into_iter().for_each(|(_, wire)| {
                    wire.tear(|sent| self.draw(|random| random.usize(..=sent)))
                });
            }
        }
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
        for harm in self.count_frame(rank).into_iter().take_while(|_| !self.has_crashed(rank)) {
            match harm {
                Harm::Cut(cut) => {
                    self.note(rank, Event::Cut(cut.clone()));
                    self.state.lock().cuts.push((Instant::now(), cut));
                }
                Harm::Stop { is_whole_job, lasts } => {
                    self.note(rank, Event::Stopped { is_whole_job, lasts });
                    let (processes, until) =
                        (&mut self.state.lock().processes, Some(Instant::now() + lasts));
                    let stopped = processes
                        .iter_mut()
                        .enumerate()
                        .filter(|(other, _)| is_whole_job || *other == rank);
                    stopped.for_each(|(_, process)| {
                        process.stopped_until = process.stopped_until.max(until)
                    });
                }
                Harm::Reset => self.reset(rank),
                Harm::Crash | Harm::Leave => self.crash(rank),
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
