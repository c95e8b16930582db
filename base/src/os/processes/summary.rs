//! The little that macOS and Windows tell of a process. What they do not tell counts as absent.

use std::path::PathBuf;

/// A process as it was when it was looked at.
#[derive(Default)]
pub struct Process {
    /// Its id.
    pub id: i32,
    pub(super) parent: i32,
    pub(super) name: String,
    pub(super) is_zombie: bool,
    pub(super) is_stopped_by_tracer: bool,
}

impl Process {
    /// The id of its parent.
    pub fn parent(&self) -> i32 {
        self.parent
    }

    /// The start of its program's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Only its name.
    pub fn command_line(&self) -> String {
        self.name.clone()
    }

    /// Whether it is known to have started with this variable and value.
    pub fn started_with(&self, _name: &str, _value: &str) -> bool {
        false
    }

    /// Whether it is known to have a handler for the signal.
    pub fn expects(&self, _signal: i32) -> bool {
        false
    }

    /// The file that it runs.
    pub fn program(&self) -> Option<PathBuf> {
        None
    }

    /// Whether it is known to wait for this process's standard input.
    pub fn reads_our_input(&self) -> bool {
        false
    }

    /// Whether it is known to do job control.
    pub fn is_interactive_shell(&self) -> bool {
        false
    }

    /// Whether a debugger has stopped it.
    pub fn is_stopped_by_tracer(&self) -> bool {
        self.is_stopped_by_tracer
    }

    /// Whether it has ended, and only waits to be reaped.
    pub fn is_zombie(&self) -> bool {
        self.is_zombie
    }
}

/// Whether process ids here are the machine's own, and not a container's.
pub fn has_hosts_process_ids() -> bool {
    true
}
