//! The callers that wait at one rank for the verdict.

use std::{future, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire_base::clock;
use rankwire_transport_api::BoxFuture;
use tokio::{sync::watch, time};

use super::{Line, Verdict};
use crate::bootstrap::{handshake, request::Request};

/// An applicant that has not reached its parent by then is taken to stay.
const TRANSIT_TIME: Duration = Duration::from_secs(1);

/// The latest verdict, which every follower is told.
pub(super) type News = watch::Sender<Arc<Verdict>>;

pub(super) fn no_news_yet() -> News {
    News::new(Arc::new(Verdict::Waiting("other ranks are still missing".into())))
}

pub(super) async fn hear_request<L: Line>(mut line: L, rank: usize) -> Option<(Request, L, usize)> {
    let request = clock::timeout(handshake::TIMEOUT, line.hear()).await.ok()?.ok()?;
    Some((request, line, rank))
}

pub(super) struct Followers<'a> {
    news: &'a News,
    lines: FuturesUnordered<BoxFuture<'static, ()>>,
    /// Each follower that is on its way to a parent holds a clone.
    in_transit: Arc<()>,
}

impl<'a> Followers<'a> {
    pub fn new(news: &'a News) -> Self {
        Self { news, lines: FuturesUnordered::new(), in_transit: Arc::default() }
    }

    /// Tells a caller `first`, and then the news until that is final or the caller hangs up.
    pub fn adopt(&mut self, line: impl Line, first: Option<Verdict>) {
        let is_referred = matches!(first, Some(Verdict::Admitted { parent: Some(_), .. }));
        let in_transit = is_referred.then(|| self.in_transit.clone());
        let settling = async move {
            time::sleep(TRANSIT_TIME).await;
            drop(in_transit);
            future::pending().await
        };
        let informing = inform(line, first, self.news.subscribe());
        self.lines.push(Box::pin(async move {
            tokio::select! {
                biased;
                _ = informing => {}
                () = settling => {}
            }
        }));
    }

    pub fn in_transit(&self) -> usize {
        Arc::strong_count(&self.in_transit) - 1
    }

    /// Serves the followers until one has gone. Cancel safe.
    pub async fn serve(&mut self) -> Option<()> {
        self.lines.next().await
    }

    /// Passes the last word on, and returns it.
    pub async fn conclude(mut self, verdict: Verdict) -> Verdict {
        let verdict = Arc::new(verdict);
        self.news.send_replace(verdict.clone());
        while self.serve().await.is_some() {}
        // With no other holder left, the roster need not be copied.
        self.news.send_replace(Arc::new(Verdict::Waiting(String::new())));
        Arc::unwrap_or_clone(verdict)
    }
}

/// A follower that has died is found out by whoever first needs it.
async fn inform(
    mut line: impl Line,
    first: Option<Verdict>,
    mut news: watch::Receiver<Arc<Verdict>>,
) -> Option<()> {
    if let Some(first) = first {
        clock::timeout(handshake::TIMEOUT, line.say(&first)).await.ok()?.ok()?;
    }
    loop {
        let verdict = news.borrow_and_update().clone();
        clock::timeout(handshake::TIMEOUT, line.say(&*verdict)).await.ok()?.ok()?;
        if !matches!(*verdict, Verdict::Waiting(_)) {
            return Some(());
        }
        tokio::select! {
            biased;
            // A follower says nothing more, so this is its hanging up.
            _ = line.hear::<()>() => return None,
            changed = news.changed() => changed.ok()?,
        }
    }
}
