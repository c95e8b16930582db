//! The file of `--trace`: a JSON array to which every rank appends its events, one per line.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::FileExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rankwire_core::recorder::trace_header;
use serde::de::IgnoredAny;

/// Each event ends in a comma, so it takes one more to close the array.
const END: &str = r#"
{"ph":"M","name":"process_sort_index","pid":0,"args":{"sort_index":0}}]
"#;

pub struct Trace {
    path: PathBuf,
    header: String,
}

impl Trace {
    pub fn start(path: &Path) -> Result<Self> {
        let failure = || format!("cannot write the trace {}", path.display());
        // Ranks may change their directory.
        let path = path::absolute(path).with_context(failure)?;
        ensure!(
            path.to_str().is_some(),
            "{}: its path is not valid UTF-8; choose another",
            failure()
        );
        ensure!(path.is_file() || !path.exists(), "{}: name a regular file", failure());
        let header = trace_header();
        fs::write(&path, &header).with_context(failure)?;
        Ok(Self { path, header })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first line, which tells ranks the time to count from.
    pub fn header(&self) -> &str {
        &self.header
    }

    /// Adds the events of another host.
    pub fn append(&self, events: &[u8]) -> Result<()> {
        let appended = File::options()
            .append(true)
            .open(&self.path)
            .and_then(|mut file| file.write_all(events));
        appended.with_context(|| format!("cannot write the trace {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        close_array(&self.path)
            .with_context(|| format!("cannot finish the trace {}", self.path.display()))
    }
}

/// A rank that is killed while it writes leaves part of an event, which becomes white space here.
fn close_array(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut reader = BufReader::new(&file);
    let (mut offset, mut line) = (reader.skip_until(b'\n')? as u64, Vec::new());
    while reader.read_until(b'\n', &mut line)? > 0 {
        let event = line.trim_ascii_end().strip_suffix(b",");
        if event.is_none_or(|event| serde_json::from_slice::<IgnoredAny>(event).is_err()) {
            line.fill(b' ');
            file.write_all_at(&line, offset)?;
        }
        offset += line.len() as u64;
        line.clear();
    }
    file.write_all_at(END.as_bytes(), offset)
}
