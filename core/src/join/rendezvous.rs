//! Every rank applies to rank 0, which answers each with the roster once all have.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{self, Instant},
};

use super::{
    addresses::{self, Listener},
    conversation::Conversation,
    crowding,
    handshake::{self, Credentials, Refusal},
    lobby::{Admission, Lobby},
    request::Request,
    secret,
};
use crate::{
    error::{ErrorKind, Result, error, invalid},
    os,
    roster::{Host, Member, Roster},
    settings::{Root, Settings},
};

/// After a conflict, rank 0 stays this long to tell the ranks that are just starting.
const LINGER: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// How often an applicant's wait is renewed with who is still missing.
const REPORT_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Application {
    size: usize,
    process: u32,
    host: Host,
    listener: SocketAddr,
    shares_memory: bool,
    verify: bool,
    cores: os::Cores,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    /// The job has not formed yet, for this reason.
    Waiting(String),
    Refused(String),
    Welcome(Roster),
}

impl Application {
    fn describe(&self) -> String {
        format!("process {} on {}", self.process, self.host.name)
    }
}

pub(super) async fn meet(
    settings: &Settings,
    credentials: &Credentials,
    shares_memory: bool,
    listener: Option<Listener>,
) -> Result<(Roster, Option<TcpListener>)> {
    let mut own = Application {
        size: settings.size,
        process: std::process::id(),
        host: Host { name: os::host_name(), identity: os::host_identity(), addresses: Vec::new() },
        listener: ([127, 0, 0, 1], 0).into(),
        shares_memory,
        verify: settings.verify,
        cores: os::cores(),
    };
    if settings.size == 1 {
        return Ok((roster_of(&[&own])?, None));
    }
    let root = settings.root.as_ref().ok_or_else(|| {
        invalid("RANKWIRE_ROOT is not set: give every rank the host:port where rank 0 listens, or start the job with `rankwire run`")
    })?;
    let listener = listener.map_or_else(|| Listener::open(settings, root), Ok)?;
    own.listener = listener.address()?;
    own.host.addresses = addresses::advertised(settings, root)?;
    let listener = listener.into_tokio()?;
    let roster = if settings.rank == 0 {
        Gathering { settings, own, applicants: BTreeMap::new(), turned_away: None }
            .run(&listener, credentials)
            .await
    } else {
        apply(settings, root, credentials, own).await
    };
    let rank = settings.rank;
    let roster = roster.map_err(|reason| {
        error(ErrorKind::Join, format!("rank {rank} cannot join the job at {root}: {reason}"))
    })?;
    Ok((roster, Some(listener)))
}

fn roster_of(applications: &[&Application]) -> std::io::Result<Roster> {
    let crowded =
        crowding::crowded(&applications.iter().map(|applied| &applied.cores).collect::<Vec<_>>());
    let mut hosts = Vec::<Host>::new();
    let mut known = BTreeMap::new();
    let members = applications.iter().zip(crowded).map(|(applied, crowded)| {
        let host = *known.entry(&applied.host.identity).or_insert_with(|| {
            hosts.push(applied.host.clone());
            hosts.len() as u32 - 1
        });
        Member { host, listener: applied.listener, shares_memory: applied.shares_memory, crowded }
    });
    let members = members.collect();
    let verify = applications.iter().any(|applied| applied.verify);
    Ok(Roster { instance: u64::from_le_bytes(secret::random()?), verify, hosts, members })
}

/// Rank 0's side.
struct Gathering<'a> {
    settings: &'a Settings,
    own: Application,
    applicants: BTreeMap<usize, (Application, Conversation)>,
    /// The last caller that looked like a rank and was not let in.
    turned_away: Option<String>,
}

async fn hear_application(
    admission: Admission,
) -> Result<(usize, Application, Conversation), Refusal> {
    let hearing = async {
        let (mut conversation, rank) = admission?;
        match conversation.hear().await? {
            Request::Join(application) => Ok((rank, application, conversation)),
            _ => Err(Refusal::NotRankwire),
        }
    };
    time::timeout(handshake::TIMEOUT, hearing).await.unwrap_or(Err(Refusal::NotRankwire))
}

