//! Lays out lines on stdout and stderr: labels, and never two authors on one line.

use std::io;

use super::protocol::Output;
use crate::os::Stream;
use crate::os::files::{streams_are_merged, write_all};

/// What has been written so far, as far as it matters to the next write.
pub struct Page {
    label_width: usize,
    always_label: bool,
    terminals: Vec<Stream>,
    merged: bool,
    /// For each place, the rank and stream whose line is unfinished there.
    open_lines: [Option<(usize, Stream)>; 2],
}

impl Page {
    pub fn new(size: usize, always_label: bool) -> Self {
        Self {
            label_width: (size - 1).to_string().len(),
            always_label,
            terminals: Stream::terminals(),
            merged: streams_are_merged(),
            open_lines: [None; 2],
        }
    }

    pub fn print(&mut self, &Output { rank, stream, ref bytes }: &Output) -> io::Result<()> {
        let author = (rank, stream);
        let left_open = (!bytes.ends_with(b"\n")).then_some(author);
        let previous = std::mem::replace(self.open_line(stream), left_open);
        let continues = previous == Some(author);
        if previous.is_some() && !continues {
            write_all(stream, b"\n")?;
        }
        if !self.always_label && !self.terminals.contains(&stream) {
            return write_all(stream, bytes);
        }
        let label = format!("[{rank:>width$}] ", width = self.label_width);
        let mut text = Vec::with_capacity(bytes.len() + label.len());
        for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
            if index > 0 || !continues {
                text.extend_from_slice(label.as_bytes());
            }
            text.extend_from_slice(line);
        }
        write_all(stream, &text)
    }

    pub fn print_notice(&mut self, text: &str) {
        let line_break = if self.open_line(Stream::Stderr).take().is_some() { "\n" } else { "" };
        // There is nowhere else to report that stderr is broken.
        let _ = write_all(Stream::Stderr, format!("{line_break}rankwire: {text}\n").as_bytes());
    }

    /// Gives the shell's prompt a fresh line. Files and pipes get no byte that no rank wrote.
    pub fn finish(mut self) {
        for stream in Stream::terminals() {
            if self.open_line(stream).take().is_some() {
                let _ = write_all(stream, b"\n");
            }
        }
    }

    fn open_line(&mut self, stream: Stream) -> &mut Option<(usize, Stream)> {
        &mut self.open_lines[usize::from(stream == Stream::Stderr && !self.merged)]
    }
}
