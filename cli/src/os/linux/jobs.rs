//! This user's jobs, by the variables of their ranks.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::os::LocalJob;

/// Its ranks' variables tell of it already.
pub fn announce(_: LocalJob) -> Option<Box<dyn Send>> {
    None
}

pub fn all() -> impl Iterator<Item = LocalJob> {
    let user = rustix::process::getuid().as_raw();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let own = processes.filter(move |process| process.metadata().is_ok_and(|it| it.uid() == user));
    own.filter_map(|process| {
        let environment = fs::read(process.path().join("environ")).ok()?;
        let [rank, root, secret] =
            ["RANKWIRE_RANK=", "RANKWIRE_ROOT=", "RANKWIRE_SECRET="].map(|start| {
                let mut entries = environment.split(|&byte| byte == 0).flat_map(str::from_utf8);
                entries.find_map(|entry| entry.strip_prefix(start)).map(String::from)
            });
        let directory = fs::read_link(process.path().join("cwd")).ok()?;
        // A shell that has only exported the root is no rank.
        Some(LocalJob { root: rank.and(root)?, secret, directory })
    })
}
