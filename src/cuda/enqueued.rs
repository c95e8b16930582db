//! A group's calls on streams: their kernels, the host's part in each, and their failures.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
};

use parking_lot::Mutex;
use rankwire_base::error::error;
use rankwire_core::group::{Backlog, Group, Unseen};
use rankwire_transport_gpu::{ProgramStream, StreamQueue, Ticket};
use tokio::sync::watch;

use crate::{Error, ErrorKind, Pending, Result, pending::lend};

pub(super) struct Calls {
    /// Held from when a call takes its place in the group's order until its kernel has its own.
    pub queue: Mutex<Queue>,
    outcomes: Arc<Outcomes>,
}

pub(super) struct Queue {
    pub kernels: StreamQueue,
    /// Those that nobody is known to have awaited.
    started: VecDeque<Pending<()>>,
    count: u64,
}

#[derive(Default)]
struct Outcomes {
    /// How many calls have ended. They end in order.
    ended: watch::Sender<u64>,
    /// By stream.
    failures: Mutex<HashMap<Option<usize>, Failures>>,
}

struct Failures {
    /// The first that the program has not been given.
    first: Option<(Error, Unseen)>,
    /// The latest, and the number of its call.
    latest: (Error, u64),
    /// The calls up to this one have been answered for.
    reported: u64,
}

/// Notes how a call has ended, also if it is dropped or its operator panics.
struct Ending {
    outcomes: Arc<Outcomes>,
    backlog: Arc<Backlog>,
    stream: Option<usize>,
    number: u64,
    outcome: Option<Result<()>>,
}

/// How the host's part in a call is driven.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Driven {
    /// The kernel does not wait for it.
    AtLeisure,
    AtOnce,
    /// It runs an operator of the program's.
    Apart,
}

impl Calls {
    /// The group's, which are on the device of the first stream.
    pub fn of(group: &Group, stream: &ProgramStream) -> io::Result<Arc<Self>> {
        let calls = match group.enqueued.get() {
            Some(calls) => calls,
            None => {
                let kernels = StreamQueue::new(stream, Arc::as_ptr(group.engine()).addr())?;
                let queue = Mutex::new(Queue { kernels, started: VecDeque::new(), count: 0 });
                group.enqueued.get_or_init(|| Arc::new(Self { queue, outcomes: Arc::default() }))
            }
        };
        let calls = calls.clone().downcast::<Self>().expect("nothing else is kept there");
        calls.queue.lock().kernels.check(stream)?;
        Ok(calls)
    }

    /// Has `call` run in its turn, and then releases its kernel.
    pub fn start(
        &self,
        queue: &mut Queue,
        (group, stream): (&Arc<Group>, &ProgramStream),
        (ticket, driven): (Arc<Ticket>, Driven),
        call: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        queue.count += 1;
        let (outcomes, backlog) = (self.outcomes.clone(), group.backlog().clone());
        let (stream, number) = (stream.shared_handle(), queue.count);
        let mut ending = Ending { outcomes, backlog, stream, number, outcome: None };
        let (nothing, returned) = lend(());
        let started = Pending::reduce(group, driven != Driven::Apart, 0, returned, async move {
            ticket.turn().await;
            ending.outcome = Some(call.await);
            drop((ending, ticket, nothing));
            Ok(())
        });
        if driven == Driven::AtOnce {
            started.leave();
        }
        let ended = *self.outcomes.ended.borrow();
        while queue.started.len() as u64 >= queue.count - ended
            && queue.started.pop_front().is_some()
        {}
        queue.started.push_back(started);
    }

    /// Waits for the calls so far, and gives the first failure among those on `stream`.
    pub fn finished(&self, stream: Option<usize>) -> impl Future<Output = Result<()>> + Send {
        let Outcomes { ended, failures } = &*self.outcomes;
        let reported = failures.lock().get(&stream).map_or(0, |it| it.reported);
        let (started, count) = {
            let queue = &mut *self.queue.lock();
            (std::mem::take(&mut queue.started), queue.count)
        };
        async move {
            for call in started {
                // Its `Ending` has told of any failure.
                let _ = call.await;
            }
            let _ = ended.subscribe().wait_for(|&ended| ended >= count).await;
            let failures = &mut *failures.lock();
            let Some(failures) = failures.get_mut(&stream).filter(|it| it.latest.1 > reported)
            else {
                return Ok(());
            };
            failures.reported = failures.reported.max(count);
            let Some((first, unseen)) = failures.first.take() else {
                return Err(failures.latest.0.clone());
            };
            unseen.see();
            Err(first)
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        let cut_short = || {
            let message = "a call on a stream was cut short, as by a panic in its operator";
            Err(error(ErrorKind::Cancelled, message))
        };
        if let Err(error) = self.outcome.take().unwrap_or_else(cut_short) {
            let (latest, failures) =
                ((error.clone(), self.number), &mut *self.outcomes.failures.lock());
            let failures = failures.entry(self.stream).or_insert(Failures {
                first: None,
                latest: latest.clone(),
                reported: 0,
            });
            failures.latest = latest;
            failures.first.get_or_insert_with(|| (error.clone(), self.backlog.report_loss(error)));
        }
        self.outcomes.ended.send_modify(|ended| *ended = self.number.max(*ended));
    }
}
