//! Feeds the launcher's input to a rank, and tells how much of it the rank has read.

use std::future::pending;
use std::io;
use std::time::Duration;

use crate::os::files::{self, Owned};
use crate::run::input::CHUNK;
use crate::run::link::Sender;
use crate::run::protocol::Event;

/// No event tells that a pipe has been emptied, so it is looked at, ever more rarely.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub struct InputFeed {
    /// From the rank's start on.
    pipe: Option<Owned>,
    chunk: Vec<u8>,
    written: usize,
    has_ended: bool,
    pause: Duration,
    events: Sender<Event>,
}

impl InputFeed {
    pub fn new(events: Sender<Event>) -> Self {
        Self {
            pipe: None,
            chunk: Vec::new(),
            written: 0,
            has_ended: false,
            pause: SHORTEST_PAUSE,
            events,
        }
    }

    pub fn connect(&mut self, pipe: Owned) -> io::Result<()> {
        files::prepare_to_feed(&pipe, CHUNK)?;
        self.pipe = Some(pipe).filter(|_| !self.has_ended);
        Ok(())
    }

    /// The chunk before has been taken.
    pub fn write(&mut self, chunk: Vec<u8>) {
        (self.chunk, self.written, self.pause) = (chunk, 0, SHORTEST_PAUSE);
    }

    pub fn close(&mut self) {
        (self.pipe, self.has_ended) = (None, true);
    }

    /// Ends when the rank has read the chunk, or has closed its input. Cancel safe.
    pub async fn feed(&mut self) {
        while let Some(pipe) = self.pipe.as_ref().filter(|_| !self.chunk.is_empty()) {
            match files::write_some(pipe, &self.chunk[self.written..]) {
                Ok(0) => {}
                Ok(length) => (self.written, self.pause) = (self.written + length, SHORTEST_PAUSE),
                Err(_) => return self.settle(),
            }
            if self.taken() == self.chunk.len() {
                self.events.send(Event::InputTaken { length: self.chunk.len(), wants_more: true });
                return self.write(Vec::new());
            }
            tokio::time::sleep(self.pause).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        pending().await
    }

    /// The rank will read no more.
    pub fn settle(&mut self) {
        if !self.chunk.is_empty() && self.pipe.is_some() {
            self.events.send(Event::InputTaken { length: self.taken(), wants_more: false });
        }
        self.close();
    }

    fn taken(&self) -> usize {
        self.written.saturating_sub(self.pipe.as_ref().map_or(0, files::unread))
    }
}
