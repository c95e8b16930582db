//! The process's unified address space.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Weak},
};

use crate::{
    allocation::{Allocation, Kind, POISON},
    counters::{Counters, count},
    ipc,
    mapping::Mapping,
    settings::SETTINGS,
    status::{Error, Result, require, violation},
};

const DEVICE_ADDRESSES: usize = 64 << 30;
const ALIGNMENT: u64 = 512;
pub(crate) const PAGE: u64 = 4096;

pub(crate) struct Memory {
    device_addresses: Mapping,
    allocations: BTreeMap<u64, Arc<Allocation>>,
    /// Each process counts from the same number, so an identity means nothing without its process.
    last_buffer_id: u64,
    /// Freed in the order of a stream that has yet to get there. Only pool memory may have their addresses.
    freeing: Vec<Weak<Allocation>>,
}

impl Memory {
    pub fn new() -> Result<Self> {
        // The process number keeps neighbours apart even without address randomisation.
        let slot = std::process::id() as usize % 500;
        let jitter = (RandomState::new().hash_one(()) as usize % (1 << 15)) << 21;
        let hint = (1 << 44) + slot * 2 * DEVICE_ADDRESSES + jitter;
        let device_addresses = Mapping::inaccessible(hint, DEVICE_ADDRESSES)?;
        Ok(Self {
            device_addresses,
            allocations: BTreeMap::new(),
            last_buffer_id: 0,
            freeing: Vec::new(),
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.allocations.values()
    }

    pub fn find(&self, address: u64) -> Option<&Arc<Allocation>> {
        let (_, allocation) = self.allocations.range(..=address).next_back()?;
        allocation.contains(address).then_some(allocation)
    }

    pub fn is_device_address(&self, address: u64) -> bool {
        address.wrapping_sub(self.device_addresses.start as u64) < DEVICE_ADDRESSES as u64
    }

    pub fn free_bytes(&self, context: usize) -> usize {
        let on_device = |allocation: &&Arc<Allocation>| {
            allocation.context == context
                && matches!(allocation.kind, Kind::Plain(_) | Kind::Pool { .. })
        };
        let used = self.all().filter(on_device).map(|allocation| allocation.size).sum();
        SETTINGS.memory_bytes.saturating_sub(used)
    }

    pub fn allocate(&mut self, context: usize, size: usize, kind: Kind) -> Result<Arc<Allocation>> {
        require(size > 0, Error::INVALID_VALUE)?;
        let room = match kind {
            Kind::Plain(_) | Kind::Pool { .. } => self.free_bytes(context),
            _ => DEVICE_ADDRESSES,
        };
        require(size <= room, Error::OUT_OF_MEMORY)?;
        let backing = match &kind {
            Kind::Plain(file) | Kind::Imported(file, _) => Mapping::shared(file, size)?,
            _ => Mapping::private(size)?,
        };
        if !matches!(kind, Kind::Imported(..)) {
            // SAFETY: the mapping is writable and has this size.
            unsafe { (backing.start as *mut u8).write_bytes(POISON, size) };
        }
        let address = match kind {
            Kind::Managed | Kind::Pinned => backing.start as u64,
            _ => self.lowest_free_address(size as u64, matches!(kind, Kind::Pool { .. }))?,
        };
        if let Kind::Plain(file) = &kind
            && SETTINGS.peer_memory
            && (size as u64).is_multiple_of(PAGE)
        {
            self.device_addresses.overlay(address as usize, size, file)?;
        }
        count(|counters| *gauge(counters, &kind) += 1);
        self.last_buffer_id += 1;
        let buffer_id = self.last_buffer_id;
        let allocation = Arc::new(Allocation { address, size, buffer_id, context, kind, backing });
        self.allocations.insert(address, allocation.clone());
        Ok(allocation)
    }

    /// Leaves a gap after each allocation, so that an overrun does not land in the next.
    fn lowest_free_address(&self, size: u64, is_pool: bool) -> Result<u64> {
        let mut address = self.device_addresses.start as u64;
        let alignment = if size.is_multiple_of(PAGE) { PAGE } else { ALIGNMENT };
        let mut taken =
            Vec::from_iter(self.all().filter(|next| !next.is_host_accessible()).cloned());
        taken.extend(self.freeing.iter().filter(|_| !is_pool).filter_map(Weak::upgrade));
        taken.sort_by_key(|next| next.address);
        for next in taken {
            if address + size + ALIGNMENT <= next.address {
                break;
            }
            address = address
                .max((next.address + next.size as u64 + ALIGNMENT).next_multiple_of(alignment));
        }
        require(self.is_device_address(address + size), Error::OUT_OF_MEMORY)?;
        Ok(address)
    }

    /// Gives up the address at once. The caller releases the allocation, now or in stream order.
    pub fn remove(&mut self, address: u64, fits: impl Fn(&Kind) -> bool) -> Arc<Allocation> {
        let Some(allocation) = self.allocations.remove(&address) else {
            violation!("{address:#x} is not the start of a live allocation or mapping")
        };
        if !fits(&allocation.kind) {
            violation!("this is the wrong call to release {allocation}");
        }
        ipc::retire(&allocation);
        self.freeing.retain(|it| it.strong_count() > 0);
        self.freeing.push(Arc::downgrade(&allocation));
        count(|counters| *gauge(counters, &allocation.kind) -= 1);
        allocation
    }
}

fn gauge<'a>(counters: &'a mut Counters, kind: &Kind) -> &'a mut u64 {
    match kind {
        Kind::Imported(..) => &mut counters.open_mappings,
        _ => &mut counters.live_allocations,
    }
}
