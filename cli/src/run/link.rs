//! Messages over a pair of byte streams. A thread serves each, so any kind of descriptor will do.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::thread::{self, JoinHandle};

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::protocol::{Event, Request};

/// Well above both the longest piece of output and the longest command line.
const MAX_MESSAGE: usize = 64 << 20;

/// An agent's end of its connection to the launcher.
pub struct Link {
    pub sender: Sender<Event>,
    /// Ends when the other side has gone, or has sent something unreadable.
    pub receiver: UnboundedReceiver<Request>,
    writer: JoinHandle<()>,
}

/// Queues messages without waiting.
pub struct Sender<Out>(UnboundedSender<Option<Out>>);

/// The far end of a [`Sender`].
pub struct Queue<Out>(UnboundedReceiver<Option<Out>>);

/// The launcher's ends of an agent's streams.
pub struct Streams {
    pub events: Box<dyn Read + Send>,
    /// Dropping it ends the agent's input.
    pub requests: Box<dyn Write + Send>,
}

impl Link {
    pub fn new(
        from: impl Read + Send + 'static,
        to: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let (received, receiver) = mpsc::unbounded_channel();
        thread::Builder::new().spawn(move || {
            let mut from = BufReader::new(from);
            while let Some(message) = read(&mut from)
                && received.send(message).is_ok()
            {}
        })?;
        let (sender, queue) = queue();
        Ok(Self { sender, receiver, writer: queue.write_to(to)? })
    }

    /// Closes the outgoing stream, and waits until the queued messages are written.
    pub fn finish(self) {
        self.sender.close();
        let _ = self.writer.join();
    }
}

/// The next message, or `None` if the stream has ended or holds something else.
pub fn read<In: DeserializeOwned>(from: &mut impl BufRead) -> Option<In> {
    bincode::serde::decode_from_std_read(from, encoding()).ok()
}

/// A sender whose messages wait until there is a stream for them.
pub fn queue<Out>() -> (Sender<Out>, Queue<Out>) {
    let (sender, queued) = mpsc::unbounded_channel();
    (Sender(sender), Queue(queued))
}

impl<Out: Serialize + Send + 'static> Queue<Out> {
    /// Starts the thread that writes the messages.
    pub fn write_to(mut self, mut to: impl Write + Send + 'static) -> io::Result<JoinHandle<()>> {
        thread::Builder::new().spawn(move || {
            while let Some(Some(message)) = self.0.blocking_recv()
                && let Ok(bytes) = bincode::serde::encode_to_vec(&message, encoding())
                && to.write_all(&bytes).is_ok()
            {}
        })
    }
}

impl<Out> Sender<Out> {
    /// If the other side has gone, the message is dropped: the link's receiver tells of that.
    pub fn send(&self, message: Out) {
        let _ = self.0.send(Some(message));
    }

    /// Ends the outgoing stream after the queued messages, for every clone.
    pub fn close(&self) {
        let _ = self.0.send(None);
    }
}

impl<Out> Clone for Sender<Out> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

fn encoding() -> impl Config {
    config::standard().with_limit::<MAX_MESSAGE>()
}