impl Gathering<'_> {
    async fn run(
        mut self,
        listener: &TcpListener,
        credentials: &Credentials,
    ) -> Result<Roster, String> {
        let (size, timeout) = (self.settings.size, self.settings.join_timeout);
        let mut deadline = Instant::now() + timeout;
        let (mut lobby, mut callers) = (Lobby::new(listener, credentials), FuturesUnordered::new());
        let mut reports = time::interval_at(Instant::now() + REPORT_EVERY, REPORT_EVERY);
        let (mut conflict, mut reported) = (None, String::new());
        while conflict.is_some() || self.applicants.len() + 1 < size {
            tokio::select! {
                accepted = lobby.next() => match accepted {
                    Ok(admission) => callers.push(hear_application(admission)),
                    Err(error) => {
                        self.turned_away = Some(format!("{error}. Rank 0 needs {} descriptors: see ulimit -n", size + 32));
                        time::sleep(Duration::from_millis(10)).await;
                    }
                },
                Some(heard) = callers.next() => {
                    if let Err(found) = self.admit(heard).await && conflict.is_none() {
                        (conflict, deadline) = (Some(found), Instant::now() + LINGER);
                    }
                    if let Some(conflict) = &conflict {
                        self.tell_all(&Verdict::Refused(conflict.clone())).await;
                        self.applicants.clear();
                    }
                }
                _ = reports.tick(), if conflict.is_none() => if self.missing() != reported {
                    reported = self.missing();
                    self.tell_all(&Verdict::Waiting(reported.clone())).await;
                },
                () = time::sleep_until(deadline) => {
                    let reason = conflict.unwrap_or_else(|| timed_out(timeout, &self.missing()));
                    self.tell_all(&Verdict::Refused(reason.clone())).await;
                    return Err(reason);
                }
            }
        }
        let others = self.applicants.values().map(|(application, _)| application);
        let roster = roster_of(&[&self.own].into_iter().chain(others).collect::<Vec<_>>());
        let roster = roster.map_err(|error| error.to_string())?;
        self.tell_all(&Verdict::Welcome(roster.clone())).await;
        Ok(roster)
    }

    /// An error is a conflict that ends the job. Strangers and other jobs' ranks never are.
    async fn admit(
        &mut self,
        heard: Result<(usize, Application, Conversation), Refusal>,
    ) -> Result<(), String> {
        let (rank, application, mut conversation) = match heard {
            Ok(applicant) => applicant,
            Err(Refusal::Io(_) | Refusal::NotRankwire) => return Ok(()),
            Err(refusal @ Refusal::Version { .. }) => return Err(format!("on rank 0, {refusal}")),
            Err(refusal) => {
                self.turned_away = Some(refusal.to_string());
                return Ok(());
            }
        };
        let rival = if rank == 0 {
            Some(&self.own)
        } else {
            self.applicants.get(&rank).map(|known| &known.0)
        };
        let conflict = if application.size != self.own.size || rank >= self.own.size {
            format!(
                "rank {rank} ({}) has RANKWIRE_SIZE={}, and rank 0 has {}. Give every rank the same",
                application.describe(),
                application.size,
                self.own.size
            )
        } else if let Some(rival) = rival {
            format!(
                "{} and {} both claim rank {rank}. Give each its own RANKWIRE_RANK",
                rival.describe(),
                application.describe()
            )
        } else {
            self.applicants.insert(rank, (application, conversation));
            return Ok(());
        };
        let _ = conversation.say(&Verdict::Refused(conflict.clone())).await;
        Err(conflict)
    }

    async fn tell_all(&mut self, verdict: &Verdict) {
        let message = Conversation::encode(verdict);
        for (_, conversation) in self.applicants.values_mut() {
            // An applicant that has died since is found out by whoever first needs it.
            let _ = time::timeout(handshake::TIMEOUT, conversation.say_encoded(&message)).await;
        }
    }

    fn missing(&self) -> String {
        const LISTED: usize = 32;
        let missing: Vec<_> =
            (1..self.own.size).filter(|rank| !self.applicants.contains_key(rank)).collect();
        let listed: Vec<_> = missing.iter().take(LISTED).map(usize::to_string).collect();
        let mut text = format!(
            "missing rank{} {}",
            if missing.len() == 1 { "" } else { "s" },
            listed.join(", ")
        );
        if missing.len() > LISTED {
            text += &format!(" and {} more", missing.len() - LISTED);
        }
        match &self.turned_away {
            Some(reason) => format!("{text} (a caller was turned away: {reason})"),
            None => text,
        }
    }
}

fn timed_out(timeout: Duration, state: &str) -> String {
    format!(
        "after {timeout:?}, {state}. Check that every rank has started and can reach that address, or raise RANKWIRE_JOIN_TIMEOUT"
    )
}

/// The other ranks' side. Rank 0 may start last, so only a refusal ends the attempts early.
async fn apply(
    settings: &Settings,
    root: &Root,
    credentials: &Credentials,
    own: Application,
) -> Result<Roster, String> {
    let mut state = "rank 0 has not answered".to_owned();
    let applying = async {
        let mut pause = Duration::from_millis(1);
        let mut conversation = loop {
            match reach(root, credentials).await {
                Ok(conversation) => break conversation,
                Err(Refusal::Io(error)) => state = format!("rank 0 has not answered ({error})"),
                Err(refusal) => return Err(refusal.to_string()),
            }
            time::sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        };
        let hung_up = |error| {
            format!("rank 0 went away before the job had formed ({error}). Look at its output")
        };
        conversation.say(&Request::Join(own)).await.map_err(hung_up)?;
        state = "other ranks are still missing".to_owned();
        loop {
            match conversation.hear().await.map_err(hung_up)? {
                Verdict::Waiting(missing) => state = missing,
                Verdict::Refused(reason) => return Err(reason),
                Verdict::Welcome(roster) => return Ok(roster),
            }
        }
    };
    let outcome = time::timeout(settings.join_timeout, applying).await;
    outcome.unwrap_or_else(|_| Err(timed_out(settings.join_timeout, &state)))
}

/// Tries all of the root's addresses at once.
pub(super) async fn reach(root: &Root, credentials: &Credentials) -> Result<Conversation, Refusal> {
    let attempt = async |address| {
        let calling =
            async { handshake::call(TcpStream::connect(address).await?, credentials).await };
        time::timeout(handshake::TIMEOUT, calling).await.map_err(std::io::Error::from)?
    };
    let mut attempts: FuturesUnordered<_> =
        root.addresses().await?.into_iter().map(attempt).collect();
    let mut failure = Refusal::Io(std::io::Error::other("its name has no address"));
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok((conversation, _)) => return Ok(conversation),
            Err(refusal) if matches!(failure, Refusal::Io(_)) => failure = refusal,
            Err(_) => {}
        }
    }
    Err(failure)
}
