//! Takes one host's ranks from their start to their end.

use std::collections::{HashMap, HashSet, VecDeque};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use rankwire_base::os::processes::Process;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::yield_now;
use tokio::time::Instant;

use super::input::InputFeed;
use super::lifelines::Lifelines;
use super::output::OutputPumps;
use super::processes::{self, describe_remaining};
use super::spawn::Spawner;
use crate::os::signals::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use crate::os::{self, Pid, Stream, process_tree};
use crate::run::job::Wrapper;
use crate::run::link::Sender;
use crate::run::protocol::{Event, Exit, Request, Status};
use crate::run::signals::{self, Signals};
use crate::run::sleep_until;

/// A wait for processes to end is explained once it has lasted this long.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
/// Between SIGTERM and SIGKILL, for processes that have had the grace period already.
const LAST_CHANCE: Duration = Duration::from_secs(2);
/// How often the ranks are checked for a debugger, and how much longer that is for each of them.
const WATCH_EVERY: Duration = Duration::from_millis(250);
const WATCH_PER_RANK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Paused,
    /// The ranks of all hosts have ended; their descendants have until then.
    Lingering(Instant),
    /// All have been signalled, and are killed then.
    Stopping(Instant),
    /// No process is left, only output.
    Draining,
}

pub struct EventLoop {
    phase: Phase,
    explain_at: Option<Instant>,
    /// Each with the members to apply to, if it is a replacement.
    unstarted: VecDeque<(usize, Option<String>)>,
    running: HashMap<Pid, usize>,
    /// The ranks that a debugger has stopped.
    held: HashSet<usize>,
    has_abandoned: bool,
    spawner: Spawner,
    lifelines: Lifelines,
    input: InputFeed,
    output: OutputPumps,
    events: Sender<Event>,
}

impl EventLoop {
    pub fn new(spawner: Spawner, lifelines: Lifelines, events: Sender<Event>) -> Self {
        Self {
            phase: Phase::Running,
            explain_at: None,
            unstarted: spawner.assignment.ranks.iter().map(|&rank| (rank, None)).collect(),
            running: HashMap::new(),
            held: HashSet::new(),
            has_abandoned: false,
            input: InputFeed::new(events.clone()),
            output: OutputPumps::new(events.clone()),
            spawner,
            lifelines,
            events,
        }
    }

    /// Returns when the job has ended, or as soon as the launcher has gone.
    pub async fn run(&mut self, requests: &mut UnboundedReceiver<Request>) -> Result<()> {
        let mut signals = Signals::catch_termination()?;
        let mut child_ended = process_tree::Endings::new().context("cannot catch SIGCHLD")?;
        let period = WATCH_EVERY + WATCH_PER_RANK * self.unstarted.len() as u32;
        let mut watch_at = Instant::now() + period;
        loop {
            let deadline = match self.phase {
                Phase::Lingering(deadline) | Phase::Stopping(deadline) => Some(deadline),
                _ => None,
            };
            let starting = self.phase == Phase::Running && !self.unstarted.is_empty();
            tokio::select! {
                request = requests.recv() => match request {
                    Some(request) => self.on_request(request),
                    None => return Ok(()),
                },
                signal = signals.next() => {
                    let signal_name = signals::describe(signal);
                    self.events.send(Event::Failed(format!("the agent process got {signal_name}, and ended the job")));
                    self.stop(signal, self.grace());
                }
                // One rank per turn, so that a large job can be interrupted while it starts.
                () = yield_now(), if starting => self.start_next_rank()?,
                () = child_ended.next() => {
                    // Lets a rank's last words get ahead of the news of its end.
                    yield_now().await;
                    self.reap()?;
                }
                result = self.lifelines.serve() => result?,
                () = self.input.feed() => {}
                () = sleep_until(Some(watch_at)) => {
                    self.look_for_debuggers();
                    watch_at = Instant::now() + period;
                }
                () = sleep_until(self.explain_at) => self.explain_wait(),
                () = sleep_until(deadline) => self.escalate()?,
                () = self.output.drain(), if self.phase == Phase::Draining => return Ok(()),
            }
            if matches!(self.phase, Phase::Stopping(_) | Phase::Lingering(_))
                && self.running.is_empty()
            {
                // No SIGCHLD comes if no process was running by then.
                self.reap()?;
            }
        }
    }

