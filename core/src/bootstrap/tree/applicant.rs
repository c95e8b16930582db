//! The other ranks' side of forming the job.

use std::{io, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire_base::clock;
use rankwire_transport_api::roster::Roster;
use tokio::time;

use super::{
    Application, Callers, Contact, Line, Refusal, Venue, Verdict,
    followers::{Followers, News, hear_request, no_news_yet},
    timed_out,
};
use crate::bootstrap::request::Request;

const LONGEST_RETRY: Duration = Duration::from_millis(250);

pub(super) async fn apply<V: Venue>(
    timeout: Duration,
    own: Application,
    venue: &V,
    callers: impl Callers<V::Line>,
) -> Result<Roster, String> {
    let news = no_news_yet();
    let mut followers = Followers::new(&news);
    let applying = async {
        note(&news, "rank 0 has not answered".into());
        let (request, mut pause) = (Request::Join(own), Duration::from_millis(1));
        let (root, instance, parent) = loop {
            let mut root = call_root(venue, &news, true).await?;
            let asking = async {
                root.say(&request).await?;
                root.hear().await
            };
            match asking.await {
                Ok(Verdict::Admitted { instance, parent }) => break (root, instance, parent),
                Ok(Verdict::Later) => note(&news, "rank 0 is still in an earlier job".into()),
                Ok(verdict) => return Ok(verdict),
                // That earlier job may just have ended.
                Err(error) => note(&news, format!("rank 0 has not answered ({error})")),
            }
            time::sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        };
        note(&news, "other ranks are still missing".into());
        let waiting = await_verdict(venue, &news, root, instance, parent);
        lead(&mut followers, callers, instance, waiting).await
    };
    match clock::timeout(timeout, applying).await {
        Ok(outcome) => {
            followers.conclude(outcome.unwrap_or_else(Verdict::Refused)).await.into_roster()
        }
        // The followers may have more patience, so they are only hung up on.
        Err(_) => Err(timed_out(timeout, &state(&news))),
    }
}

/// Rank 0 calls the root address too. If another rank 0 listens there, this returns the conflict.
pub(super) async fn find_rival(own: Application, venue: &impl Venue) -> Option<String> {
    if own.on_loopback {
        return None;
    }
    let mut root = call_root(venue, &no_news_yet(), true).await.ok()?;
    root.say(&Request::Join(own)).await.ok()?;
    root.hear::<Verdict>().await.ok()?.into_roster().err()
}

fn note(news: &News, state: String) {
    news.send_replace(Arc::new(Verdict::Waiting(state)));
}

fn state(news: &News) -> String {
    match &**news.borrow() {
        Verdict::Waiting(state) => state.clone(),
        _ => String::new(),
    }
}

fn hung_up(news: &News, error: impl ToString) -> String {
    let (error, state) = (error.to_string(), state(news));
    format!("rank 0 went away before the job had formed ({error}; {state}). Look at its output")
}

/// Rank 0 may start last, so before the `first` contact only a refusal ends the attempts.
async fn call_root<V: Venue>(venue: &V, news: &News, first: bool) -> Result<V::Line, String> {
    let mut pause = Duration::from_millis(1);
    loop {
        match venue.call_root().await {
            Ok(line) => return Ok(line),
            Err(error) if error.is_absence() && !first => return Err(hung_up(news, error)),
            Err(Refusal::Io(error)) if first => {
                note(news, format!("rank 0 has not answered ({error})"))
            }
            Err(Refusal::Io(_)) => {}
            Err(refusal) => return Err(refusal.to_string()),
        }
        time::sleep(pause).await;
        pause = LONGEST_RETRY.min(pause * 2);
    }
}

async fn await_verdict<V: Venue>(
    venue: &V,
    news: &News,
    mut root: V::Line,
    instance: u64,
    parent: Option<Contact>,
) -> Result<Verdict, String> {
    let follow = Request::Follow { instance };
    let moving = async {
        let mut line = venue.call(&parent?).await?;
        line.say(&follow).await.ok()?;
        let first: Verdict = line.hear().await.ok()?;
        Some((line, first))
    };
    let (mut line, first) = tokio::select! {
        biased;
        verdict = listen(&mut root, news) => return verdict.map_err(|error| hung_up(news, error)),
        Some(adopted) = moving => adopted,
    };
    drop(root);
    let Verdict::Waiting(state) = first else { return Ok(first) };
    note(news, state);
    if let Ok(verdict) = listen(&mut line, news).await {
        return Ok(verdict);
    }
    drop(line);
    let mut root = call_root(venue, news, false).await?;
    root.say(&follow).await.map_err(|error| hung_up(news, error))?;
    listen(&mut root, news).await.map_err(|error| hung_up(news, error))
}

/// Passes the reasons for the wait on, and returns the last word.
async fn listen(line: &mut impl Line, news: &News) -> io::Result<Verdict> {
    loop {
        match line.hear().await? {
            Verdict::Waiting(state) => note(news, state),
            verdict => return Ok(verdict),
        }
    }
}

/// Adopts the applicants that are referred to this one, for as long as `waiting` lasts.
async fn lead<L: Line, T>(
    followers: &mut Followers<'_>,
    mut callers: impl Callers<L>,
    instance: u64,
    waiting: impl Future<Output = T>,
) -> T {
    let (mut waiting, mut requests, mut listens) = (pin!(waiting), FuturesUnordered::new(), true);
    loop {
        tokio::select! {
            biased;
            outcome = &mut waiting => return outcome,
            Some(()) = followers.serve() => {}
            // A rank that has the roster already, and wants a link, calls again.
            Some(heard) = requests.next() => {
                if let Some((Request::Follow { instance: theirs }, line, _)) = heard
                    && theirs == instance
                {
                    followers.adopt(line, None);
                }
            }
            Some(caller) = callers.next(), if listens => match caller {
                Ok((line, rank)) => requests.push(hear_request(line, rank)),
                // Those that it cannot take stay with rank 0.
                Err(refusal) => listens = !matches!(refusal, Refusal::Overloaded(_)),
            },
        }
    }
}
