//! A progress bar on a terminal, once a run has turned out to be long.

use std::{env, io, time::Duration};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle, TermLike};
use tokio::task::JoinHandle;

use crate::os::{Stream, files};

const DELAY: Duration = Duration::from_secs(1);
const REDRAWS_PER_SECOND: u8 = 4;

pub struct Progress {
    bar: ProgressBar,
    showing: Option<JoinHandle<()>>,
}

impl Progress {
    /// On stderr, the bar is drawn if that leads to a terminal. Stdout the caller knows to lead to
    /// one. Only there does the bar keep its place among other output.
    pub fn new(stream: Option<Stream>) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {msg}, {elapsed}")
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = ProgressBar::hidden().with_style(style);
        Self { showing: stream.map(|stream| tokio::spawn(show_later(bar.clone(), stream))), bar }
    }

    pub fn begin(&self, title: &'static str, steps: usize) {
        self.bar.update(|state| {
            state.set_pos(0);
            state.set_len(steps as u64);
        });
        self.bar.set_message(title);
    }

    pub fn step(&self) {
        self.bar.inc(1);
    }

    /// Takes the bar away while `print` runs.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.showing.iter().for_each(JoinHandle::abort);
        self.bar.finish_and_clear();
        self.bar.set_draw_target(ProgressDrawTarget::hidden());
    }
}

async fn show_later(bar: ProgressBar, stream: Stream) {
    tokio::time::sleep(DELAY).await;
    let has_terminal = env::var_os("RANKWIRE_TERMINAL").is_some_and(|value| value == "1");
    bar.set_draw_target(if has_terminal || matches!(stream, Stream::Stdout) {
        ProgressDrawTarget::term_like_with_hz(Box::new(LauncherLine(stream)), REDRAWS_PER_SECOND)
    } else {
        ProgressDrawTarget::stderr_with_hz(REDRAWS_PER_SECOND)
    });
    // The clock moves on while a blocked pair times out.
    loop {
        bar.tick();
        tokio::time::sleep(DELAY).await;
    }
}

/// A line on the terminal of `rankwire run`, which this rank reaches through a pipe.
#[derive(Debug)]
struct LauncherLine(Stream);

impl Drop for LauncherLine {
    /// The launcher would hold an unfinished line back, perhaps into the report.
    fn drop(&mut self) {
        let _ = self.write_line("");
    }
}

impl TermLike for LauncherLine {
    fn width(&self) -> u16 {
        72
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        files::write_all(self.0, text.as_bytes())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(&format!("{text}\n"))
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}
