//! The process table, through Tool Help.

use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::System::Diagnostics::ToolHelp::*;

use super::Process;
use crate::os::opened;

impl Process {
    /// `None` if it has ended.
    pub fn with_id(id: i32) -> Option<Self> {
        Self::all().find(|process| process.id == id)
    }

    /// All that run.
    pub fn all() -> impl Iterator<Item = Self> {
        // SAFETY: the handle is new.
        let (snapshot, mut is_first) =
            (unsafe { opened(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0)) }.ok(), true);
        std::iter::from_fn(move || {
            let mut entry = PROCESSENTRY32W {
                dwSize: size_of::<PROCESSENTRY32W>() as u32,
                ..Default::default()
            };
            let read = if std::mem::take(&mut is_first) { Process32FirstW } else { Process32NextW };
            // SAFETY: the snapshot is open, and the entry says its size.
            (unsafe { read(snapshot.as_ref()?.as_raw_handle(), &mut entry) } != 0).then(|| Self {
                id: entry.th32ProcessID as i32,
                parent: entry.th32ParentProcessID as i32,
                name: String::from_utf16_lossy(
                    entry.szExeFile.split(|&unit| unit == 0).next().unwrap_or_default(),
                ),
                ..Self::default()
            })
        })
    }
}
