//! The files of `--output-dir`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::protocol::Output;
use crate::os::Stream;
use crate::output::notice;

pub struct Logs {
    folder: PathBuf,
    ranks: usize,
}

impl Logs {
    /// Checks the folder. An earlier job's files stay as they are until [`Self::begin`].
    pub fn at(folder: &Path, ranks: usize) -> Result<Self> {
        fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).with_context(
            || format!("cannot write in {}; give --output-dir a writable folder", folder.display()),
        )?;
        if folder.join(format!("rank{ranks}.out")).exists() {
            notice(&format!(
                "the files from rank{ranks}.out on in {} are an earlier job's, and stay",
                folder.display()
            ));
        }
        Ok(Self { folder: folder.into(), ranks })
    }

    fn write(
        &self,
        rank: usize,
        stream: Stream,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self
            .folder
            .join(format!("rank{rank}.{}", if stream == Stream::Stdout { "out" } else { "err" }));
        write(&path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
    }

    /// Gives each rank empty files, once the job is known to run.
    pub fn begin(&self) -> io::Result<()> {
        let mut files = (0..self.ranks).flat_map(|rank| Stream::BOTH.map(|stream| (rank, stream)));
        files.try_for_each(|(rank, stream)| {
            self.write(rank, stream, |path| File::create(path).map(drop))
        })
    }

    /// No file stays open, since there may be more of them than descriptors.
    pub fn append(&self, output: &Output) -> io::Result<()> {
        self.write(output.rank, output.stream, |path| {
            File::options().create(true).append(true).open(path)?.write_all(&output.bytes)
        })
    }
}
