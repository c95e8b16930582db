//! The launcher's event loop: it hears the agents and the user, and decides when the job ends.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rustix::process::{self, Signal};
use tokio::time::Instant;

use super::agents::Agents;
use super::assigner::Assigner;
use super::hearing::News;
use super::input::Input;
use super::printer::Printer;
use super::protocol::{Event, Exit, GRACE, Request, Status};
use super::signals::{self, Signals};
use super::sleep_until;
use super::trace::Trace;
use super::verdict::Verdict;

/// After a signal, how much longer than the ranks a stalled reader of the output is waited for.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    agents: Agents,
    signals: Signals,
    /// From the start of the ranks on.
    input: Option<Input>,
    printer: Printer,
    verdict: Verdict,
    trace: Option<&'a Trace>,
    /// After Ctrl-Z, the agents whose ranks are not frozen yet.
    pausing: HashSet<usize>,
    /// The first reason to end the job early. Exits after it are the launcher's own doing.
    outcome: Option<Result<u8>>,
    /// Set by a signal: when to stop waiting for anything.
    give_up_at: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        agents: Agents,
        signals: Signals,
        verdict: Verdict,
        labels: bool,
        trace: Option<&'a Trace>,
    ) -> Result<Self> {
        let printer = Printer::start(verdict.size(), labels, agents.senders())?;
        Ok(Self {
            agents,
            signals,
            input: None,
            printer,
            verdict,
            trace,
            pausing: HashSet::new(),
            outcome: None,
            give_up_at: None,
        })
    }

    /// Returns the job's exit status once its processes are gone and its output is written.
    ///
    /// The hosts have `patience` to get ready.
    pub async fn run(mut self, assigner: &Assigner<'_>, patience: Duration) -> Result<u8> {
        match self.start(assigner, patience).await {
            Ok(()) if self.outcome.is_none() => self.follow_agents().await,
            Ok(()) => {}
            Err(error) => self.outcome = Some(Err(error)),
        }
        let agent_result = self.agents.dismiss();
        self.finish_printing().await;
        match self.outcome {
            Some(outcome) => outcome.and_then(|code| agent_result.map(|()| code)),
            None => agent_result.map(|()| self.verdict.exit_code()),
        }
    }

    /// Starts the ranks once every host is ready, unless a signal comes first.
    async fn start(&mut self, assigner: &Assigner<'_>, patience: Duration) -> Result<()> {
        let mut deadline = Some(Instant::now() + patience).filter(|_| self.agents.any_remote());
        let root = loop {
            let preparing =
                self.agents.prepare(|host| assigner.assign(host), |text| self.printer.notice(text));
            tokio::select! {
                root = preparing => break root?,
                signal = self.signals.next() => {
                    if signal != Signal::TSTP {
                        self.on_signal(signal);
                        return Ok(());
                    }
                    suspend();
                    deadline = deadline.map(|_| Instant::now() + patience);
                }
                () = sleep_until(deadline) => bail!(
                    "no answer within {patience:?} from {}. Check that ssh gets there, and that no shell \
                     start-up file waits for input, or raise RANKWIRE_JOIN_TIMEOUT",
                    self.agents.unready().collect::<Vec<_>>().join(", ")
                ),
            }
        };
        self.agents.tell_all(|| Request::Start { root: root.clone() });
        self.input = self.agents.sender_to_first().map(Input::start).transpose()?;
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
                signal = self.signals.next() => match signal {
                    Signal::TSTP => suspend(),
                    _ => self.on_signal(signal),
                },
                () = sleep_until(self.give_up_at) => return,
                error = self.printer.next_error() => match error {
                    Some(error) => self.on_output_error(error),
                    None => return,
                },
            }
        }
    }

    fn on_event(&mut self, agent: usize, event: Event) {
        match event {
            Event::Output(output) => self.printer.output(agent, output),
            Event::InputTaken => self.input.iter().for_each(Input::chunk_taken),
            Event::Paused => self.on_paused(agent),
            Event::Exited(exit) if self.outcome.is_none() => {
                self.verdict.record(exit, Instant::now());
                self.report_failures();
            }
            Event::Failed(reason) => {
                let reason = self.agents.get(agent).locate(reason);
                self.stop(Signal::TERM, Err(anyhow!(reason)));
            }
            Event::Trace(events) => {
                if let Some(Err(error)) = self.trace.map(|trace| trace.append(&events)) {
                    self.stop(Signal::TERM, Err(error));
                }
                self.agents.get(agent).sender.send(Request::TraceTaken);
            }
            Event::Exited(_) | Event::Ready { .. } | Event::Finished => {}
        }
    }

    fn on_paused(&mut self, agent: usize) {
        if self.pausing.remove(&agent) && self.pausing.is_empty() {
            suspend();
            self.agents.tell_all(|| Request::Resume);
        }
    }

    fn on_end(&mut self, index: usize, garbled: Option<String>) {
        self.on_paused(index);
        let agent = self.agents.get(index);
        let mut lost = agent.host.ranks.clone();
        lost.retain(|&rank| !self.verdict.has_exited(rank));
        if lost.is_empty() || self.outcome.is_some() {
            return;
        }
        match agent.explain_loss(garbled) {
            Some(reason) if self.verdict.keeps_going() => {
                self.printer.notice(reason);
                for rank in lost {
                    self.verdict.record(
                        Exit { rank, status: Status::Lost, blames: Vec::new() },
                        Instant::now(),
                    );
                }
                self.report_failures();
            }
            Some(reason) => self.stop(Signal::TERM, Err(anyhow!(reason))),
            None => {
                let waited = self.agents.wait_for_local();
                let early =
                    anyhow!("the agent process ended before its ranks, so the job was killed");
                self.stop(Signal::TERM, waited.and(Err(early)));
            }
        }
    }

    fn report_failures(&mut self) {
        while let Some(report) = self.verdict.next_report(Instant::now()) {
            self.printer.notice(report);
        }
        if self.verdict.ends_job() {
            self.stop(Signal::TERM, Ok(self.verdict.exit_code()));
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        if signal == Signal::TSTP {
            self.pausing = self.agents.running().collect();
            self.agents.tell_all(|| Request::Pause);
        } else if self.give_up_at.is_none() {
            self.printer
                .notice(format!("ending the job on {}", signals::describe(signal.as_raw())));
            self.stop(signal, Ok(Status::Signal(signal.as_raw()).exit_code()));
            self.give_up_at = Some(Instant::now() + GRACE + OUTPUT_GRACE);
        } else if signal == Signal::INT {
            // Only a second Ctrl-C is impatience: `timeout` and its like send their signal twice.
            self.give_up_at = Some(Instant::now());
        }
    }

    fn on_output_error(&mut self, error: io::Error) {
        let outcome = match error.kind() {
            io::ErrorKind::BrokenPipe => Ok(Status::Signal(Signal::PIPE.as_raw()).exit_code()),
            _ => Err(anyhow!(error).context("cannot write the job's output")),
        };
        self.stop(Signal::TERM, outcome);
    }

    fn stop(&mut self, signal: Signal, outcome: Result<u8>) {
        if self.outcome.is_none() {
            self.outcome = Some(outcome);
            self.agents.tell_all(|| Request::Stop { signal: signal.as_raw() });
        }
    }
}

/// Does what Ctrl-Z would have done, and returns after `fg` or `bg`.
fn suspend() {
    let _ = process::kill_process(process::getpid(), Signal::STOP);
}
