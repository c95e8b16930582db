//! Memory shared between processes.
//!
//! An importer opens the exporter's memory file through `/proc` and holds a shared lock on it, which
//! ends with the importer. The file's last byte, just past the memory, says whether it was freed.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
};

use crate::{
    allocation::{Allocation, Kind},
    mapping::memory_file,
    settings::SETTINGS,
    status::{Error, Result, require, violation},
};

const MAGIC: u64 = u64::from_le_bytes(*b"stand-in");

/// The 64 bytes of a `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle {
    magic: u64,
    namespace: u64,
    process: u32,
    descriptor: i32,
    inode: u64,
    buffer_id: u64,
    address: u64,
    pub size: usize,
    pub physical_device: u64,
}

/// A handle as callers hold it, with no alignment.
#[repr(C, packed)]
pub(crate) struct PackedHandle(pub Handle);

const _: () = assert!(size_of::<PackedHandle>() == 64);

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

pub(crate) fn exportable_file(size: usize) -> Result<File> {
    memory_file(size.saturating_add(1))
}

pub(crate) fn is_freed(file: &File, size: usize) -> bool {
    let mut flag = [0];
    file.read_exact_at(&mut flag, size as u64).expect("the file has its flag");
    flag != [0]
}

/// Takes the allocation out of use between processes.
pub(crate) fn retire(allocation: &Allocation) {
    match &allocation.kind {
        Kind::Plain(file) => {
            file.write_all_at(&[1], allocation.size as u64).expect("the file has its flag");
            if file.try_lock().is_err() {
                violation!("{allocation} is freed while another process has it open");
            }
        }
        // Closing would not do: a child that has yet to call `exec` shares the lock.
        Kind::Imported(file, _) => file.unlock().expect("the file is locked"),
        _ => {}
    }
}

impl Handle {
    pub fn export(allocation: &Allocation) -> Result<Self> {
        let Kind::Plain(file) = &allocation.kind else { return Err(Error::INVALID_VALUE) };
        Ok(Self {
            magic: MAGIC,
            namespace: pid_namespace(),
            process: std::process::id(),
            descriptor: file.as_raw_fd(),
            inode: file.metadata().map_err(|_| Error::UNKNOWN)?.ino(),
            buffer_id: allocation.buffer_id,
            address: allocation.address,
            size: allocation.size,
            physical_device: SETTINGS.visible[allocation.context].into(),
        })
    }

    /// Whether the two lay at common addresses of one exporter.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.process == other.process
            && self.address < other.address + other.size as u64
            && other.address < self.address + self.size as u64
    }

    pub fn open(&self) -> Result<File> {
        require(self.magic == MAGIC, Error::INVALID_VALUE)?;
        require(self.namespace == pid_namespace(), Error::INVALID_HANDLE)?;
        require(self.process != std::process::id(), Error::INVALID_CONTEXT)?;
        require(!SETTINGS.refuse_ipc, Error::MAP_FAILED)?;
        let descriptors = format!("/proc/{}/fd", self.process);
        let path = format!("{descriptors}/{}", self.descriptor);
        // The number may have passed to a file that must not be opened.
        let is_ours = |metadata: fs::Metadata| metadata.is_file() && metadata.ino() == self.inode;
        if fs::metadata(&path).is_ok_and(is_ours)
            && let Ok(file) = File::options().read(true).write(true).open(&path)
            && file.metadata().is_ok_and(is_ours)
            && file.try_lock_shared().is_ok()
            && !is_freed(&file, self.size)
        {
            return Ok(file);
        }
        let is_alive = fs::read_dir(&descriptors)
            .is_ok_and(|entries| entries.flatten().any(|entry| entry.path().exists()));
        if is_alive {
            violation!("the handle is stale: process {} has freed the memory", self.process);
        }
        Err(Error::INVALID_HANDLE)
    }
}
