//! One call's hold on its stream.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceRange, Resident},
    remote::RemoteKey,
};
use tokio::sync::oneshot;

use super::{
    layout::{END, RUN, stamp},
    shared::Shared,
};
use crate::{
    device::Occupancy,
    driver::failed,
    waiting::{detach, until_in_memory},
};

/// A kernel that has failed says nothing, so the driver is asked this often.
const ASK_EVERY: Duration = Duration::from_millis(50);

/// What the workspaces of one call share.
#[derive(Default)]
pub(super) struct Commands {
    pub posted: u64,
    /// Those for which the kernel has no room yet.
    pub waiting: VecDeque<Waiting>,
    /// How much of the pinned memory is given out.
    pub staged: usize,
}

pub(super) struct Waiting {
    pub out: u64,
    pub len: usize,
    pub folds: bool,
    pub sources: Vec<u64>,
}

/// A call's resident kernel. Dropping it releases the stream, and gives the group's next call its turn.
pub struct Ticket {
    pub(super) shared: Arc<Shared>,
    pub(super) number: u64,
    /// How many blocks follow commands, and how many report the end.
    pub(super) servers: usize,
    pub(super) blocks: usize,
    pub(super) commands: Mutex<Commands>,
    pub(super) earlier: Mutex<Option<oneshot::Receiver<()>>>,
    pub(super) _turn: oneshot::Sender<()>,
    pub(super) _occupancy: Occupancy,
}

impl Ticket {
    /// Ends once the group's earlier calls have. Nothing else may be done with it before.
    pub async fn turn(&self) {
        let earlier = self.earlier.lock().take();
        if let Some(earlier) = earlier {
            let _ = earlier.await;
        }
    }

    pub(super) fn post(&self, step: u64) {
        self.shared.control().posted.fetch_max(stamp(self.number, step), Release);
    }

    /// Whether so many `blocks` have come to `step`.
    pub(super) fn has_reached(&self, blocks: usize, step: u64) -> io::Result<bool> {
        let control = self.shared.control();
        let has_reached = control.progress[..blocks]
            .iter()
            .all(|it| it.load(Acquire) >= stamp(self.number, step));
        // A kernel that was released ends with its work undone.
        let is_released = control.posted.load(Acquire) >= stamp(self.number, END);
        self.shared.check()?;
        if is_released {
            Err(io::Error::other("its stream was released before the call had ended"))
        } else {
            Ok(has_reached)
        }
    }

    /// Polls `is_done`. The driver is called on another thread, since one that waits for this kernel may hold it.
    pub(super) async fn until(
        &self,
        mut is_done: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut asking: Option<(Instant, Arc<AtomicBool>)> = None;
        until_in_memory(|| {
            if is_done()? {
                return Ok(true);
            }
            let (since, is_out) = asking.get_or_insert_with(|| (Instant::now(), Arc::default()));
            if since.elapsed() > ASK_EVERY && !is_out.swap(true, Relaxed) {
                let (shared, is_out) = (self.shared.clone(), is_out.clone());
                *since = Instant::now();
                detach(move || {
                    let ask =
                        |()| shared.last.try_is_complete().map_err(failed("work on the stream"));
                    shared.device.bind().and_then(ask).err().inspect(|error| shared.fail(error));
                    is_out.store(false, Relaxed);
                });
            }
            Ok(false)
        })
        .await
    }

    pub(super) fn has_overflowed(&self) -> bool {
        let words = &self.shared.control().overflows;
        words[self.number as usize % words.len()].load(Acquire) >= self.number
    }
}

impl Resident for Ticket {
    fn ring(&self) -> (DeviceRange, RemoteKey) {
        let ring = self.shared.ring();
        (ring.range, RemoteKey::of_device(ring.address))
    }

    fn is_mapped(&self) -> bool {
        self.shared.mappings.get().is_some()
    }

    fn map(&self, rings: &[DeviceRange]) {
        let shared = &self.shared;
        shared
            .control()
            .rings
            .iter()
            .zip(rings)
            .for_each(|(word, ring)| word.store(ring.address(), Relaxed));
        shared.mappings.get_or_init(|| {
            rings.iter().filter_map(|ring| shared.device.imports.at(ring.address())).collect()
        });
    }

    fn run(&self) -> BoxFuture<'_, io::Result<bool>> {
        self.post(RUN);
        Box::pin(async {
            self.until(|| self.has_reached(self.blocks, END)).await.map(|()| self.has_overflowed())
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.post(END);
    }
}
