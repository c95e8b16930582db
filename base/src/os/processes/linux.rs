//! What `/proc` tells of other processes.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use super::Process;

/// The inode that Linux gives the PID namespace that it boots with.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

impl Process {
    /// `None` if it has ended, or is hidden from this user.
    pub fn with_id(id: i32) -> Option<Self> {
        let status = fs::read(format!("/proc/{id}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            value.unwrap_or_default().trim()
        };
        let signals = |set| u128::from_str_radix(field(set), 16).unwrap_or(0);
        // For job control, a shell ignores the terminal's stop signals.
        let stops = 1 << (libc::SIGTSTP - 1) | 1 << (libc::SIGTTOU - 1);
        Some(Self {
            id,
            parent: field("PPid").parse().unwrap_or(0),
            name: field("Name").into(),
            is_zombie: field("State").starts_with('Z') && field("Threads") == "1",
            is_stopped_by_tracer: field("State").starts_with('t'),
            is_interactive_shell: field("Name").ends_with("sh")
                && signals("SigIgn") & stops == stops,
            expected_signals: signals("SigCgt") | signals("SigBlk"),
        })
    }

    /// All that this process can see.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::with_id(entry.file_name().to_str()?.parse().ok()?))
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
}

/// Whether process ids here are the machine's own, and not a container's.
pub fn has_hosts_process_ids() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE)
}
