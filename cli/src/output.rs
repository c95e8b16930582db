//! Writing to standard output and error.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use rankwire_base::text::printable;

/// Returns whether anybody still reads. A reader that has seen enough is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

/// Such as `0-3,8`. The `numbers` must be in order.
pub fn ranges(numbers: &[usize], separator: &str) -> String {
    let runs = numbers.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(separator)
}

/// Prints a line of the program's own on standard error.
pub fn notice(text: &str) {
    // `eprintln!` would panic on a closed pipe.
    let _ = writeln!(io::stderr(), "rankwire: {}", printable(text));
}
