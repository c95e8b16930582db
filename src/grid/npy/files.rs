//! The file operations of a checkpoint. They block, so they run on a thread of their own.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use super::header::{Header, LONGEST, Stored};

/// The file that becomes the target once every rank has written its part. If it is dropped before, it is removed.
pub(super) struct Draft {
    /// It is closed before it is renamed or removed, as Windows needs.
    file: Option<File>,
    path: PathBuf,
    target: PathBuf,
}

/// Where a link leads, so that the link stays. It must not be anything that a rename would destroy.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => fs::canonicalize(path),
        Ok(_) => Err(io::Error::other("it is there, and is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => match fs::read_link(path) {
            Ok(target) => resolve(&path.with_file_name("").join(target)),
            Err(_) => std::path::absolute(path),
        },
        Err(error) => Err(error),
    }
}

impl Draft {
    fn open_with(path: &Path, token: u64, is_new: bool) -> io::Result<Self> {
        let target = resolve(path)?;
        let path = target.with_file_name(format!("rankwire-{token:016x}.partial"));
        Ok(Self {
            file: Some(OpenOptions::new().write(true).create_new(is_new).open(&path)?),
            path,
            target,
        })
    }

    pub fn create(path: &Path, token: u64, header: &[u8]) -> io::Result<Self> {
        let mut draft = Self::open_with(path, token, true)?;
        if let Ok(earlier) = fs::metadata(&draft.target) {
            // Before any data, which would otherwise be open to more users than the earlier file.
            fs::set_permissions(&draft.path, earlier.permissions())?;
            if earlier.permissions().readonly() {
                return Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only"));
            }
        }
        draft.write(0, header).map(|()| draft)
    }

    /// Opens the draft that rank 0 has created.
    pub fn open(path: &Path, token: u64) -> io::Result<Self> {
        Self::open_with(path, token, false).map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::other(
                "it does not see the folder that rank 0 writes to. Name one that all ranks share",
            ),
            _ => error,
        })
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = self.file.as_mut().expect("it is open until it is synced");
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes))
    }

    /// A full disk may show only now.
    pub fn sync(&mut self) -> io::Result<()> {
        self.file.take().map_or(Ok(()), |file| file.sync_all())
    }

    pub fn commit(&mut self) -> io::Result<()> {
        fs::rename(&self.path, &self.target)?;
        // The file is whole either way, and not every system can sync a folder.
        let _ = self.target.parent().map(|folder| File::open(folder)?.sync_all());
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.file = None;
        // It has been renamed, or another rank has removed it, if this fails.
        let _ = fs::remove_file(&self.path);
    }
}

/// A file that has been found to hold the array.
pub(super) struct Saved {
    file: File,
    stored: Stored,
    word: usize,
}

impl Saved {
    /// What is wrong with the contents is `InvalidData`.
    pub fn open(path: &Path, header: &Header, bytes: u64) -> io::Result<Self> {
        let wrong = |reason: String| io::Error::new(ErrorKind::InvalidData, reason);
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let (file, mut start) = (File::open(path)?, Vec::new());
        (&file).take(LONGEST as u64).read_to_end(&mut start)?;
        let (stored, has) = (header.expect(&start).map_err(wrong)?, file.metadata()?.len());
        match stored.data_start + bytes {
            needs if has < needs => Err(wrong(format!(
                "it is too short: it has {has} bytes, and its shape needs {needs}. Its writing or copying was cut off"
            ))),
            _ => Ok(Self { file, stored, word: header.word }),
        }
    }

    /// `offset` counts from the first element.
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.stored.data_start + offset))?;
        self.file.read_exact(bytes)?;
        if self.stored.is_big_endian {
            bytes.chunks_exact_mut(self.word).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}
