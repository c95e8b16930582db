//! The launcher's event loop: it hears the agents and the user, and decides when the job ends.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::Instant;

use super::agents::Agents;
use super::hearing::News;
use super::input::{self, Input};
use super::job::{Job, Wrapper};
use super::logs::Logs;
use super::printer::Printer;
use super::protocol::{Event, Exit, Request, Status};
use super::replacements::Replacements;
use super::signals::{self, Signals, TERMINATION};
use super::sleep_until;
use super::trace::Trace;
use super::verdict::Verdict;
use crate::os;
use crate::os::signals::{
    SIGCONT, SIGHUP, SIGINT, SIGPIPE, SIGSTOP, SIGTERM, SIGTSTP, SIGURG, SIGWINCH,
};

/// After a signal, how much longer than the ranks a stalled reader of the output is waited for.
const OUTPUT_GRACE: Duration = Duration::from_secs(3);
/// `timeout`, schedulers and wrappers deliver one request twice. A person takes longer than this.
const ECHO: Duration = Duration::from_millis(200);
/// How often a job in the background is checked for a rank that reads the terminal.
const WATCH_EVERY: Duration = Duration::from_millis(100);
/// As of `timeout`.
const TIMED_OUT: u32 = 124;

/// How the launcher is to end.
pub enum Ending {
    Status(u32),
    /// It has been told to, by this signal.
    Signal(i32),
}

