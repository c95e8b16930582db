//! Opening a closed rail again. The lower rank tries one at a time, over the socket.
//!
//! ```text
//! OFFER -> ANSWER -> (a read proves it) -> READY -> READY, GO -> GO
//! ```
//!
//! An end that has said `READY` sends no records on the socket until it hears `GO`. So those that it then writes on
//! the rail overtake none.

use std::{
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use rankwire_transport_api::{log, os::spawn_thread};

use super::Connection;
use crate::{host::Host, rail::Rail, ring::malformed, side::Note};

/// The pause before an attempt doubles from the one to the other.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];

#[derive(Default)]
pub struct Reopening {
    attempt: u64,
    rail: usize,
    stage: Stage,
    failures: u32,
    turn: Option<Turn>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Resting(Instant),
    /// Another thread makes the calls that block. Once it is done, the note of this kind is due.
    Working(mpsc::Receiver<Option<Rail>>, u64),
    /// This end's rail waits for the other end's next note.
    Waiting(Rail),
    /// Between `READY` and `GO`.
    Paused,
}

/// Only one of a rank's links tries a port at a time, since each attempt takes a thread.
struct Turn(Arc<Host>, String);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.trying.lock().remove(&self.1);
    }
}

impl Reopening {
    #[inline]
    pub fn is_paused(&self) -> bool {
        matches!(self.stage, Stage::Paused)
    }

    /// The peer has closed the new rail already.
    pub fn forget(&mut self, rail: usize) {
        if self.rail == rail && matches!(self.stage, Stage::Waiting(_)) {
            (self.stage, self.turn) = (Stage::Idle, None);
        }
    }
}

impl Connection {
    fn say_step(&mut self, kind: u64, bytes: &[u8]) {
        self.side
            .say(Note::new(kind, self.reopening.attempt, self.reopening.rail as u32), bytes.into());
    }

    fn work_apart(&mut self, then: u64, work: impl FnOnce() -> Option<Rail> + Send + 'static) {
        let ((done, outcome), stir) = (mpsc::channel(), self.side.stirrer(&self.seat.bell));
        self.reopening.stage = Stage::Working(outcome, then);
        let working = spawn_thread("rankwire-rdma", move || {
            let _ = done.send(work());
            stir();
        });
        if working.is_err() {
            self.stir_after(Duration::ZERO);
        }
    }

    fn give_attempt_up(&mut self) {
        let Reopening { stage, failures, turn, .. } = &mut self.reopening;
        (*stage, *failures, *turn) = (Stage::Idle, failures.saturating_add(1), None);
    }

    /// Does what the timer, or the other thread, has made due.
    pub(super) fn tend_closed_rails(&mut self) {
        if let Stage::Working(outcome, then) = &self.reopening.stage {
            let then = *then;
            match outcome.try_recv() {
                Err(mpsc::TryRecvError::Empty) => return,
                Ok(Some(rail)) if then == Note::READY => self.become_ready(Some(rail)),
                Ok(Some(rail)) => {
                    self.say_step(then, &rail.queue.address());
                    self.reopening.stage = Stage::Waiting(rail);
                }
                _ => {
                    if then == Note::ANSWER {
                        self.say_step(then, &[]);
                    }
                    self.give_attempt_up();
                }
            }
        }
        let count = self.rails.len();
        let closed = (1..=count)
            .map(|step| (self.reopening.rail + step) % count)
            .find(|&index| self.rails[index].is_none());
        let Some(index) =
            closed.filter(|_| self.leads && self.failures.are_agreed() && !self.side.is_cut_off())
        else {
            return;
        };
        if matches!(self.reopening.stage, Stage::Resting(until) if Instant::now() >= until) {
            let (ports, bell, host) =
                (self.ports[index].clone(), self.seat.bell.clone(), self.seat.host.clone());
            self.reopening.stage = Stage::Idle;
            if host.trying.lock().insert(ports.way.0.clone()) {
                self.reopening.turn = Some(Turn(host, ports.way.0.clone()));
                (self.reopening.attempt, self.reopening.rail) = (self.reopening.attempt + 1, index);
                self.work_apart(Note::OFFER, move || ports.open(&bell).ok());
            }
        }
        if matches!(self.reopening.stage, Stage::Idle) {
            let pause = PAUSES[1].min(PAUSES[0] * (1 << self.reopening.failures.min(8)));
            self.reopening.stage = Stage::Resting(Instant::now() + pause);
            self.stir_after(pause);
        }
    }

    fn become_ready(&mut self, rail: Option<Rail>) {
        self.rails[self.reopening.rail] = rail;
        self.say_step(Note::READY, &[]);
        self.reopening.stage = Stage::Paused;
    }

    pub(super) fn on_reopening(&mut self, note: Note, address: Vec<u8>) -> io::Result<()> {
        let index = note.number as usize;
        let unknown = || malformed("news of a rail that the link never had");
        let ports = self.ports.get(index).ok_or_else(unknown)?.clone();
        let host = self.seat.host.clone();
        let is_current = (note.position, index) == (self.reopening.attempt, self.reopening.rail);
        match (note.kind, std::mem::take(&mut self.reopening.stage)) {
            (Note::OFFER, _) if !self.leads && self.rails[index].is_none() => {
                (self.reopening.attempt, self.reopening.rail) = (note.position, index);
                let bell = self.seat.bell.clone();
                self.work_apart(Note::ANSWER, move || {
                    let mut rail = ports.open(&bell).ok()?;
                    ports.connect(&mut rail, &address, note.position).ok().map(|()| rail)
                });
            }
            (Note::ANSWER, Stage::Waiting(_)) if is_current && address.is_empty() => {
                self.give_attempt_up()
            }
            (Note::ANSWER, Stage::Waiting(mut rail)) if is_current => {
                self.work_apart(Note::READY, move || {
                    ports.connect(&mut rail, &address, note.position).ok()?;
                    ports.probe(&mut rail, &host.counters).ok().map(|()| rail)
                });
            }
            (Note::READY, stage) if is_current => {
                match stage {
                    Stage::Paused => self.reopening.stage = stage,
                    Stage::Waiting(rail) => self.become_ready(Some(rail)),
                    _ => self.become_ready(None),
                }
                self.say_step(Note::GO, &[]);
            }
            (Note::GO, Stage::Paused) if is_current => {
                let least_busy = self.usable_rails().map(|(_, rail)| rail.tally.busy).min();
                if let Some(rail) = &mut self.rails[index] {
                    (rail.is_usable, rail.tally.busy) = (true, least_busy.unwrap_or(0));
                    self.carrier.get_or_insert(index);
                    host.note_success(&ports.way);
                    log!(
                        INFO,
                        "the RDMA connection from {} of {} to {} is back",
                        ports.way.0,
                        self.ranks[0],
                        self.ranks[1]
                    );
                }
                (self.reopening.failures, self.reopening.turn) = (0, None);
                // Whoever waits has armed the other rails only.
                self.seat.bell.ring();
            }
            _ => return Err(malformed("a step out of turn in reopening a rail")),
        }
        Ok(())
    }
}
