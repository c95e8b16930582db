//! Takes one host's ranks from their start to their end.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::yield_now;
use tokio::time::Instant;

use super::blames::Blames;
use super::input::InputFeed;
use super::output::OutputPumps;
use super::spawn::Spawner;
use crate::os::process_tree;
use crate::run::link::Sender;
use crate::run::protocol::{Assignment, Event, Exit, GRACE, Request, Status, Stream};
use crate::run::signals::{self, Signals};
use crate::run::sleep_until;

/// How long processes that outlive the last rank, such as its `tee`, have to end by themselves.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Paused,
    /// The ranks have ended; their descendants have until then.
    Lingering(Instant),
    /// All have been signalled, and are killed then.
    Stopping(Instant),
    /// No process is left, only output.
    Draining,
}

pub struct EventLoop {
    phase: Phase,
    unstarted: VecDeque<usize>,
    running: HashMap<Pid, usize>,
    spawner: Spawner,
    blames: Blames,
    input: InputFeed,
    output: OutputPumps,
    events: Sender<Event>,
}

impl EventLoop {
    pub fn new(assignment: Assignment, events: Sender<Event>) -> Result<Self> {
        let blames = Blames::listen(assignment.size)?;
        Ok(Self {
            phase: Phase::Running,
            unstarted: assignment.ranks.iter().copied().collect(),
            running: HashMap::new(),
            input: InputFeed::new(events.clone()),
            output: OutputPumps::new(&assignment, events.clone()),
            spawner: Spawner::new(assignment, blames.socket_name())?,
            blames,
            events,
        })
    }

    /// Returns when the job has ended, or as soon as the launcher has gone.
    pub async fn run(&mut self, requests: &mut UnboundedReceiver<Request>) -> Result<()> {
        let mut signals = Signals::catch_termination()?;
        let mut child_ended = unix::signal(SignalKind::child()).context("cannot catch SIGCHLD")?;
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
                    let signal_name = signals::describe(signal.as_raw());
                    self.events.send(Event::Failed(format!("the agent process got {signal_name}, and ended the job")));
                    self.stop(signal);
                }
                // One rank per turn, so that a large job can be interrupted while it starts.
                () = yield_now(), if starting => self.start_next_rank()?,
                _ = child_ended.recv() => {
                    // Lets a rank's last words get ahead of the news of its end.
                    yield_now().await;
                    self.reap()?;
                }
                result = self.blames.serve() => result?,
                () = sleep_until(deadline) => self.escalate()?,
                () = self.output.drain(), if self.phase == Phase::Draining => return Ok(()),
            }
            if matches!(self.phase, Phase::Stopping(_)) && self.running.is_empty() {
                // No SIGCHLD comes if the stop found no process running.
                self.reap()?;
            }
        }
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
                    process_tree::signal_descendants(Signal::STOP);
                }
                self.events.send(Event::Paused);
            }
            Request::Resume => {
                if self.phase == Phase::Paused {
                    self.phase = Phase::Running;
                }
                process_tree::signal_descendants(Signal::CONT);
            }
            Request::Stop { signal } => {
                self.stop(Signal::from_named_raw(signal).unwrap_or(Signal::TERM))
            }
        }
    }

    fn start_next_rank(&mut self) -> Result<()> {
        let Some(rank) = self.unstarted.pop_front() else { return Ok(()) };
        let process = self.spawner.spawn(rank)?;
        self.running.insert(process.pid, rank);
        if let Some(stdin) = process.stdin {
            self.input.connect(stdin)?;
        }
        self.output.connect(rank, Stream::Stdout, process.stdout)?;
        if let Some(stderr) = process.stderr {
            self.output.connect(rank, Stream::Stderr, stderr)?;
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        let has_children = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.report_exit(pid, status)?,
                Ok(None) => break true,
                Err(Errno::CHILD) => break false,
                Err(error) => return Err(error).context("cannot wait for the ranks"),
            }
        };
        if self.running.is_empty() && self.unstarted.is_empty() {
            self.phase = match self.phase {
                _ if !has_children => Phase::Draining,
                Phase::Running | Phase::Paused => Phase::Lingering(Instant::now() + LINGER),
                phase => phase,
            };
        }
        Ok(())
    }

    fn report_exit(&mut self, pid: Pid, status: WaitStatus) -> Result<()> {
        let Some(rank) = self.running.remove(&pid) else { return Ok(()) };
        let status = match status.terminating_signal() {
            Some(signal) => Status::Signal(signal),
            None => Status::Code(status.exit_status().map_or(u8::MAX, |code| code as u8)),
        };
        let blames = if status.is_failure() { self.blames.take(rank)? } else { Vec::new() };
        self.events.send(Event::Exited(Exit { rank, status, blames }));
        Ok(())
    }

    fn stop(&mut self, signal: Signal) {
        if !matches!(self.phase, Phase::Stopping(_) | Phase::Draining) {
            self.phase = Phase::Stopping(Instant::now() + GRACE);
            self.unstarted.clear();
            process_tree::signal_descendants(signal);
            // A stopped process acts on the signal only once it runs.
            process_tree::signal_descendants(Signal::CONT);
        }
    }

    fn escalate(&mut self) -> Result<()> {
        if let Phase::Lingering(_) = self.phase {
            self.stop(Signal::TERM);
        } else {
            process_tree::kill_children(&HashSet::new())?;
            self.phase = Phase::Draining;
        }
        Ok(())
    }
}
