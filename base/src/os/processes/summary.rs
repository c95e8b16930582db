//! The little that macOS and Windows tell of a process. What they do not tell counts as absent.

use std::path::PathBuf;

use super::Process;

impl Process {
    /// Only its name.
    pub fn command_line(&self) -> String {
        self.name.clone()
    }

    /// Whether it is known to have started with this variable and value.
    pub fn started_with(&self, _name: &str, _value: &str) -> bool {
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
}

/// Whether process ids here are the machine's own, and not a container's.
pub fn has_hosts_process_ids() -> bool {
    true
}
