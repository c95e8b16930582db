//! The file of `--trace`: a JSON array to which every rank appends its events, one per line.
//!
//! It grows under another name, and takes the place of an earlier trace only when it is finished.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rankwire_core::recorder::{is_trace, trace_header};
use serde::de::IgnoredAny;
use tempfile::NamedTempFile;

use crate::output::notice;

/// Each event ends in a comma, so it takes one more to close the array.
const END: &str = r#"
{"ph":"M","name":"process_sort_index","pid":0,"args":{"sort_index":0}}]
"#;

pub struct Trace {
    path: PathBuf,
    draft: NamedTempFile,
    /// The first line, which tells ranks the time to count from.
    pub header: String,
}

impl Trace {
    pub fn start(path: &Path) -> Result<Self> {
        let failure = || format!("cannot write the trace {}", path.display());
        // Ranks may change their directory.
        let path =
            fs::canonicalize(path).or_else(|_| path::absolute(path)).with_context(failure)?;
        ensure!(
            path.to_str().is_some(),
            "{}: its path is not valid UTF-8; choose another",
            failure()
        );
        check_replaceable(&path).with_context(failure)?;
        let mut builder = crate::os::files::drafts();
        if let Ok(earlier) = fs::metadata(&path) {
            builder.permissions(earlier.permissions());
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let prefix = format!("{}.", &name[..name.floor_char_boundary(200)]);
        let header = trace_header();
        let draft = builder
            .prefix(&prefix)
            .suffix(".partial")
            .append(true)
            .tempfile_in(path.parent().unwrap_or(&path))
            .and_then(|mut draft| draft.write_all(header.as_bytes()).map(|()| draft))
            .with_context(failure)?;
        Ok(Self { path, draft, header })
    }

    /// Where the ranks append.
    pub fn path(&self) -> &Path {
        self.draft.path()
    }

    /// Adds the events of another host.
    pub fn append(&self, events: &[u8]) -> Result<()> {
        let appended = self.draft.as_file().write_all(events);
        appended.with_context(|| format!("cannot write the trace {}", self.path.display()))
    }

    /// A trace without calls replaces nothing, and is kept at all only if the job `has_run`.
    pub fn finish(self, has_run: bool) -> Result<()> {
        let (name, length) =
            (self.path.display(), |path| fs::metadata(path).map_or(0, |it| it.len()));
        // A rank names itself before it joins, in an event of the phase `M`.
        let mut lines = BufReader::new(self.draft.reopen()?).split(b'\n').map_while(Result::ok);
        if !lines.any(|line| line.starts_with(br#"{"ph":"X""#)) {
            if !has_run {
                return Ok(());
            } else if length(&self.path) > 0 {
                notice(&format!("no rank has recorded a call, so the earlier trace {name} stays"));
                return Ok(());
            }
        }
        let draft = self.draft.into_temp_path().keep()?;
        // The job itself may have written a file of that name meanwhile.
        let finish = || {
            close_array(&draft)?;
            check_replaceable(&self.path)?;
            anyhow::Ok(fs::rename(&draft, &self.path)?)
        };
        finish().with_context(|| {
            format!("cannot finish the trace {name}, whose events stay in {}", draft.display())
        })
    }
}

fn check_replaceable(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    ensure!(path.is_file(), "name a regular file");
    let mut start = Vec::new();
    File::open(path)?.take(256).read_to_end(&mut start)?;
    ensure!(
        start.is_empty() || is_trace(&start),
        "that file is not a trace, and stays as it is. Give --trace a name of its own, as in `--trace trace.json PROGRAM`"
    );
    Ok(crate::os::files::check_writable(path)?)
}

/// A rank that is killed while it writes leaves part of an event, which becomes white space here.
fn close_array(path: &Path) -> io::Result<()> {
    let (mut reader, mut file) =
        (BufReader::new(File::open(path)?), File::options().write(true).open(path)?);
    let mut write_at = |bytes: &[u8], offset| {
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes))
    };
    let (mut offset, mut line) = (reader.skip_until(b'\n')? as u64, Vec::new());
    while reader.read_until(b'\n', &mut line)? > 0 {
        let event = line.trim_ascii_end().strip_suffix(b",");
        if event.is_none_or(|event| serde_json::from_slice::<IgnoredAny>(event).is_err()) {
            line.fill(b' ');
            write_at(&line, offset)?;
        }
        offset += line.len() as u64;
        line.clear();
    }
    write_at(END.as_bytes(), offset)
}
