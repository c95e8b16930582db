//! Cuts the ranks' output into whole lines, in bounded memory, and sends them to the launcher.
//!
//! A line too long to hold is sent in pieces while its rank keeps the floor and the others wait.
//! A rank that dawdles loses the floor, because it may itself be waiting for one of the others.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::os::Stream;
use crate::os::files::Owned;
use crate::os::pipes::Reader;
use crate::run::link::Sender;
use crate::run::protocol::{Assignment, Event, FLOOR_PATIENCE, LONG_LINE, Output};
use crate::run::sleep_until;

/// The bytes that may be on their way to the launcher's output, each piece counting for
/// [`PIECE_OVERHEAD`] more than its length.
const WINDOW: usize = 4 << 20;
const PIECE_OVERHEAD: usize = 256;
/// How long a terminal waits for the end of a line that has a carriage return: a progress bar.
const REDRAW_DELAY: Duration = Duration::from_millis(30);
/// The same for a file or a pipe, where a line that others interrupt stays broken.
const LOGGED_REDRAW_DELAY: Duration = Duration::from_millis(500);
/// How long a terminal waits for the end of any other line, which may be a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(500);

/// One task for each output pipe.
pub struct OutputPumps {
    tasks: JoinSet<()>,
    floor: Arc<Mutex<()>>,
    credit: Arc<Semaphore>,
    draining: watch::Sender<bool>,
    events: Sender<Event>,
}

impl OutputPumps {
    pub fn new(events: Sender<Event>) -> Self {
        Self {
            tasks: JoinSet::new(),
            floor: Arc::default(),
            credit: Arc::new(Semaphore::new(WINDOW)),
            draining: watch::Sender::new(false),
            events,
        }
    }

    pub fn connect(
        &mut self,
        assignment: &Assignment,
        rank: usize,
        stream: Stream,
        pipe: Owned,
    ) -> io::Result<()> {
        let pump = Pump {
            rank,
            stream,
            to_terminal: assignment.terminals.contains(&stream),
            prompts: assignment.job.prompting_rank == Some(rank),
            ends_lines_with_return: false,
            unsent: Vec::new(),
            show_at: None,
            floor: self.floor.clone(),
            turn: None,
            credit: self.credit.clone(),
            events: self.events.clone(),
        };
        self.tasks.spawn(pump.run(Reader::new(pipe)?, self.draining.subscribe()));
        Ok(())
    }

    /// The launcher has written a piece of this length.
    pub fn printed(&self, length: usize) {
        self.credit.add_permits(length + PIECE_OVERHEAD);
    }

    /// Sends what is in the pipes and waits for no more: a process outside the job may have been
    /// handed one, and never close it. Cancel safe.
    pub async fn drain(&mut self) {
        self.draining.send_if_modified(|draining| !mem::replace(draining, true));
        while self.tasks.join_next().await.is_some() {}
    }
}

struct Pump {
    rank: usize,
    stream: Stream,
    to_terminal: bool,
    /// A debugger's prompts show at once, wherever they go.
    prompts: bool,
    /// Whether its last line ended in CR LF, so that a final CR is likely half of that.
    ends_lines_with_return: bool,
    unsent: Vec<u8>,
    /// When the unfinished line is sent.
    show_at: Option<Instant>,
    floor: Arc<Mutex<()>>,
    /// In the middle of a long line: the floor, and when to give it up.
    turn: Option<(OwnedMutexGuard<()>, Instant)>,
    credit: Arc<Semaphore>,
    events: Sender<Event>,
}

impl Pump {
    async fn run(mut self, mut pipe: Reader, mut draining: watch::Receiver<bool>) {
        loop {
            let before = self.unsent.len();
            let read = tokio::select! {
                biased;
                () = sleep_until(self.show_at.filter(|_| self.turn.is_none())) => {
                    self.send(before).await;
                    continue;
                }
                read = pipe.read(&mut self.unsent) => read,
                () = sleep_until(self.turn.as_ref().map(|&(_, until)| until)) => {
                    self.turn = None;
                    continue;
                }

                _ = draining.changed() => {
                    draining.mark_changed();
                    pipe.read_rest(&mut self.unsent).await
                }
            };
            if read == 0 {
                break;
            }
            self.send_what_is_due(before).await;
            // A pipe that is always readable would otherwise keep the thread to itself.
            tokio::task::consume_budget().await;
        }
        if !self.unsent.is_empty() {
            self.send(self.unsent.len()).await;
        }
    }

    /// The bytes before `fresh` are known to hold no newline.
    async fn send_what_is_due(&mut self, mut fresh: usize) {
        if let Some(newline) = self.unsent[fresh..].iter().rposition(|&byte| byte == b'\n') {
            self.ends_lines_with_return = self.unsent[..fresh + newline].ends_with(b"\r");
            self.send(fresh + newline + 1).await;
            fresh = 0;
        }
        if self.unsent.len() >= LONG_LINE {
            let floor = self.send(self.unsent.len()).await;
            self.turn = Some((floor, Instant::now() + FLOOR_PATIENCE));
        } else if let Some(delay) = self.delay(fresh) {
            let show_at = Instant::now() + delay;
            self.show_at = Some(self.show_at.map_or(show_at, |earlier| earlier.min(show_at)));
        }
    }

    /// How long the unfinished line waits for its end, if not for ever.
    fn delay(&self, fresh: usize) -> Option<Duration> {
        let end = self.unsent.len().checked_sub(1)? + usize::from(!self.ends_lines_with_return);
        let redraws = self.unsent[fresh.min(end)..end].contains(&b'\r');
        match (self.to_terminal, redraws) {
            _ if self.prompts => Some(REDRAW_DELAY),
            (true, true) => Some(REDRAW_DELAY),
            (true, false) => Some(PROMPT_DELAY),
            (false, true) => Some(LOGGED_REDRAW_DELAY),
            (false, false) => None,
        }
    }

    /// Sends the first `length` unsent bytes, and returns the floor.
    async fn send(&mut self, length: usize) -> OwnedMutexGuard<()> {
        let floor = match self.turn.take() {
            Some((floor, _)) => floor,
            None => self.floor.clone().lock_owned().await,
        };
        let cost = (length + PIECE_OVERHEAD) as u32;
        self.credit.acquire_many(cost).await.expect("the semaphore is never closed").forget();
        let rest = self.unsent.split_off(length);
        let mut bytes = mem::replace(&mut self.unsent, rest);
        bytes.shrink_to_fit();
        self.events.send(Event::Output(Output { rank: self.rank, stream: self.stream, bytes }));
        self.show_at = None;
        floor
    }
}
