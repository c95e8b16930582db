//! The part of a trace that is written on another host than the launcher's.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::os;
use crate::run::link::Link;
use crate::run::protocol::{Event, Request};

const CHUNK: usize = 1 << 20;

pub struct TracePart {
    file: File,
    /// Where the ranks open it.
    pub path: PathBuf,
    _name: Box<dyn Send>,
}

impl TracePart {
    pub fn create(header: &str) -> Result<Self> {
        let created = os::shared_temporary_file().and_then(|(mut file, path, _name)| {
            file.write_all(header.as_bytes()).map(|()| Self { file, path, _name })
        });
        created.context(
            "cannot keep the trace in the temporary folder; name another with -x TMPDIR=FOLDER",
        )
    }

    /// Sends the events, unless the launcher goes away first.
    pub fn send(mut self, link: &mut Link) -> Result<()> {
        self.file.rewind()?;
        let mut events = BufReader::new(&self.file).split(b'\n').skip(1).peekable();
        while events.peek().is_some() {
            // Whole events, because the ranks of other hosts append to the same file.
            let mut chunk = Vec::new();
            while chunk.len() < CHUNK
                && let Some(event) = events.next()
            {
                chunk.push(b'\n');
                chunk.extend(event.context("cannot read the trace back")?);
            }
            link.sender.send(Event::Trace(chunk));
            let mut requests = std::iter::from_fn(|| link.receiver.blocking_recv());
            if !requests.any(|request| matches!(request, Request::TraceTaken)) {
                break;
            }
        }
        Ok(())
    }
}
