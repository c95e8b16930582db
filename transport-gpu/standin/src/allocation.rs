//! One allocation of any kind.

use std::{
    fmt,
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{ipc, mapping::Mapping, status::violation};

/// The byte that fills fresh memory.
pub const POISON: u8 = 0xa5;

pub(crate) enum Kind {
    /// From `cuMemAlloc`. Only this kind can be exported.
    Plain(File),
    Pool {
        /// Whether its stream has come to the allocation.
        ready: AtomicBool,
    },
    Managed,
    Pinned,
    Imported(File, ipc::Handle),
}

/// Queued work holds a reference to each allocation that it uses.
pub(crate) struct Allocation {
    /// The address that the program sees.
    pub address: u64,
    pub size: usize,
    pub buffer_id: u64,
    /// The ordinal of the context that allocated or opened it.
    pub context: usize,
    pub kind: Kind,
    pub backing: Mapping,
}

impl Allocation {
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.size as u64
    }

    pub fn is_host_accessible(&self) -> bool {
        matches!(self.kind, Kind::Managed | Kind::Pinned)
    }

    /// Where the bytes really are, for work that runs now.
    pub fn bytes(&self) -> *mut u8 {
        match &self.kind {
            Kind::Pool { ready } if !ready.load(Relaxed) => {
                violation!("work on {self} is not ordered after its allocation")
            }
            Kind::Imported(file, handle) if ipc::is_freed(file, handle.size) => {
                violation!("{self} is a stale mapping: its exporter has freed the memory")
            }
            _ => self.backing.start as *mut u8,
        }
    }

    pub fn release(self: Arc<Self>) {
        if Arc::strong_count(&self) > 1 {
            violation!("{self} is released while queued work still uses it");
        }
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            Kind::Plain(_) => "device",
            Kind::Pool { .. } => "pool",
            Kind::Managed => "managed",
            Kind::Pinned => "pinned",
            Kind::Imported(..) => "imported",
        };
        write!(formatter, "the {kind} memory of {} bytes at {:#x}", self.size, self.address)
    }
}
