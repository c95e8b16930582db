//! A progress bar that also shows under `rankwire run`.

use std::{env, io, io::Write};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, TermLike};
use rankwire::Comm;

const REDRAWS_PER_SECOND: u8 = 10;

/// A bar of `steps` steps. It shows only on rank 0, and only if stderr leads to a terminal.
pub fn bar(world: &Comm, steps: u64) -> ProgressBar {
    let target = if world.rank() != 0 {
        ProgressDrawTarget::hidden()
    } else if env::var_os("RANKWIRE_TERMINAL").is_some_and(|value| value == "1") {
        ProgressDrawTarget::term_like_with_hz(Box::new(LauncherTerminal), REDRAWS_PER_SECOND)
    } else {
        ProgressDrawTarget::stderr_with_hz(REDRAWS_PER_SECOND)
    };
    let style = ProgressStyle::with_template("[{bar:30}] {pos}/{len} {msg}")
        .expect("the template is valid")
        .progress_chars("=> ");
    ProgressBar::with_draw_target(Some(steps), target)
        .with_style(style)
        .with_finish(ProgressFinish::AndLeave)
}

/// One line of the launcher's terminal. A rank's stderr is a pipe, where indicatif would not draw.
#[derive(Debug)]
struct LauncherTerminal;

impl Drop for LauncherTerminal {
    /// Later output needs a line of its own.
    fn drop(&mut self) {
        let _ = self.write_line("");
    }
}

impl TermLike for LauncherTerminal {
    /// A pipe has no width. This fits in 80 columns beside the launcher's `[0] ` label.
    fn width(&self) -> u16 {
        72
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        io::stderr().write_all(text.as_bytes())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        writeln!(io::stderr(), "{text}")
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        io::stderr().flush()
    }

    // The other lines belong to other ranks, so the cursor stays on this one.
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