pub struct Supervisor<'a> {
    job: &'a Job,
    agents: Agents<'a>,
    signals: Signals,
    /// From the start of the ranks on, if the input has to be passed on.
    input: Option<Input>,
    printer: Printer,
    verdict: Verdict,
    replacements: Replacements,
    trace: Option<&'a Trace>,
    /// Whether any rank is known to have started.
    has_begun: bool,
    /// The fewest jobs that a rank which has ended had joined.
    fewest_joins: usize,
    /// After Ctrl-Z, the agents whose ranks are not frozen yet.
    pausing: HashSet<usize>,
    /// The agents that may still have processes.
    busy: HashSet<usize>,
    /// The first reason to end the job early. Exits after it are the launcher's own doing.
    outcome: Option<Result<u32>>,
    /// The first signal to end the job, and when it came.
    signalled: Option<(i32, Instant)>,
    /// When `--timeout` ends the job, until it has.
    time_limit: Option<Instant>,
    /// When a signal or the time limit has begun to end the job.
    ending_since: Option<Instant>,
    /// After `bg`, when to look whether a rank reads the terminal.
    watch_input_at: Option<Instant>,
    /// When to stop waiting for anything.
    give_up_at: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        job: &'a Job,
        agents: Agents<'a>,
        signals: Signals,
        trace: Option<&'a Trace>,
        logs: Option<Logs>,
    ) -> Result<Self> {
        let mut verdict = Verdict::new(job.size(), job.keep_going);
        if agents.any_remote() {
            verdict.name_hosts(&agents.names_by_rank());
        }
        Ok(Self {
            job,
            printer: Printer::start(job.size(), job.labels, logs)?,
            agents,
            signals,
            input: None,
            verdict,
            replacements: Replacements::new(job.respawns),
            trace,
            has_begun: false,
            fewest_joins: usize::MAX,
            pausing: HashSet::new(),
            busy: HashSet::new(),
            outcome: None,
            signalled: None,
            time_limit: job.timeout.map(|timeout| Instant::now() + timeout),
            ending_since: None,
            watch_input_at: None,
            give_up_at: None,
        })
    }

    /// Returns once the job's processes are gone and its output is written.
    ///
    /// The hosts have `patience` to get ready.
    pub async fn run(mut self, patience: Duration) -> Result<Ending> {
        match self.start(patience).await {
            Ok(()) if self.outcome.is_none() => self.follow_agents().await,
            Ok(()) => {}
            Err(error) => self.outcome = Some(Err(error)),
        }
        let agent_result = self.agents.dismiss();
        self.busy.clear();
        // Even an impatient user is told why the job has ended.
        self.give_up_at = self.give_up_at.map(|at| at.max(Instant::now() + ECHO));
        self.finish_printing().await;
        let outcome = self.outcome.unwrap_or(Ok(self.verdict.exit_code()));
        match self.signalled {
            Some((signal, _)) => Ok(Ending::Signal(signal)),
            None => outcome.and_then(|code| agent_result.map(|()| Ending::Status(code))),
        }
    }

    /// Starts the ranks once every host is ready, unless a signal ends the job first.
    async fn start(&mut self, patience: Duration) -> Result<()> {
        let mut early = Vec::new();
        loop {
            tokio::select! {
                prepared = self.agents.prepare(&self.printer, patience) => break prepared?,
                () = sleep_until(self.time_limit) => {
                    self.on_time_limit();
                    return Ok(());
                }
                signal = self.signals.next() => match signal {
                    SIGTSTP => {
                        suspend();
                        self.agents.renew_patience();
                    }
                    _ if TERMINATION.contains(&signal) => {
                        self.on_termination(signal);
                        return Ok(());
                    }
                    SIGCONT | SIGWINCH | SIGURG => {}
                    _ => early.push(signal),
                },
            }
        }
        for signal in early {
            self.printer.notice(format!(
                "{} came before any rank had started, and is dropped",
                signals::describe(signal)
            ));
        }
        self.agents.start_ranks()?;
        self.busy = self.agents.running().collect();
        let reader = self.job.input_rank.and_then(|rank| self.agents.input_for(rank));
        self.input = reader.map(Input::start).transpose()?;
        Ok(())
    }

    async fn follow_agents(&mut self) {
        loop {
            let blame_deadline = self.verdict.deadline().filter(|_| self.outcome.is_none());
            tokio::select! {
                biased;
                signal = self.signals.next() => self.on_signal(signal),
                () = sleep_until(self.give_up_at) => return,
                Some(error) = self.printer.next_error() => self.on_output_error(error),
                () = sleep_until(blame_deadline) => self.report_failures(),
                () = sleep_until(self.time_limit) => self.on_time_limit(),
                () = sleep_until(self.watch_input_at) => self.watch_input(),
                news = self.agents.next() => match news {
                    Some((agent, News::Event(event))) => self.on_event(agent, event),
                    Some((agent, News::Ended(garbled))) => self.on_end(agent, garbled),
                    Some((_, News::Greeted { .. })) => {}
                    None => return,
                },
            }
        }
    }

    async fn finish_printing(&mut self) {
        self.printer.close();
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => match signal {
                    SIGTSTP => suspend(),
                    _ => self.on_signal(signal),
                },
                error = self.printer.next_error() => match error {
                    Some(error) => self.on_output_error(error),
                    None => return,
                },
                () = sleep_until(self.time_limit) => self.on_time_limit(),
                () = sleep_until(self.give_up_at) => return,
            }
        }
    }

    fn on_event(&mut self, agent: usize, event: Event) {
        let shows_a_rank = matches!(event, Event::Started | Event::Output(_) | Event::Exited(_));
        if shows_a_rank && !std::mem::replace(&mut self.has_begun, true) {
            self.printer.begin(self.agents.senders());
        }
        match event {
            Event::Output(output) => self.printer.output(agent, output),
            Event::Notice(text) => self.printer.notice(self.agents.get(agent).locate(text)),
            Event::InputTaken { length, wants_more } => {
                self.input.iter().for_each(|input| input.consume(length, wants_more))
            }
            Event::Paused => self.on_paused(agent),
            Event::Held { rank, is_held } => {
                let rank = self.replacements.world_rank_in(rank);
                self.agents.tell_all(|| Request::Held { rank, is_held })
            }
            Event::Listens { rank, world_rank, address } => {
                if self.replacements.on_joined(rank, world_rank, address) {
                    if Wrapper::of(&self.job.wrappers, rank).is_some() {
                        self.agents.tell_all(|| Request::Held { rank: world_rank, is_held: true });
                    }
                    if let Some(report) = self.verdict.revive(rank) {
                        self.printer.notice(report);
                    }
                    self.printer.notice(format!(
                        "the replacement of rank {rank} has joined, as rank {world_rank} of the job"
                    ));
                }
            }
            Event::Dropped { world_rank } => self
                .replacements
                .place_of(world_rank)
                .into_iter()
                .for_each(|rank| self.agents.tell_all(|| Request::Kill { rank })),
            Event::Draining => self.on_idle(agent),
            Event::Exited(exit) if self.outcome.is_none() => self.on_exit(exit),
            Event::Failed(reason) => {
                let reason = self.agents.get(agent).locate(reason);
                self.stop(SIGTERM, Err(anyhow!(reason)));
            }
            Event::Trace(events) => {
                if let Some(Err(error)) = self.trace.map(|trace| trace.append(&events)) {
                    self.stop(SIGTERM, Err(error));
                }
                self.agents.get(agent).sender.send(Request::TraceTaken);
                self.set_time_to_give_up();
            }
            Event::Exited(_) | Event::Ready { .. } | Event::Started | Event::Finished => {}
        }
    }

    fn on_exit(&mut self, mut exit: Exit) {
        let place = |&blamed: &usize| {
            let is_original = blamed < self.job.size();
            self.replacements.last_place_of(blamed).or(is_original.then_some(blamed))
        };
        exit.blames = exit.blames.iter().filter_map(place).filter(|&it| it != exit.rank).collect();
        let Exit { rank, joins, status, .. } = exit;
        if self.replacements.on_exit(rank) {
            if !self.verdict.have_all_exited() {
                self.printer
                    .notice(format!("the replacement of rank {rank} has ended without joining"));
                self.replace(rank);
            }
            return;
        }
        // How often a lost rank had joined is not known.
        if joins < self.fewest_joins && exit.status != Status::Lost {
            self.fewest_joins = joins;
            self.agents.tell_all(|| Request::Absent { rank, joins });
        }
        self.verdict.record(exit, Instant::now());
        self.report_failures();
        if self.verdict.have_all_exited() {
            self.replacements
                .waiting()
                .for_each(|rank| self.agents.tell_all(|| Request::Kill { rank }));
            self.agents.tell_all(|| Request::Conclude);
        } else if status.is_failure() {
            self.replace(rank);
        }
    }

    fn replace(&mut self, rank: usize) {
        if let Some(root) = self.replacements.replace(rank)
            && let Some(agent) = self.agents.place_replacement(rank)
        {
            let left = self.replacements.left();
            self.printer.notice(agent.locate(format!(
                "starting a replacement of rank {rank}; --respawn allows {left} more"
            )));
            agent.sender.send(Request::Replace { rank, root });
        }
    }

    fn on_paused(&mut self, agent: usize) {
        if self.pausing.remove(&agent) && self.pausing.is_empty() {
            suspend();
            self.agents.tell_all(|| Request::Resume);
            self.watch_input_at =
                Some(Instant::now() + WATCH_EVERY).filter(|_| self.input.is_none());
        }
    }

    /// Ranks are outside job control, so the launcher stops one that would take the shell's keys.
    fn watch_input(&mut self) {
        self.watch_input_at = None;
        if os::input::is_in_foreground() {
            return;
        }
        if self.job.prompting_rank.is_some() || input::is_awaited() {
            self.on_signal(SIGTSTP);
        } else {
            self.watch_input_at = Some(Instant::now() + WATCH_EVERY);
        }
    }

    fn on_time_limit(&mut self) {
        self.time_limit = None;
        if self.outcome.is_none() {
            let timeout = self.job.timeout.unwrap_or_default();
            self.printer.notice(format!("ending the job at its --timeout of {timeout:?}"));
            self.stop(SIGTERM, Ok(TIMED_OUT));
        }
        self.ending_since.get_or_insert_with(Instant::now);
        self.set_time_to_give_up();
    }

    fn on_idle(&mut self, agent: usize) {
        if self.busy.remove(&agent) {
            self.set_time_to_give_up();
        }
    }

    fn on_end(&mut self, index: usize, garbled: Option<String>) {
        self.on_paused(index);
        self.on_idle(index);
        let agent = self.agents.get(index);
        let mut lost = agent.host.ranks.clone();
        let waiting: HashSet<_> =
            self.replacements.waiting().filter(|_| !self.verdict.have_all_exited()).collect();
        lost.retain(|rank| !self.verdict.has_exited(*rank) || waiting.contains(rank));
        if lost.is_empty() || self.outcome.is_some() {
            return;
        }
        match agent.explain_loss(garbled) {
            Some(reason) if self.job.keep_going => {
                self.printer.notice(reason);
                self.replacements.on_lost(&lost);
                for rank in lost {
                    self.on_exit(Exit { rank, status: Status::Lost, blames: Vec::new(), joins: 0 });
                }
            }
            Some(reason) => self.stop(SIGTERM, Err(anyhow!(reason))),
            None => {
                let waited = self.agents.wait_for_local();
                let early =
                    anyhow!("the agent process ended before its ranks, so the job was killed");
                self.stop(SIGTERM, waited.and(Err(early)));
            }
        }
    }

    fn report_failures(&mut self) {
        while let Some(report) = self.verdict.next_report(Instant::now()) {
            self.printer.notice(report);
        }
        if self.verdict.ends_job() {
            self.stop(SIGTERM, Ok(self.verdict.exit_code()));
        }
    }

    fn on_signal(&mut self, signal: i32) {
        let debugged = self.job.prompting_rank.filter(|&rank| {
            io::stdin().is_terminal() && self.outcome.is_none() && !self.verdict.has_exited(rank)
        });
        match (signal, debugged) {
            (SIGTSTP, _) => {
                self.pausing = self.agents.running().collect();
                self.agents.tell_all(|| Request::Pause);
            }
            (SIGINT, Some(rank)) => self.agents.tell_all(|| Request::Interrupt { rank }),
            _ if TERMINATION.contains(&signal) => self.on_termination(signal),
            _ => self.agents.tell_all(|| Request::Signal { signal }),
        }
    }

    fn on_termination(&mut self, signal: i32) {
        match self.signalled {
            None => {
                if let Some(Err(error)) = &self.outcome {
                    self.printer.notice(format!("{error:#}"));
                }
                self.printer.notice(format!("ending the job on {}", signals::describe(signal)));
                self.stop(signal, Ok(Status::Signal(signal).exit_code()));
                self.signalled = Some((signal, Instant::now()));
                self.ending_since.get_or_insert_with(Instant::now);
                self.set_time_to_give_up();
            }
            // A terminal that closes is no reason to break a checkpoint off.
            Some((_, first)) if signal == SIGHUP || first.elapsed() < ECHO => {}
            Some(_) => {
                self.printer
                    .notice(format!("killing the job on another {}", signals::describe(signal)));
                self.give_up_at = Some(Instant::now());
            }
        }
    }

    /// After a signal or the time limit, the launcher waits for processes, and only briefly for anything else.
    fn set_time_to_give_up(&mut self) {
        let Some(since) = self.ending_since else { return };
        let processes_end = if self.busy.is_empty() {
            Instant::now()
        } else {
            Instant::now().max(since + self.job.grace)
        };
        self.give_up_at = Some(processes_end + OUTPUT_GRACE);
    }

    fn on_output_error(&mut self, error: io::Error) {
        let outcome = match error.kind() {
            io::ErrorKind::BrokenPipe => Ok(Status::Signal(SIGPIPE).exit_code()),
            _ => Err(anyhow!(error).context("cannot write the job's output")),
        };
        self.stop(SIGTERM, outcome);
    }

    fn stop(&mut self, signal: i32, outcome: Result<u32>) {
        if self.outcome.is_none() {
            self.outcome = Some(outcome);
            self.agents.tell_all(|| Request::Stop { signal });
        }
    }
}

/// Does what Ctrl-Z would have done, and returns after `fg` or `bg`.
fn suspend() {
    os::signals::raise(SIGSTOP);
}
