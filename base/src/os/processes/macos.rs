//! The process table, through libproc.

use std::{mem, ptr};

use super::Process;

const PROC_FLAG_TRACED: u32 = 2;

impl Process {
    /// `None` if it has ended, or is another user's.
    pub fn with_id(id: i32) -> Option<Self> {
        let len = size_of::<libc::proc_bsdinfo>() as i32;
        // SAFETY: zeroes are valid for the structure, and the call writes no more than its length.
        let info = unsafe {
            let mut info: libc::proc_bsdinfo = mem::zeroed();
            (libc::proc_pidinfo(id, libc::PROC_PIDTBSDINFO, 0, (&raw mut info).cast(), len) == len)
                .then_some(info)?
        };
        let name = Vec::from_iter(
            info.pbi_comm.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0),
        );
        Some(Self {
            id,
            parent: info.pbi_ppid as i32,
            name: String::from_utf8_lossy(&name).into(),
            is_zombie: info.pbi_status == libc::SZOMB,
            is_stopped_by_tracer: info.pbi_status == libc::SSTOP
                && info.pbi_flags & PROC_FLAG_TRACED != 0,
            ..Self::default()
        })
    }

    /// All of this user's.
    pub fn all() -> impl Iterator<Item = Self> {
        // SAFETY: without a buffer the call only counts, and with one it keeps within the size in bytes.
        let ids = unsafe {
            let mut ids = vec![0; libc::proc_listallpids(ptr::null_mut(), 0).max(0) as usize + 256];
            let count =
                libc::proc_listallpids(ids.as_mut_ptr().cast(), size_of_val(&ids[..]) as i32);
            ids.truncate(count.max(0) as usize);
            ids
        };
        ids.into_iter().filter_map(Self::with_id)
    }
}
