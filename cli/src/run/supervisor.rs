//! The launcher's event loop: it hears the agent and the user, and decides when the job ends.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rustix::process::{self, Signal};
use tokio::time::Instant;

use super::input::Input;
use super::link::Link;
use super::local_agent::LocalAgent;
use super::printer::Printer;
use super::protocol::{Event, GRACE, Request, Status};
use super::signals::{self, Signals};
use super::sleep_until;
use super::verdict::Verdict;

/// After a signal, how much longer than the ranks a stalled reader of the output is waited for.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

pub struct Supervisor {
    link: Link<Request, Event>,
    signals: Signals,
    input: Input,
    printer: Printer,
    verdict: Verdict,
    /// The first reason to end the job early. Exits after it are the launcher's own doing.
    outcome: Option<Result<u8>>,
    /// Set by a signal: when to stop waiting for anything.
    give_up_at: Option<Instant>,
}

impl Supervisor {
    pub fn new(
        link: Link<Request, Event>,
        signals: Signals,
        verdict: Verdict,
        labels: bool,
    ) -> Result<Self> {
        let input = Input::start(link.sender.clone())?;
        let printer = Printer::start(verdict.size(), labels, link.sender.clone())?;
        Ok(Self { link, signals, input, printer, verdict, outcome: None, give_up_at: None })
    }

    /// Returns the job's exit status once its processes are gone and its output is written.
    pub async fn run(mut self, agent: LocalAgent) -> Result<u8> {
        self.follow_agent().await;
        self.link.sender.close();
        let agent_result = agent.wait();
        self.finish_printing().await;
        match self.outcome {
            Some(outcome) => outcome.and_then(|code| agent_result.map(|()| code)),
            None => {
                agent_result?;
                ensure!(
                    self.verdict.all_exited(),
                    "the agent process ended before its ranks, so the job was killed"
                );
                Ok(self.verdict.exit_code())
            }
        }
    }

    async fn follow_agent(&mut self) {
        loop {
            let blame_deadline = self.verdict.deadline().filter(|_| self.outcome.is_none());
            tokio::select! {
                biased;
                signal = self.signals.next() => self.on_signal(signal),
                () = sleep_until(self.give_up_at) => return,
                Some(error) = self.printer.next_error() => self.on_output_error(error),
                () = sleep_until(blame_deadline) => self.report_failures(),
                event = self.link.receiver.recv() => match event {
                    Some(event) => self.on_event(event),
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

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Output(output) => self.printer.output(output),
            Event::InputTaken => self.input.chunk_taken(),
            Event::Paused => {
                suspend();
                self.link.sender.send(Request::Resume);
            }
            Event::Exited(exit) if self.outcome.is_none() => {
                self.verdict.record(exit, Instant::now());
                self.report_failures();
            }
            Event::Exited(_) => {}
            Event::Failed(reason) => self.stop(Signal::TERM, Err(anyhow!(reason))),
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
            self.link.sender.send(Request::Pause);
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
            self.link.sender.send(Request::Stop { signal: signal.as_raw() });
        }
    }
}

/// Does what Ctrl-Z would have done, and returns after `fg` or `bg`.
fn suspend() {
    let _ = process::kill_process(process::getpid(), Signal::STOP);
}
