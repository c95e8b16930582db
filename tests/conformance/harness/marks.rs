//! Lets ranks order their steps without using the library that is under test.

use std::{env, fs, path::PathBuf, thread, time::Duration};

/// Names the job's folder. Only ranks have this variable.
pub(super) const FOLDER: &str = "CONFORMANCE_FOLDER";

fn path_of(name: &str) -> PathBuf {
    PathBuf::from(env::var_os(FOLDER).expect("only ranks use marks")).join(name)
}

pub fn mark(name: &str) {
    fs::write(path_of(name), "").unwrap();
}

/// Blocks the thread until `name` is marked. The harness marks `ended-N` for the N-th process.
pub fn await_mark(name: &str) {
    while !path_of(name).exists() {
        thread::sleep(Duration::from_millis(2));
    }
}
