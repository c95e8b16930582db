//! How much memory a rank takes.

use crate::os::{memory_status, resident_code};

/// What was resident at some moment.
///
/// Growth leaves out code: a test's binary pages in some MiB of it, and how many varies from run to run.
#[derive(Clone, Copy)]
pub struct Resident {
    pub bytes: usize,
    code: usize,
}

impl Resident {
    pub fn now() -> Self {
        Self { bytes: memory_status("VmRSS:"), code: resident_code() }
    }

    pub fn growth(self) -> usize {
        self.growth_of("VmRSS:")
    }

    pub fn peak_growth(self) -> usize {
        self.growth_of("VmHWM:")
    }

    fn growth_of(self, field: &str) -> usize {
        let total = memory_status(field);
        total.saturating_sub(self.bytes + resident_code().saturating_sub(self.code))
    }
}
