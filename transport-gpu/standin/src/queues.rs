//! Streams, which hold their work back for as long as CUDA's rules allow.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use crate::{
    capture::captures,
    context::Context,
    driver::{Handle, fresh_handle},
    memory::Memory,
    settings::SETTINGS,
    status::{Error, Result, require, violation},
    work::Work,
};

pub(crate) const BETWEEN_PASSES: Duration = Duration::from_micros(100);
/// How many queries in a row say "not ready" before one lets the work run.
const REFUSED_QUERIES: u32 = 3;
/// Past this, the oldest work runs. A stream that nothing waits for would otherwise hoard memory.
const MOST_QUEUED: usize = 1024;

/// The point in a stream after its first `position` pieces of work.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    stream: Handle,
    position: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamKind {
    /// Waits for every other stream of its context but the non-blocking ones, and they for it.
    Legacy,
    /// The default stream of the thread with this handle.
    PerThread(Handle),
    Blocking,
    NonBlocking,
}

struct Queued {
    work: Work,
    after: Vec<Mark>,
    not_before: Option<Instant>,
    refused_queries: u32,
}

struct Stream {
    context: usize,
    kind: StreamKind,
    done: u64,
    queue: VecDeque<Queued>,
}

#[derive(Default)]
pub(crate) struct Queues {
    streams: BTreeMap<Handle, Stream>,
}

impl Queues {
    pub fn create(&mut self, context: usize, kind: StreamKind) -> Handle {
        let handle = fresh_handle();
        self.streams.insert(handle, Stream { context, kind, done: 0, queue: VecDeque::new() });
        handle
    }

    pub fn default_stream(&mut self, context: usize, kind: StreamKind) -> Handle {
        let found = self.of(context).find(|handle| self.streams[handle].kind == kind);
        found.unwrap_or_else(|| self.create(context, kind))
    }

    pub fn of(&self, context: usize) -> impl Iterator<Item = Handle> {
        let streams = self.streams.iter().filter(move |(_, stream)| stream.context == context);
        streams.map(|(&handle, _)| handle)
    }

    pub fn context(&self, stream: Handle) -> usize {
        let found = self.streams.get(&stream);
        found.unwrap_or_else(|| violation!("{stream:#x} is not a live stream")).context
    }

    pub fn kind(&self, stream: Handle) -> StreamKind {
        self.streams[&stream].kind
    }

    /// Its work still runs, as on a device.
    pub fn destroy(&mut self, stream: Handle) {
        if self.run_now(self.end(stream)) {
            self.streams.remove(&stream);
        }
    }

    pub fn end(&self, stream: Handle) -> Mark {
        let Stream { done, queue, .. } = &self.streams[&stream];
        Mark { stream, position: done + queue.len() as u64 }
    }

    pub fn push(&mut self, handle: Handle, work: Work, after: Option<Mark>) -> Mark {
        let stream = &self.streams[&handle];
        let is_implied = |other: &Handle| {
            let kinds = [stream.kind, self.streams[other].kind];
            *other != handle
                && kinds.contains(&StreamKind::Legacy)
                && !kinds.contains(&StreamKind::NonBlocking)
        };
        let implied = self.of(stream.context).filter(is_implied).map(|other| self.end(other));
        let after: Vec<_> = implied.chain(after).collect();
        if captures().iter().any(|it| it.stream == handle || is_implied(&it.stream)) {
            violation!("the work would be captured");
        }
        if stream.queue.len() >= MOST_QUEUED {
            self.run_now(Mark { stream: handle, position: stream.done + 1 });
        }
        let not_before = work.takes_time().then(|| Instant::now() + SETTINGS.delay);
        let queue = &mut self.streams.get_mut(&handle).expect("it was there above").queue;
        queue.push_back(Queued { work, after, not_before, refused_queries: 0 });
        self.end(handle)
    }

    pub fn admit_query(&mut self, mark: Mark) -> Result {
        if let Some(stream) = self.streams.get_mut(&mark.stream)
            && mark.position > stream.done
        {
            let last = &mut stream.queue[(mark.position - stream.done - 1) as usize];
            last.refused_queries = last.refused_queries.saturating_add(1);
            require(last.refused_queries > REFUSED_QUERIES, Error::NOT_READY)?;
        }
        Ok(())
    }

    /// Runs the work before `mark`, or says when the next piece of it will be ready.
    pub fn run(
        &mut self,
        mark: Mark,
        now: Instant,
        reach: Option<(&Memory, &[Context])>,
    ) -> std::result::Result<(), Instant> {
        while let Some(stream) = self.streams.get_mut(&mark.stream)
            && stream.done < mark.position
        {
            let next = &mut stream.queue[0];
            if let Some(&earlier) = next.after.last() {
                self.run(earlier, now, reach)?;
                self.streams.get_mut(&mark.stream).and_then(|stream| stream.queue[0].after.pop());
            } else if let Some(time) = next.not_before.filter(|&time| time > now) {
                return Err(time);
            } else if !next
                .work
                .advance(reach.map(|(memory, contexts)| (memory, &contexts[stream.context])))
            {
                return Err(now + BETWEEN_PASSES);
            } else {
                stream.done += 1;
                stream.queue.pop_front().expect("it was there above").work.run();
            }
        }
        Ok(())
    }

    /// Returns false if a kernel that waits is in the way.
    fn run_now(&mut self, mark: Mark) -> bool {
        self.run(mark, Instant::now() + SETTINGS.delay, None).is_ok()
    }
}
