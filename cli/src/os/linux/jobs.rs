//! This user's jobs, by the variables of their ranks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::os::LocalJob;

/// For each process of this user, its working directory and the values that it started with for these `names`.
fn own_environments<const N: usize>(
    names: [&str; N],
) -> impl Iterator<Item = (PathBuf, [Option<String>; N])> {
    let user = rustix::process::getuid().as_raw();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes
        .filter(move |process| process.metadata().is_ok_and(|folder| folder.uid() == user))
        .filter_map(move |process| {
            let all = fs::read(process.path().join("environ")).ok()?;
            let entries = || {
                all.split(|&byte| byte == 0)
                    .filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='))
            };
            let values = names.map(|name| {
                entries().find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
            });
            Some((fs::read_link(process.path().join("cwd")).ok()?, values))
        })
}

/// Its ranks' variables tell of it already.
pub fn announce(_: LocalJob) -> Option<Box<dyn Send>> {
    None
}

pub fn all() -> impl Iterator<Item = LocalJob> {
    // A shell that has only exported the root is no rank.
    own_environments(["RANKWIRE_RANK", "RANKWIRE_ROOT", "RANKWIRE_SECRET"]).filter_map(
        |(directory, [rank, root, secret])| {
            Some(LocalJob { root: rank.and(root)?, secret, directory })
        },
    )
}