    fn grace(&self) -> Duration {
        self.spawner.assignment.job.grace
    }

    fn goes_on(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Paused)
    }

    fn processes_of(&self, rank: usize) -> impl Iterator<Item = Pid> {
        self.running.iter().filter(move |&(_, &known)| known == rank).map(|(&process, _)| process)
    }

    fn on_request(&mut self, request: Request) {
        match request {
            Request::Prepare(_) | Request::Start { .. } | Request::TraceTaken => {}
            Request::Input(bytes) => self.input.write(bytes),
            Request::EndOfInput => self.input.close(),
            Request::Printed { length } => self.output.printed(length),
            Request::Pause => {
                if self.phase == Phase::Running {
                    self.phase = Phase::Paused;
                    process_tree::signal_descendants(SIGSTOP);
                }
                self.events.send(Event::Paused);
            }
            Request::Resume => {
                if self.phase == Phase::Paused {
                    self.phase = Phase::Running;
                }
                process_tree::signal_descendants(SIGCONT);
            }
            Request::Signal { signal } => {
                let joined = self.lifelines.members().map(|(process, _)| process).collect();
                processes::forward(signal, &self.running, &joined);
            }
            Request::Interrupt { rank } => {
                self.processes_of(rank).for_each(|process| os::signals::send(process, SIGINT));
            }
            Request::Replace { rank, root } if self.goes_on() => {
                self.unstarted.push_back((rank, Some(root)))
            }
            Request::Replace { .. } => {}
            Request::Kill { rank } => {
                self.unstarted.retain(|(unstarted, _)| *unstarted != rank);
                process_tree::families(self.processes_of(rank))
                    .into_values()
                    .flatten()
                    .for_each(|process| os::signals::send(process, SIGKILL));
            }
            Request::Absent { rank, joins } => self.lifelines.announce_absence(rank, joins),
            Request::Held { rank, is_held } => self.lifelines.announce_hold(rank, is_held),
            Request::Conclude if self.goes_on() => {
                self.phase = Phase::Lingering(Instant::now() + self.grace());
                self.explain_at = Some(Instant::now() + EXPLAIN_AFTER);
            }
            Request::Conclude => {}
            Request::Stop { signal } => self.stop(signal, self.grace()),
        }
    }

    fn start_next_rank(&mut self) -> Result<()> {
        let Some((rank, root)) = self.unstarted.pop_front() else { return Ok(()) };
        if self.spawner.assignment.job.reports_bindings {
            self.events.send(Event::Notice(self.spawner.describe_binding(rank)));
        }
        let (mut process, stdout) = self.spawner.spawn(rank, root.as_deref())?;
        let (stdin, stderr) = (process.stdin.take(), process.stderr.take());
        self.running.insert(process.id() as Pid, rank);
        process_tree::watch(process);
        if let Some(stdin) = stdin {
            self.input.connect(stdin.into())?;
        }
        self.output.connect(&self.spawner.assignment, rank, Stream::Stdout, stdout.into())?;
        if let Some(stderr) = stderr {
            self.output.connect(&self.spawner.assignment, rank, Stream::Stderr, stderr.into())?;
        }
        if self.unstarted.is_empty() {
            self.events.send(Event::Started);
        }
        Ok(())
    }

    fn is_wrapped(&self, rank: usize) -> bool {
        Wrapper::of(&self.spawner.assignment.job.wrappers, rank).is_some()
    }

    /// A wrapped rank counts as held for as long as it runs.
    fn look_for_debuggers(&mut self) {
        let is_stopped =
            |process: Pid| Process::with_id(process).is_some_and(|it| it.is_stopped_by_tracer);
        let members = self
            .lifelines
            .members()
            .filter(|&(process, rank)| !self.is_wrapped(rank) && is_stopped(process));
        let held: HashSet<_> = members.map(|(_, rank)| rank).collect();
        for &rank in held.symmetric_difference(&self.held) {
            self.events.send(Event::Held { rank, is_held: held.contains(&rank) });
        }
        self.held = held;
    }

    fn reap(&mut self) -> Result<()> {
        let mut ended = Vec::new();
        let has_children = process_tree::reap(&mut ended).context("cannot wait for the ranks")?;
        ended.into_iter().try_for_each(|(pid, status)| self.report_exit(pid, status))?;
        // Replacements may be asked for, so the agent stays when its ranks have ended.
        let awaits_more = self.spawner.assignment.job.respawns > 0 && self.goes_on();
        if !has_children && self.unstarted.is_empty() && !awaits_more {
            self.drain();
        }
        Ok(())
    }

    fn drain(&mut self) {
        if std::mem::replace(&mut self.phase, Phase::Draining) != Phase::Draining {
            self.input.settle();
            self.events.send(Event::Draining);
        }
    }

    fn report_exit(&mut self, pid: Pid, status: ExitStatus) -> Result<()> {
        let Some(rank) = self.running.remove(&pid) else { return Ok(()) };
        let status = match os::signals::killer(status) {
            Some(signal) => Status::Signal(signal),
            None => Status::Code(status.code().map_or(u32::MAX, i32::cast_unsigned)),
        };
        if self.held.remove(&rank) || self.is_wrapped(rank) {
            self.events.send(Event::Held { rank, is_held: false });
        }
        let (mut blames, joins) = self.lifelines.take(rank)?;
        blames.retain(|_| status.is_failure());
        self.events.send(Event::Exited(Exit { rank, status, blames, joins }));
        Ok(())
    }

    fn stop(&mut self, signal: i32, grace: Duration) {
        if !matches!(self.phase, Phase::Stopping(_) | Phase::Draining) {
            self.phase = Phase::Stopping(Instant::now() + grace);
            self.explain_at =
                Some(Instant::now() + EXPLAIN_AFTER).filter(|_| grace > EXPLAIN_AFTER);
            self.unstarted.clear();
            process_tree::signal_descendants(signal);
            // A stopped process acts on the signal only once it runs.
            process_tree::signal_descendants(SIGCONT);
        }
    }

    fn explain_wait(&mut self) {
        let (grace, remaining) = (self.grace(), describe_remaining(&self.running));
        self.explain_at = None;
        self.events.send(Event::Notice(match (self.phase, remaining) {
            (Phase::Lingering(_), Some(names)) => {
                format!("waiting up to {grace:?} for what the ranks have left running: {names}")
            }
            (Phase::Stopping(_), Some(names)) => {
                format!("waiting up to {grace:?} for {names} to end")
            }
            _ => return,
        }));
    }

    fn escalate(&mut self) -> Result<()> {
        let (grace, remaining) = (self.grace(), describe_remaining(&self.running));
        if let Phase::Lingering(_) = self.phase {
            if let Some(names) = remaining {
                self.events.send(Event::Failed(format!(
                    "the ranks have left {names} running for more than {grace:?}, so it is ended unfinished. \
                     Have them wait for it or end it, or raise --grace"
                )));
            }
            self.has_abandoned = true;
            self.stop(SIGTERM, LAST_CHANCE.min(grace));
        } else {
            if let Some(names) = remaining.filter(|_| !self.has_abandoned) {
                self.events.send(Event::Notice(format!(
                    "killing {names} after {grace:?}; raise --grace to allow more time"
                )));
            }
            process_tree::kill_children(&HashSet::new())?;
            self.drain();
        }
        Ok(())
    }
}
