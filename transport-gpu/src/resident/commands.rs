//! A workspace's copies and reductions, as commands to the call's resident kernel.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rankwire_transport_api::{
    BoxFuture,
    device::{
        DeviceBuffer, DeviceRange, DeviceStream, Fold, MOST_RANKS_SCHEDULED, PackedLayout, Packer,
        Workspace,
    },
};

use super::{
    layout::{COMMANDS, RUN},
    ticket::{Ticket, Waiting},
};
use crate::{executor::Executor, workspace::CudaWorkspace};

/// A call into the driver that takes longer may be waiting for the kernel. The call then does without it.
const PATIENCE: Duration = Duration::from_secs(1);

/// A program's buffer that only the call's resident kernel touches.
pub struct EnqueuedBuffer {
    pub(super) range: DeviceRange,
    pub(super) ticket: Arc<Ticket>,
}

impl DeviceBuffer for EnqueuedBuffer {
    fn range(&self) -> DeviceRange {
        self.range
    }

    fn lease(&self) -> BoxFuture<'_, io::Result<Box<dyn Workspace>>> {
        Box::pin(async {
            // The kernels before it have then ended, and use neither commands nor pinned memory.
            self.ticket.until(|| self.ticket.has_reached(self.ticket.servers, 0)).await?;
            Ok(Box::new(CudaWorkspace::new(self.ticket.shared.device, Served(self.ticket.clone())))
                as _)
        })
    }

    fn packer(&self, _: &PackedLayout) -> io::Result<Box<dyn Packer>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

struct Served(Arc<Ticket>);

impl Served {
    /// Posts what there is room for. Returns whether all is done.
    fn advance(&self) -> io::Result<bool> {
        let (ticket, commands) = (&self.0, &mut *self.0.commands.lock());
        while !commands.waiting.is_empty()
            && ticket.has_reached(
                ticket.servers,
                (commands.posted + 1).saturating_sub(COMMANDS as u64),
            )?
            && let Some(Waiting { out, len, folds, sources }) = commands.waiting.pop_front()
        {
            commands.posted += 1;
            if commands.posted >= RUN {
                return Err(io::Error::other(
                    "the call takes too many steps. Cut its buffers into shorter ones",
                ));
            }
            let command = &ticket.shared.control().commands[commands.posted as usize % COMMANDS];
            let words = [&command.out, &command.len, &command.folds, &command.count]
                .into_iter()
                .chain(&command.sources);
            let values =
                [out, len as u64, folds.into(), sources.len() as u64].into_iter().chain(sources);
            words.zip(values).for_each(|(word, value)| word.store(value, Relaxed));
            ticket.post(commands.posted);
        }
        Ok(ticket.has_reached(ticket.servers, commands.posted)? && commands.waiting.is_empty())
    }

    fn push(&self, command: Waiting) -> io::Result<()> {
        self.0.commands.lock().waiting.extend((command.len > 0).then_some(command));
        self.advance().map(drop)
    }
}

impl Executor for Served {
    const PATIENCE: Option<Duration> = Some(PATIENCE);
    const MOST_SOURCES: usize = MOST_RANKS_SCHEDULED;

    async fn adopt(&mut self, _: &dyn DeviceBuffer) -> io::Result<()> {
        Ok(())
    }

    /// The kernel was chosen when it was enqueued.
    async fn choose_kernel(&mut self, _: &'static str, _: &'static str) -> io::Result<()> {
        Ok(())
    }

    async fn reserve_pinned(&mut self, len: usize) -> io::Result<usize> {
        let (all, commands) = (self.0.shared.staging(), &mut *self.0.commands.lock());
        let start = all.start + commands.staged;
        if len > all.end - start {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "its elements are too large for a call on a stream. Await the call instead",
            ));
        }
        commands.staged += len.next_multiple_of(256);
        Ok(start)
    }

    unsafe fn copy(&mut self, _: DeviceStream, to: u64, from: u64, len: usize) -> io::Result<()> {
        self.push(Waiting { out: to, len, folds: false, sources: vec![from] })
    }

    unsafe fn fold(&mut self, fold: Fold<'_>) -> io::Result<()> {
        assert!(
            fold.resumes == 0
                && fold.finishes
                && fold.sources.iter().all(|it| it.len() == fold.out.len())
        );
        let sources = fold.sources.iter().map(|source| source.address()).collect();
        self.push(Waiting { out: fold.out.address(), len: fold.out.len(), folds: true, sources })
    }

    fn has_overflowed(&self) -> bool {
        self.0.has_overflowed()
    }

    fn submit(&mut self) -> io::Result<()> {
        Ok(())
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.0.until(|| self.advance()).await
    }

    fn drain(&mut self) -> bool {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.advance() {
                Ok(false) if Instant::now() < deadline => thread::yield_now(),
                outcome => return outcome.unwrap_or(false),
            }
        }
    }
}
