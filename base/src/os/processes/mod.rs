//! Other processes. Only Linux tells all that is asked here.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(not(target_os = "linux"))]
mod summary;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
pub use self::linux::has_hosts_process_ids;
#[cfg(not(target_os = "linux"))]
pub use self::summary::has_hosts_process_ids;

/// A process as it was when it was looked at. What the system does not tell counts as absent.
#[derive(Default)]
pub struct Process {
    /// Its id.
    pub id: i32,
    /// The id of its parent.
    pub parent: i32,
    /// The start of its program's name.
    pub name: String,
    /// Whether it has ended, and only waits to be reaped.
    pub is_zombie: bool,
    /// Whether a debugger has stopped it.
    pub is_stopped_by_tracer: bool,
    /// Whether it does job control.
    pub is_interactive_shell: bool,
    /// A bit for each signal, from 1.
    expected_signals: u128,
}

impl Process {
    /// Whether it has a handler for `signal`, or has blocked it, as for `signalfd`.
    pub fn expects(&self, signal: i32) -> bool {
        self.expected_signals >> (signal - 1) & 1 == 1
    }

    /// The process with this `id`, its parent, and so on.
    pub fn lineage(id: i32) -> impl Iterator<Item = Self> {
        // On Windows, the id of a parent that has ended may since have gone to a descendant.
        const DEEPEST: usize = 1024;
        std::iter::successors(Self::with_id(id), |child| {
            Self::with_id(child.parent).filter(|it| it.id != child.id)
        })
        .take(DEEPEST)
    }
}
