//! What a stream does when its work finally runs.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    allocation::{Allocation, Kind},
    context::Context,
    counters::count,
    memory::Memory,
    ptx::Launch,
    settings::SETTINGS,
    status::violation,
};

/// One end of a copy or fill, whose length has been checked.
pub(crate) enum Location {
    Allocated(Arc<Allocation>, usize),
    /// The caller's ordinary memory. The call waits for the work.
    Pageable(usize),
    /// What the caller's ordinary memory held at the call.
    Staged(Vec<u8>),
}

impl Location {
    pub fn resolve(memory: &Memory, address: u64, length: usize) -> Self {
        let Some(allocation) = memory.find(address) else {
            if address == 0 || memory.is_device_address(address) {
                violation!("{address:#x} is in no live allocation");
            }
            return Self::Pageable(address as usize);
        };
        let offset = (address - allocation.address) as usize;
        if length > allocation.size - offset {
            violation!("{length} bytes at offset {offset} overrun {allocation}");
        }
        Self::Allocated(allocation.clone(), offset)
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::Allocated(allocation, _) if !matches!(allocation.kind, Kind::Pinned))
    }

    pub fn is_host_accessible(&self) -> bool {
        !matches!(self, Self::Allocated(allocation, _) if !allocation.is_host_accessible())
    }

    fn bytes(&mut self) -> *mut u8 {
        match self {
            Self::Allocated(allocation, offset) => allocation.bytes().wrapping_add(*offset),
            Self::Pageable(address) => *address as *mut u8,
            Self::Staged(bytes) => bytes.as_mut_ptr(),
        }
    }
}

pub(crate) enum Work {
    /// An event's record, or a wait for one.
    Order,
    Allocate(Weak<Allocation>),
    Free(Arc<Allocation>),
    Copy {
        to: Location,
        from: Location,
        length: usize,
    },
    Fill {
        to: Location,
        byte: u8,
        length: usize,
    },
    Kernel(Launch),
}

impl Work {
    pub fn takes_time(&self) -> bool {
        matches!(self, Self::Copy { .. } | Self::Fill { .. } | Self::Kernel(_))
    }

    /// Runs a kernel as far as it gets. Returns whether the work can end, which `run` then does.
    ///
    /// A kernel that waits learns addresses from memory, so it may reach all that its context can.
    pub fn advance(&mut self, reach: Option<(&Memory, &Context)>) -> bool {
        let Self::Kernel(launch) = self else { return true };
        if !launch.kernel.waits() {
            return launch.pass([].into_iter());
        }
        let Some((memory, context)) = reach else { return false };
        let is_in_reach = |it: &&Arc<Allocation>| match &it.kind {
            Kind::Pool { ready } => it.context == context.ordinal && ready.load(Relaxed),
            Kind::Plain(_) if context.peers.contains(&it.context) => true,
            _ => it.context == context.ordinal || it.is_host_accessible(),
        };
        launch.pass(memory.all().filter(is_in_reach))
    }

    pub fn run(self) {
        match self {
            Self::Order => {}
            Self::Allocate(allocation) => {
                if let Some(allocation) = allocation.upgrade()
                    && let Kind::Pool { ready } = &allocation.kind
                {
                    ready.store(true, Relaxed);
                }
            }
            Self::Free(allocation) => allocation.release(),
            Self::Copy { to, from, length } => copy(to, from, length),
            // SAFETY: the place has this length.
            Self::Fill { mut to, byte, length } => unsafe { to.bytes().write_bytes(byte, length) },
            Self::Kernel(_) => count(|counters| counters.kernel_launches += 1),
        }
    }
}

fn copy(mut to: Location, mut from: Location, length: usize) {
    static COPIES: AtomicU64 = AtomicU64::new(0);
    static DEVICE_COPIES: AtomicU64 = AtomicU64::new(0);
    let is_chosen = |copies: &AtomicU64, chosen: u64| {
        length >= SETTINGS.fault_min_bytes && copies.fetch_add(1, Relaxed) + 1 == chosen
    };
    let direction = (from.is_on_device(), to.is_on_device());
    let kills = is_chosen(&COPIES, SETTINGS.kill_at_copy);
    let flips = direction == (true, true) && is_chosen(&DEVICE_COPIES, SETTINGS.flip_at_copy);
    // SAFETY: both places have this length, which is not zero.
    unsafe {
        let target = to.bytes();
        target.copy_from(from.bytes(), if kills { length / 2 } else { length });
        if kills {
            libc::raise(libc::SIGKILL);
        }
        if flips {
            *target.add(length / 2) ^= 1;
        }
    }
    count(|counters| counters.copies += 1);
    count(|counters| match direction {
        (false, true) => counters.host_to_device_bytes += length as u64,
        (true, false) => counters.device_to_host_bytes += length as u64,
        (true, true) => counters.device_to_device_bytes += length as u64,
        (false, false) => {}
    });
}
