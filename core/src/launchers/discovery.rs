//! Rank 0 reserves a port, and the others learn of it by whatever means the launcher offers.

use std::{
    future::pending,
    io,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use rankwire_base::{
    clock,
    error::{ErrorKind, Result, error},
    settings::{Root, Settings, Variables},
};
use tokio::{sync::oneshot, time};

use super::{
    RootPort,
    detect::{Meeting, Placement},
    listener::DiscoveryListener,
    notice::Notice,
    pmi,
    torch_store::TorchStore,
};

const FIRST_RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_millis(250);

/// A process may form several jobs in turn. The count keeps their notices apart.
static ROUNDS: AtomicU32 = AtomicU32::new(0);
/// A PMI server can be asked only once. Later jobs meet on the host that it named.
static FROM_PMI: Mutex<Option<Notice>> = Mutex::new(None);

/// Reports the notice, and then serves the ranks that still look for it until it is dropped.
pub(super) async fn run(
    placement: &Placement,
    settings: &Settings,
    variables: &Variables,
    report: oneshot::Sender<Result<Notice>>,
) {
    let reserved = (settings.rank == 0).then(|| RootPort::reserve(variables, placement.scope));
    let port = match reserved.transpose() {
        Ok(port) => port,
        Err(error) => return drop(report.send(Err(error))),
    };
    let own =
        port.as_ref().map(|port| Notice { root: port.root().clone(), job: placement.job.clone() });
    let mut search = Search { settings, own, state: "the launcher has not answered".into() };
    let timeout = settings.join_timeout;
    let found = clock::timeout(timeout, search.find(&placement.meeting)).await;
    let found = found.unwrap_or_else(|_| {
        Err(io::Error::other(format!(
            "after {timeout:?}, {}. Check that every rank has started and calls `init`, or raise RANKWIRE_JOIN_TIMEOUT",
            search.state
        )))
    });
    let (rank, launcher) = (settings.rank, placement.launcher);
    let remedy = "To skip this search, set RANKWIRE_ROOT to rank 0's host and a free port";
    let explain =
        |cause| format!("rank {rank} cannot meet the others under {launcher}: {cause}. {remedy}");
    let _ = report.send(found.map_err(|cause| error(ErrorKind::Join, explain(cause))));
    pending().await
}

struct Search<'a> {
    settings: &'a Settings,
    /// Only rank 0 has one.
    own: Option<Notice>,
    /// What is awaited, for the message at the timeout.
    state: String,
}

impl Search<'_> {
    async fn find(&mut self, meeting: &Meeting) -> io::Result<Notice> {
        let round = ROUNDS.fetch_add(1, Ordering::Relaxed);
        let earlier = FROM_PMI.lock().clone();
        match (meeting, earlier) {
            (Meeting::TorchStore { host, port }, _) => self.ask_store(host, *port, round).await,
            (Meeting::DiscoveryListener { host, name, keeps }, _) => {
                let place = Root { host: host.clone(), port: 0, others: Vec::new() };
                self.ask_listener(place, &format!("{name}/{round}"), *keeps).await
            }
            (Meeting::Pmi, Some(Notice { root, job })) => {
                self.own.iter_mut().for_each(|own| own.job.clone_from(&job));
                self.ask_listener(root, &format!("{job}/{round}"), self.own.is_some()).await
            }
            (Meeting::Pmi, None) => {
                self.state = "not every rank has reached the PMI server's barrier".into();
                let mut notice = pmi::exchange(self.own.as_ref().map(|own| &own.root)).await?;
                if !self.settings.job.is_empty() {
                    notice.job.clone_from(&self.settings.job);
                }
                Ok(FROM_PMI.lock().insert(notice).clone())
            }
            (Meeting::At(_) | Meeting::Impossible(_), _) => {
                unreachable!("there is nothing to look for")
            }
        }
    }

    async fn ask_store(&mut self, host: &str, port: u16, round: u32) -> io::Result<Notice> {
        let place = format!("torchrun's store at {host}:{port}");
        let failed =
            |cause: io::Error| io::Error::other(format!("{place} cannot be used ({cause})"));
        self.state = format!("{place} has not answered");
        // torchrun starts its ranks only once the store is there.
        let mut store = TorchStore::connect(host, port, round).await.map_err(failed)?;
        if let Some(own) = &self.own {
            let posted = own.for_the_wire(self.settings)?;
            store.post(&posted).await.map_err(failed)?;
            tokio::spawn(store.keep_posting(posted));
            return Ok(own.clone());
        }
        let ticket = store.take_ticket().await.map_err(failed)?;
        self.state = format!("rank 0 has left no address in {place}");
        let mut pause = FIRST_RETRY;
        loop {
            if let Some(notice) = store.read(ticket).await.map_err(failed)? {
                return notice.opened(self.settings);
            }
            time::sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    async fn ask_listener(&mut self, place: Root, name: &str, keeps: bool) -> io::Result<Notice> {
        let listener = DiscoveryListener::new(place, name, self.settings.ports.clone());
        let posted = self.own.as_ref().map(|own| own.for_the_wire(self.settings)).transpose()?;
        if keeps {
            listener.keep(posted.as_ref())?;
            if let Some(own) = &self.own {
                return Ok(own.clone());
            }
        }
        self.state = format!("no rank of this job has answered {listener}");
        let mut pause = FIRST_RETRY;
        loop {
            match listener.visit(posted.as_ref()).await {
                Ok(Some(notice)) => return notice.opened(self.settings),
                Ok(None) => self.state = "rank 0 has not told where it listens".into(),
                Err(cause) => {
                    self.state = format!("no rank of this job has answered {listener} ({cause})");
                }
            }
            time::sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }
}
