//! A folder of checkpoints. Each is whole once it has its name, so the latest can always be read.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rankwire::{Comm, Error, Result};

pub fn path(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("step-{step}.npy"))
}

/// Makes the folder. For a restart, returns the latest step in it that is not beyond `last`.
pub async fn prepare(world: &Comm, folder: &Path, last: Option<u64>) -> Result<Option<u64>> {
    let found = (world.rank() == 0).then(|| {
        latest(folder, last).map_err(|error| format!("cannot use {}: {error}", folder.display()))
    });
    world.broadcast_value(found, 0).await?.map_err(Error::other)
}

fn latest(folder: &Path, last: Option<u64>) -> io::Result<Option<u64>> {
    fs::create_dir_all(folder)?;
    let mut latest = None;
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let step = name
            .to_str()
            .and_then(|name| name.strip_prefix("step-")?.strip_suffix(".npy")?.parse().ok());
        latest = latest.max(step.filter(|&step| Some(step) <= last));
    }
    Ok(latest)
}
