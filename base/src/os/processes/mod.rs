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
pub use self::linux::{Process, has_hosts_process_ids};
#[cfg(not(target_os = "linux"))]
pub use self::summary::{Process, has_hosts_process_ids};

impl Process {
    /// The process with this `id`, its parent, and so on.
    pub fn lineage(id: i32) -> impl Iterator<Item = Self> {
        // On Windows, the id of a parent that has ended may since have gone to a descendant.
        const DEEPEST: usize = 1024;
        std::iter::successors(Self::with_id(id), |child| {
            Self::with_id(child.parent()).filter(|it| it.id != child.id)
        })
        .take(DEEPEST)
    }
}
