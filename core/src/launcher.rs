//! The lifeline to `rankwire run`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    os::unix::net::UnixStream,
};

use parking_lot::Mutex;

use crate::{fork, log, os};

/// A connection to the launcher that started this rank.
pub struct Launcher {
    stream: UnixStream,
    blamed: Mutex<BTreeSet<usize>>,
}

impl Launcher {
    /// Connects, and has the current runtime end the process if the launcher goes away.
    ///
    /// A rank in a container of its own cannot reach the launcher, and runs without.
    pub(crate) fn connect(name: &str, rank: usize) -> Option<Self> {
        let connect = || -> io::Result<Self> {
            let stream = os::connect_to_launcher(name)?;
            os::tell(&stream, format!("rank {rank}\n").as_bytes());
            stream.set_nonblocking(true)?;
            let watched = stream.try_clone()?;
            [&stream, &watched].into_iter().for_each(fork::close_in_children);
            tokio::spawn(end_with(tokio::net::UnixStream::from_std(watched)?, rank));
            Ok(Self { stream, blamed: Mutex::default() })
        };
        connect().inspect_err(|error| log!(debug, "cannot reach the launcher: {error}")).ok()
    }

    /// Lets the launcher name the rank that failed first, whichever exits first.
    pub(crate) fn blame(&self, culprit: usize) {
        if self.blamed.lock().insert(culprit) {
            os::tell(&self.stream, format!("blames {culprit}\n").as_bytes());
        }
    }
}

async fn end_with(mut launcher: tokio::net::UnixStream, rank: usize) {
    let _ = tokio::io::copy(&mut launcher, &mut tokio::io::sink()).await;
    let _ = writeln!(io::stderr(), "rankwire: rank {rank} ends, because its launcher has gone");
    os::end_process();
}
