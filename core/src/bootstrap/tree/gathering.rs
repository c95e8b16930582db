//! Rank 0's side of forming the job.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rankwire_base::{clock, log};
use rankwire_transport_api::roster::Roster;
use tokio::time::{self, Instant};

use super::{
    Application, Callers, Line, MOST_IN_TRANSIT, Refusal, Verdict,
    followers::{Followers, News, hear_request, no_news_yet},
    register::Register,
    timed_out,
};
use crate::bootstrap::request::Request;

/// After a conflict, rank 0 stays this long to tell the ranks that are just starting.
const LINGER: Duration = Duration::from_millis(500);
/// How often the applicants' wait is renewed with who is still missing.
const REPORT_EVERY: Duration = Duration::from_millis(200);
/// A launcher other than ours does not tell if a rank has ended before `init`.
const WARN_AFTER: Duration = Duration::from_secs(20);
const OVERLOAD_PAUSE: Duration = Duration::from_millis(10);

struct Gathering<'a> {
    register: Register,
    news: &'a News,
    followers: Followers<'a>,
    /// After a conflict, when to end.
    ends_at: Option<Instant>,
    /// What ends the job. Strangers and other jobs' ranks never do.
    conflict: Option<String>,
    /// Why the last caller that looked like a rank was not let in.
    turned_away: Option<String>,
}

pub(super) async fn gather<L: Line>(
    timeout: Duration,
    own: Application,
    mut callers: impl Callers<L>,
) -> Result<Roster, String> {
    let news = no_news_yet();
    let mut gathering = Gathering {
        register: Register::new(own).map_err(|error| error.to_string())?,
        news: &news,
        followers: Followers::new(&news),
        ends_at: None,
        conflict: None,
        turned_away: None,
    };
    let mut requests = FuturesUnordered::new();
    let mut reports = time::interval_at(Instant::now() + REPORT_EVERY, REPORT_EVERY);
    let (mut pause, mut warn_at) = (None, Some(Instant::now() + WARN_AFTER));
    let mut expiry = pin!(clock::sleep(timeout));
    let verdict = loop {
        if gathering.conflict.is_none() && gathering.register.is_complete() {
            break Verdict::Welcome(gathering.register.roster());
        }
        let has_room = gathering.followers.in_transit() + requests.len() < MOST_IN_TRANSIT;
        tokio::select! {
            biased;
            () = &mut expiry, if gathering.ends_at.is_none() => {
                break Verdict::Refused(timed_out(timeout, &gathering.state()));
            }
            () = time::sleep_until(gathering.ends_at.unwrap_or_else(Instant::now)), if gathering.ends_at.is_some() => {
                break Verdict::Refused(gathering.conflict.clone().unwrap_or_default());
            }
            _ = reports.tick() => {
                gathering.report();
                if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                    log!(WARN, "after {WARN_AFTER:?}, rank 0 still waits for the job to form: {}", gathering.state());
                }
            }
            Some(()) = gathering.followers.serve() => {}
            Some(heard) = requests.next() => if let Some((request, line, rank)) = heard {
                gathering.on_request(request, line, rank);
            },
            () = time::sleep_until(pause.unwrap_or_else(Instant::now)), if pause.is_some() => pause = None,
            Some(caller) = callers.next(), if has_room && pause.is_none() => match caller {
                Ok((line, rank)) => requests.push(hear_request(line, rank)),
                Err(Refusal::Overloaded(reason)) => {
                    gathering.turned_away = Some(reason);
                    pause = Some(Instant::now() + OVERLOAD_PAUSE);
                }
                Err(Refusal::Io(_) | Refusal::NotRankwire) => {}
                Err(conflict @ (Refusal::Version(_) | Refusal::Encryption(..))) => gathering.refuse(format!("on rank 0, {conflict}")),
                Err(foreign) => gathering.on_foreigner(foreign.to_string()),
            },
        }
    };
    gathering.followers.conclude(verdict).await.into_roster()
}

impl Gathering<'_> {
    fn on_request(&mut self, request: Request, line: impl Line, rank: usize) {
        let instance = self.register.instance;
        match request {
            Request::Join(application) if self.register.is_own(rank, &application) => {}
            Request::Join(application) => {
                let parent = self.register.admit(rank, application).unwrap_or_else(|conflict| {
                    self.refuse(conflict);
                    None
                });
                let admitted = Verdict::Admitted { instance, parent };
                self.followers.adopt(line, self.conflict.is_none().then_some(admitted));
            }
            Request::Follow { instance: theirs } if theirs == instance => {
                self.followers.adopt(line, None);
            }
            Request::Link { instance: theirs, .. } | Request::Control { instance: theirs, .. }
                if theirs != instance =>
            {
                self.followers.adopt(line, Some(Verdict::OtherJob));
            }
            _ => {}
        }
    }

    fn on_foreigner(&mut self, reason: String) {
        if self.turned_away.is_none() {
            log!(WARN, "rank 0 turned a caller away, and goes on waiting: {reason}");
        }
        self.turned_away = Some(reason);
    }

    fn refuse(&mut self, conflict: String) {
        if self.conflict.is_none() {
            self.news.send_replace(Arc::new(Verdict::Refused(conflict.clone())));
            (self.conflict, self.ends_at) = (Some(conflict), Some(Instant::now() + LINGER));
        }
    }

    fn report(&self) {
        let state = self.state();
        let is_news = matches!(&**self.news.borrow(), Verdict::Waiting(told) if *told != state);
        if is_news {
            self.news.send_replace(Arc::new(Verdict::Waiting(state)));
        }
    }

    fn state(&self) -> String {
        let missing = self.register.missing();
        match &self.turned_away {
            Some(reason) => format!("{missing} (a caller was turned away: {reason})"),
            None => missing,
        }
    }
}
