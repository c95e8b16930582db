//! The file of `--trace`: a JSON array to which every rank appends its events.

use std::{
    fs::{self, File},
    io::Write,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

pub struct Trace(PathBuf);

impl Trace {
    pub fn start(path: &Path) -> Result<Self> {
        // Ranks may change their directory.
        let path = path::absolute(path)?;
        ensure!(
            path.to_str().is_some(),
            "the trace's path {} is not valid UTF-8; choose another",
            path.display()
        );
        fs::write(&path, "[\n")
            .with_context(|| format!("cannot write the trace {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Each event ends in a comma, so one more closes the array.
    pub fn finish(self) -> Result<()> {
        let last = b"{\"ph\":\"M\",\"name\":\"process_sort_index\",\"pid\":0,\"args\":{\"sort_index\":0}}\n]\n";
        let appended =
            File::options().append(true).open(&self.0).and_then(|mut file| file.write_all(last));
        appended.with_context(|| format!("cannot finish the trace {}", self.0.display()))
    }
}
