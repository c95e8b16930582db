//! Feeds the launcher's input to rank 0.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::run::link::Sender;
use crate::run::protocol::Event;

pub struct InputFeed {
    queue: Option<UnboundedSender<Vec<u8>>>,
    /// Holds what arrives before rank 0 has started.
    unconnected: Option<UnboundedReceiver<Vec<u8>>>,
    events: Sender<Event>,
}

impl InputFeed {
    pub fn new(events: Sender<Event>) -> Self {
        let (queue, chunks) = mpsc::unbounded_channel();
        Self { queue: Some(queue), unconnected: Some(chunks), events }
    }

    pub fn connect(&mut self, stdin: OwnedFd) -> io::Result<()> {
        let Some(mut chunks) = self.unconnected.take() else { return Ok(()) };
        let mut stdin = pipe::Sender::from_owned_fd(stdin)?;
        let events = self.events.clone();
        tokio::spawn(async move {
            // Once rank 0 closes its input, acknowledgements stop and the launcher reads no further.
            while let Some(chunk) = chunks.recv().await
                && stdin.write_all(&chunk).await.is_ok()
            {
                events.send(Event::InputTaken);
            }
        });
        Ok(())
    }

    pub fn write(&self, chunk: Vec<u8>) {
        if let Some(queue) = &self.queue {
            let _ = queue.send(chunk);
        }
    }

    /// Rank 0 sees end of file after the queued chunks.
    pub fn close(&mut self) {
        self.queue = None;
    }
}
