//! Lets ranks order their steps without using the library that is under test.

use std::{env, fs, path::PathBuf, thread, time::Duration};

use rankwire::Comm;

/// Names the job's folder. Only ranks have this variable.
pub(super) const FOLDER: &str = "CONFORMANCE_FOLDER";

fn path_of(name: &str) -> PathBuf {
    PathBuf::from(env::var_os(FOLDER).expect("only ranks use marks")).join(name)
}

pub fn mark(name: &str) {
    mark_with(name, "");
}

pub fn mark_with(name: &str, text: &str) {
    fs::write(path_of(name), text).unwrap();
}

/// The text of a mark whose rank is known to have finished making it, if it made it at all.
pub fn read_mark(name: &str) -> Option<String> {
    fs::read_to_string(path_of(name)).ok()
}

/// Blocks the thread until every member of `group` has come to the meeting called `name`.
pub fn meet(group: &Comm, name: &str) {
    let mark_of = |member| format!("{name}-{}", group.world_rank_of(member));
    mark(&mark_of(group.rank()));
    (0..group.size()).for_each(|member| await_mark(&mark_of(member)));
}

/// Blocks the thread until `name` is marked. The harness marks `ended-N` for the N-th process.
pub fn await_mark(name: &str) {
    while !path_of(name).exists() {
        thread::sleep(Duration::from_millis(2));
    }
}
