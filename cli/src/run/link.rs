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

impl Link {
    /// The events go to standard output.
    pub fn new(from: impl Read + Send + 'static) -> io::Result<Self> {
        let (received, receiver) = mpsc::unbounded_channel();
        thread::Builder::new().spawn(move || {
            let mut from = BufReader::new(from);
            while let Some(message) = read(&mut from)
                && received.send(message).is_ok()
            {}
        })?;
        let (sender, writer) = write_to(io::stdout())?;
        Ok(Self { sender, receiver, writer })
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

/// Starts the thread that writes the sender's messages.
pub fn write_to<Out: Serialize + Send + 'static>(
    mut to: impl Write + Send + 'static,
) -> io::Result<(Sender<Out>, JoinHandle<()>)> {
    let (sender, mut queued) = mpsc::unbounded_channel();
    let writer = thread::Builder::new().spawn(move || {
        while let Some(Some(message)) = queued.blocking_recv()
            && let Ok(bytes) = bincode::serde::encode_to_vec(&message, encoding())
            && to.write_all(&bytes).and_then(|()| to.flush()).is_ok()
        {}
    })?;
    Ok((Sender(sender), writer))
}

impl<Out> Sender<Out> {
    /// One that has no other side.
    pub fn unconnected() -> Self {
        Self(mpsc::unbounded_channel().0)
    }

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
