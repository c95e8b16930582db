//! This user's jobs. Each agent keeps a private file, whose name ends in its process id.

use std::{env, fs, io::Write, process};

use rankwire_base::os::{create_private, is_private, processes::Process};

use crate::os::LocalJob;

const PREFIX: &str = "rankwire-job-";

/// Lets `rankwire status` find the job, until the result is dropped.
pub fn announce(job: LocalJob) -> Option<Box<dyn Send>> {
    // Those of agents that were killed go now.
    all().for_each(drop);
    let path =
        env::temp_dir().join(format!("{PREFIX}{:016x}-{}", getrandom::u64().ok()?, process::id()));
    let (mut file, record) =
        (create_private(&path).ok()?, tempfile::TempPath::try_from_path(path).ok()?);
    file.write_all(&serde_json::to_vec(&job).ok()?).ok().map(|()| Box::new(record) as _)
}

pub fn all() -> impl Iterator<Item = LocalJob> {
    fs::read_dir(env::temp_dir()).into_iter().flatten().flatten().filter_map(|entry| {
        let agent =
            entry.file_name().to_str()?.strip_prefix(PREFIX)?.split_once('-')?.1.parse().ok()?;
        is_private(&entry.path()).ok()?.then_some(())?;
        if Process::with_id(agent).is_none_or(|it| it.is_zombie) {
            fs::remove_file(entry.path()).ok()?;
        }
        serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()
    })
}
