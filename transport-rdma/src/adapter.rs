//! A NIC that this rank uses, and the memory that it has registered.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;
use rankwire_transport_api::{device::DeviceBlock, remote::WindowMemory};

use crate::{
    nic::{Access, Memory, Nic, Registration},
    pool::Pool,
};

pub struct Adapter {
    // Declared in the order in which they must end.
    /// By address, since a device's blocks are never freed. An error is not tried again.
    blocks: Mutex<HashMap<u64, Result<Arc<Registration>, String>>>,
    windows: Mutex<Vec<Weak<WindowRegistration>>>,
    pub pool: Registration,
    pub nic: Box<dyn Nic>,
    pub chunks: Arc<Pool>,
}

/// A window's memory as one NIC knows it. All links on that NIC share it.
pub struct WindowRegistration {
    // Declared before the memory, so that access is revoked first.
    /// Holds `None` if it could not be registered.
    pub registration: OnceLock<Option<Registration>>,
    memory: Arc<dyn WindowMemory>,
}

impl Adapter {
    pub fn new(nic: Box<dyn Nic>, chunks: Arc<Pool>) -> io::Result<Self> {
        // SAFETY: pages are reached only through raw pointers.
        let pool = unsafe { nic.register(Memory::of(&chunks.pages), Access::LocalWrite) }?;
        Ok(Self { blocks: Mutex::default(), windows: Mutex::default(), pool, nic, chunks })
    }

    /// The entry for `memory`, which need not be registered yet.
    pub fn window(&self, memory: &Arc<dyn WindowMemory>) -> Arc<WindowRegistration> {
        let mut windows = self.windows.lock();
        windows.retain(|window| window.strong_count() > 0);
        let known = windows
            .iter()
            .filter_map(Weak::upgrade)
            .find(|known| Arc::ptr_eq(&known.memory, memory));
        known.unwrap_or_else(|| {
            let window = Arc::new(WindowRegistration {
                registration: OnceLock::new(),
                memory: memory.clone(),
            });
            windows.push(Arc::downgrade(&window));
            window
        })
    }

    pub fn register_window(&self, window: &WindowRegistration) -> io::Result<Registration> {
        let memory =
            Memory::Host(window.memory.start().expose_provenance() as u64, window.memory.size());
        // SAFETY: a window's owner expects writes, and its entry keeps the memory.
        unsafe { self.nic.register(memory, Access::Window) }
    }

    pub fn register_block(&self, block: &DeviceBlock) -> io::Result<Arc<Registration>> {
        let known = self.blocks.lock().get(&block.range.address()).cloned();
        let registered = known.unwrap_or_else(|| {
            // SAFETY: it is the library's own, and only this rank's own reads write it.
            let outcome = unsafe { self.nic.register(Memory::Device(block), Access::LocalWrite) };
            let outcome = outcome.map(Arc::new).map_err(|error| error.to_string());
            self.blocks.lock().entry(block.range.address()).or_insert(outcome).clone()
        });
        registered.map_err(io::Error::other)
    }
}
