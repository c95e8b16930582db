//! The lifeline to `rankwire run`. Both ends write lines of a word and numbers.
//!
//! | from | line | meaning |
//! | --- | --- | --- |
//! | rank | `key NAME PROCESS` | The first line: the value of `RANKWIRE_LAUNCHER`, and its process id. |
//! | rank | `rank R` | The second. |
//! | rank | `joining SIZE PORT`, `joined` | It waits for the job with that root's port, and has ceased to. |
//! | rank | `replacing` | In place of `joining`, from a newcomer. Its `R` is the rank that it replaces. |
//! | rank | `listens K ADDRESS` | It is world rank K, and takes newcomers there. |
//! | rank | `dropped K` | The job goes on without world rank K. |
//! | rank | `blames K` | A call has failed because of rank K. |
//! | launcher | `stranger` | This process is not of its job, so it hangs up. |
//! | launcher | `absent K` | Rank K has ended without joining. |
//! | launcher | `held K`, `released K` | A debugger may keep rank K from answering, and no longer. |

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rankwire_base::{
    error::{Cause, Error, ErrorKind},
    fork, log, os,
    settings::Settings,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::SetOnce,
    time,
};

/// A rank that cannot reach the launcher seems never to join, so the job gets this long to form anyway.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);

/// A connection to the launcher that started this rank. By default there is none, and nothing is heard.
#[derive(Default)]
pub struct Lifeline {
    stream: Option<os::LocalStream>,
    rank: usize,
    blamed: Mutex<BTreeSet<usize>>,
    heard: Arc<Heard>,
}

#[derive(Default)]
struct Heard {
    absent: SetOnce<usize>,
    held: Mutex<BTreeSet<usize>>,
}

impl Lifeline {
    /// Connects, and has the current runtime end the process if the launcher goes away.
    ///
    /// A rank in a container of its own cannot reach the launcher, and runs without.
    pub(crate) fn connect(settings: &Settings) -> Option<Self> {
        let (name, size) = (settings.launcher.as_ref()?, settings.size);
        let rank = if settings.members.is_some() { settings.replaces? } else { settings.rank };
        let port = settings.root.as_ref().map_or(0, |root| root.port);
        let connect = || -> io::Result<Self> {
            let stream = os::connect_to_launcher(name)?;
            let purpose = if settings.members.is_some() {
                "replacing".into()
            } else {
                format!("joining {size} {port}")
            };
            let process = std::process::id();
            os::tell(&stream, format!("key {name} {process}\nrank {rank}\n{purpose}\n"));
            stream.set_nonblocking(true)?;
            let (watched, heard) = (stream.try_clone()?, Arc::<Heard>::default());
            [&stream, &watched].into_iter().for_each(fork::close_in_children);
            tokio::spawn(listen(tokio::net::TcpStream::from_std(watched)?, rank, heard.clone()));
            Ok(Self { stream: Some(stream), rank, blamed: Mutex::default(), heard })
        };
        connect().inspect_err(|error| log!(DEBUG, "cannot reach the launcher: {error}")).ok()
    }

    /// Runs `joining`, unless it turns out to wait for a rank that has ended.
    pub(crate) async fn watch_over<T>(
        &self,
        joining: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let futile = async {
            let absent = *self.heard.absent.wait().await;
            time::sleep(BENEFIT_OF_DOUBT).await;
            self.explain_absence(absent)
        };
        let outcome = tokio::select! {
            biased;
            outcome = joining => outcome,
            error = futile => return Err(error),
        };
        match (outcome, self.heard.absent.get()) {
            // Those that heard of it sooner have hung up, which is only a consequence.
            (Err(error), Some(&absent)) if error.kind() == ErrorKind::Join => {
                let absence = self.explain_absence(absent);
                Err(rankwire_base::error::with_remark(&absence, &format!("Meanwhile, {error}")))
            }
            (outcome, _) => outcome.inspect(|_| self.tell("joined".into())),
        }
    }

    fn explain_absence(&self, absent: usize) -> Error {
        self.blame(absent);
        let message = format!(
            "rank {} cannot join the job: rank {absent} has ended without joining it. Every rank must call `init`",
            self.rank
        );
        Cause::new(ErrorKind::Join, absent, message).into_error(Some(absent))
    }

    /// Lets the launcher name the rank that failed first, whichever exits first.
    pub(crate) fn blame(&self, culprit: usize) {
        if self.stream.is_some() && self.blamed.lock().insert(culprit) {
            self.tell(format!("blames {culprit}"));
        }
    }

    /// Writes one of the rank's lines.
    pub(crate) fn tell(&self, line: String) {
        self.stream.as_ref().inspect(|stream| os::tell(stream, line + "\n"));
    }

    /// Whether a debugger may be keeping the world rank `own` and `peer`, or any peer, from hearing each other.
    pub(crate) fn is_debugging(&self, own: usize, peer: Option<usize>) -> bool {
        let held = self.heard.held.lock();
        peer.map_or(!held.is_empty(), |peer| held.contains(&peer) || held.contains(&own))
    }
}

async fn listen(launcher: tokio::net::TcpStream, rank: usize, heard: Arc<Heard>) {
    let mut lines = BufReader::new(launcher).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let (word, number) = line.split_once(' ').unwrap_or((&line, ""));
        match (word, number.parse()) {
            ("stranger", _) => return log!(DEBUG, "the launcher does not know this process"),
            ("absent", Ok(absent)) => _ = heard.absent.set(absent),
            ("held", Ok(held)) => _ = heard.held.lock().insert(held),
            ("released", Ok(released)) => _ = heard.held.lock().remove(&released),
            _ => {}
        }
    }
    let _ = writeln!(io::stderr(), "rankwire: rank {rank} ends, because its launcher has gone");
    os::end_process();
}
