//! What `/proc` tells of other processes.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

/// The inode that Linux gives the PID namespace that it boots with.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// A process as it was when it was looked at.
pub struct Process {
    /// Its id.
    pub id: i32,
    status: String,
}

impl Process {
    /// `None` if it has ended, or is hidden from this user.
    pub fn with_id(id: i32) -> Option<Self> {
        let status = fs::read(format!("/proc/{id}/status")).ok()?;
        Some(Self { id, status: String::from_utf8_lossy(&status).into_owned() })
    }

    /// The id of its parent.
    pub fn parent(&self) -> i32 {
        self.field("PPid").parse().unwrap_or(0)
    }

    /// All that this process can see.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::with_id(entry.file_name().to_str()?.parse().ok()?))
    }

    fn field(&self, name: &str) -> &str {
        let value = self.status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    fn has_signal(&self, set: &str, signal: i32) -> bool {
        u128::from_str_radix(self.field(set), 16).is_ok_and(|set| set >> (signal - 1) & 1 == 1)
    }

    /// The start of its program's name.
    pub fn name(&self) -> &str {
        self.field("Name")
    }

    /// Its arguments, with spaces between them.
    pub fn command_line(&self) -> String {
        let words = fs::read(format!("/proc/{}/cmdline", self.id)).unwrap_or_default();
        String::from_utf8_lossy(&words).replace('\0', " ").trim_end().to_owned()
    }

    /// Whether it started with this variable and value.
    pub fn started_with(&self, name: &str, value: &str) -> bool {
        let all = fs::read(format!("/proc/{}/environ", self.id)).unwrap_or_default();
        all.split(|&byte| byte == 0).any(|entry| entry == format!("{name}={value}").as_bytes())
    }

    /// Whether it has a handler for `signal`, or has blocked it, as for `signalfd`.
    pub fn expects(&self, signal: i32) -> bool {
        self.has_signal("SigCgt", signal) || self.has_signal("SigBlk", signal)
    }

    /// The file that it runs.
    pub fn program(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/exe", self.id)).ok()
    }

    /// Whether one of its threads waits in a `read` of this process's standard input.
    pub fn reads_our_input(&self) -> bool {
        let input = |process: &str| fs::read_link(format!("/proc/{process}/fd/0")).ok();
        let threads = fs::read_dir(format!("/proc/{}/task", self.id)).into_iter().flatten();
        let mut calls =
            threads.flatten().flat_map(|it| fs::read_to_string(it.path().join("syscall")));
        input(&self.id.to_string()) == input("self")
            && calls.any(|call| call.starts_with(&format!("{} 0x0 ", libc::SYS_read)))
    }

    /// Whether it does job control, for which a shell ignores the terminal's stop signals.
    pub fn is_interactive_shell(&self) -> bool {
        self.name().ends_with("sh")
            && [libc::SIGTSTP, libc::SIGTTOU].iter().all(|&stop| self.has_signal("SigIgn", stop))
    }

    /// Whether a debugger has stopped it.
    pub fn is_stopped_by_tracer(&self) -> bool {
        self.field("State").starts_with('t')
    }

    /// Whether it has ended, and only waits to be reaped.
    pub fn is_zombie(&self) -> bool {
        self.field("State").starts_with('Z') && self.field("Threads") == "1"
    }
}

/// Whether process ids here are the machine's own, and not a container's.
pub fn has_hosts_process_ids() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE)
}
