//! Prints from a thread of its own, so that a stalled reader keeps no signal from being handled.

use std::sync::mpsc;
use std::{io, thread};

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::link::Sender;
use super::page::Page;
use super::protocol::{Output, Request};

/// The handle of the printing thread.
pub struct Printer {
    queue: Option<mpsc::Sender<Item>>,
    errors: UnboundedReceiver<io::Error>,
}

enum Item {
    Output(Output),
    Notice(String),
}

impl Printer {
    /// Each piece of output is acknowledged through `requests` once it is written.
    pub fn start(size: usize, always_label: bool, requests: Sender<Request>) -> io::Result<Self> {
        let (queue, items) = mpsc::channel();
        let (failed, errors) = unbounded_channel();
        let mut page = Page::new(size, always_label);
        thread::Builder::new().spawn(move || {
            for item in items {
                match item {
                    Item::Output(output) => {
                        if let Err(error) = page.print(&output) {
                            let _ = failed.send(error);
                        }
                        requests.send(Request::Printed { length: output.bytes.len() });
                    }
                    Item::Notice(text) => page.print_notice(&text),
                }
            }
            page.finish();
        })?;
        Ok(Self { queue: Some(queue), errors })
    }

    pub fn output(&self, output: Output) {
        self.enqueue(Item::Output(output));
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
