//! Prints from a thread of its own, so that a stalled reader keeps no signal from being handled.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::time::Instant;
use std::{io, thread};

use rankwire_base::text::printable;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::link::Sender;
use super::logs::Logs;
use super::page::Page;
use super::protocol::{FLOOR_PATIENCE, LONG_LINE, Output, Request};

/// The handle of the printing thread.
pub struct Printer {
    queue: Option<mpsc::Sender<Item>>,
    errors: UnboundedReceiver<io::Error>,
}

enum Item {
    /// With the index of the agent that sent it.
    Output(usize, Output),
    Notice(String),
    /// The ranks have started.
    Begin(Vec<Sender<Request>>),
}

impl Printer {
    pub fn start(size: usize, always_label: bool, logs: Option<Logs>) -> io::Result<Self> {
        let (queue, items) = mpsc::channel();
        let (failed, errors) = unbounded_channel();
        let mut page = Page::new(size, always_label);
        thread::Builder::new().spawn(move || {
            let mut turns = Turns { items, held: VecDeque::new(), floor: None };
            let mut agents: Vec<Sender<Request>> = Vec::new();
            while let Some(item) = turns.next() {
                match item {
                    Item::Output(agent, output) => {
                        let logged = logs.iter().try_for_each(|logs| logs.append(&output));
                        if let Err(error) = logged.and(page.print(&output)) {
                            let _ = failed.send(error);
                        }
                        let length = output.bytes.len();
                        agents[agent].send(Request::Printed { length });
                        let is_unfinished = length >= LONG_LINE && !output.bytes.ends_with(b"\n");
                        turns.floor =
                            is_unfinished.then(|| (agent, Instant::now() + FLOOR_PATIENCE));
                    }
                    Item::Notice(text) => page.print_notice(&printable(&text)),
                    Item::Begin(senders) => {
                        agents = senders;
                        if let Some(Err(error)) = logs.as_ref().map(Logs::begin) {
                            let _ = failed.send(error);
                        }
                    }
                }
            }
            page.finish();
        })?;
        Ok(Self { queue: Some(queue), errors })
    }

    pub fn output(&self, agent: usize, output: Output) {
        self.enqueue(Item::Output(agent, output));
    }

    /// Call it once, before the first output. Each piece of that is acknowledged to its agent in
    /// `agents` once it is written.
    pub fn begin(&self, agents: Vec<Sender<Request>>) {
        self.enqueue(Item::Begin(agents));
    }

    /// Prints a line of the launcher's own on stderr.
    pub fn notice(&self, text: String) {
        self.enqueue(Item::Notice(text));
    }

    /// Lets the thread end once all that is queued is written.
    pub fn close(&mut self) {
        self.queue = None;
    }

    /// The next failure to write, or `None` once the thread has ended. Cancel safe.
    pub async fn next_error(&mut self) -> Option<io::Error> {
        self.errors.recv().await
    }

    fn enqueue(&self, item: Item) {
        if let Some(queue) = &self.queue {
            let _ = queue.send(item);
        }
    }
}

/// Keeps other hosts out of a long line, as an agent does with the other ranks of its host.
struct Turns {
    items: mpsc::Receiver<Item>,
    /// Bounded, since an agent sends only so much without an acknowledgement.
    held: VecDeque<Item>,
    /// The agent whose line is unfinished, and when to stop waiting for the rest.
    floor: Option<(usize, Instant)>,
}

impl Turns {
    fn next(&mut self) -> Option<Item> {
        if let Some((speaker, until)) = self.floor {
            let may_pass =
                |item: &Item| !matches!(item, Item::Output(agent, _) if *agent != speaker);
            if let Some(index) = self.held.iter().position(may_pass) {
                return self.held.remove(index);
            }
            while let Ok(item) =
                self.items.recv_timeout(until.saturating_duration_since(Instant::now()))
            {
                if may_pass(&item) {
                    return Some(item);
                }
                self.held.push_back(item);
            }
            self.floor = None;
        }
        self.held.pop_front().or_else(|| self.items.recv().ok())
    }
}
