//! Devices, their ports and their registrations.

use std::{
    ffi::{CStr, c_void},
    io,
    ptr::NonNull,
    sync::{Arc, Weak},
};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::{
    checked,
    handle::Handle,
    sys::{self, Verbs},
};
use crate::nic::{Access, Memory, Registration, fresh_domain};

/// A process opens a device once, so that memory is registered once however many ranks it holds.
static OPEN: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

type Opened = io::Result<Arc<Device>>;

/// An open device with one protection domain.
pub struct Device {
    pub name: String,
    pub ports: u8,
    /// How many reads a connection may have under way, in either direction.
    pub read_depth: u8,
    pub most_connections: u32,
    pub id: usize,
    pub verbs: &'static Verbs,
    // Declared in the order in which they must end.
    pub domain: Handle<c_void>,
    pub context: Handle<sys::Context>,
}

impl Device {
    /// Every device by name. Opening one takes a while, so only those that are wanted are opened.
    pub fn all(is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<(String, Option<Opened>)>> {
        let (verbs, mut count) = (sys::verbs().map_err(|why| io::Error::other(why.clone()))?, 0);
        // SAFETY: the list holds `count` devices with their names, and is freed only afterwards. Those that were
        // opened outlive it.
        unsafe {
            let list = NonNull::new((verbs.get_device_list)(&mut count))
                .ok_or_else(io::Error::last_os_error)?;
            let devices = (0..count as usize).map(|index| {
                let listed = list.add(index).read();
                let name = CStr::from_ptr((verbs.get_device_name)(listed)).to_string_lossy();
                (name.to_string(), is_wanted(&name).then(|| Self::open(verbs, listed, &name)))
            });
            let devices = devices.collect();
            (verbs.free_device_list)(list.as_ptr());
            Ok(devices)
        }
    }

    /// # Safety
    /// `listed` is in a list that has not been freed.
    unsafe fn open(verbs: &'static Verbs, listed: *mut sys::Device, name: &str) -> Opened {
        let mut open = OPEN.lock();
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(|open| open.name == name) {
            return Ok(device);
        }
        // SAFETY: the device is valid, and the context is used only if it was opened.
        let device = unsafe {
            // EFA has only datagrams, and iWARP connects only through its own connection manager.
            if (*listed).transport_type != sys::TRANSPORT_IB {
                let text = "it has no reliable connections of the InfiniBand or RoCE kind";
                return Err(io::Error::new(io::ErrorKind::Unsupported, text));
            }
            let context =
                Handle::new("ibv_open_device", (verbs.open_device)(listed), verbs.close_device)?;
            let mut limits = sys::DeviceAttr::zeroed();
            checked("ibv_query_device", (verbs.query_device)(context.as_ptr(), &mut limits))?;
            let domain =
                Handle::new("ibv_alloc_pd", (verbs.alloc_pd)(context.as_ptr()), verbs.dealloc_pd)?;
            Arc::new(Self {
                name: name.to_owned(),
                ports: limits.phys_port_cnt,
                read_depth: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16)
                    as u8,
                most_connections: limits.max_qp as u32,
                id: fresh_domain(),
                verbs,
                context,
                domain,
            })
        };
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    /// Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<sys::PortAttr> {
        let mut port = sys::PortAttr::zeroed();
        // SAFETY: the context is open.
        checked("ibv_query_port", unsafe {
            (self.verbs.query_port)(self.context.as_ptr(), number, &mut port)
        })
        .map(|()| port)
    }

    /// An entry of a port's address table, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = [0; 2];
        // SAFETY: the context is open.
        let status =
            unsafe { (self.verbs.query_gid)(self.context.as_ptr(), port, index.into(), &mut gid) };
        (status == 0 && gid[1] != 0).then(|| bytemuck::cast(gid))
    }

    /// An entry of a port's table of partition keys, or 0.
    pub fn partition_key(&self, port: u8, index: u16) -> u16 {
        let mut key = 0;
        // SAFETY: the context is open.
        unsafe { (self.verbs.query_pkey)(self.context.as_ptr(), port, index.into(), &mut key) };
        u16::from_be(key)
    }

    /// # Safety
    /// As for [`Nic::register`](crate::nic::Nic::register).
    pub unsafe fn register(
        self: &Arc<Self>,
        memory: Memory<'_>,
        access: Access,
    ) -> io::Result<Registration> {
        let flags = sys::ACCESS_REMOTE_READ
            | match access {
                Access::ReadOnly => 0,
                Access::LocalWrite => sys::ACCESS_LOCAL_WRITE,
                Access::Ring | Access::Window => sys::ACCESS_LOCAL_WRITE | sys::ACCESS_REMOTE_WRITE,
            };
        // A completion still follows its bytes, and only a window is read without one.
        let relaxed =
            if access == Access::Window { flags } else { flags | sys::ACCESS_RELAXED_ORDERING };
        let ((start, len), verbs, domain) = (memory.range(), self.verbs, self.domain.as_ptr());
        // SAFETY: the kernel checks the range, and a region that was created is valid. It is kept with
        // its device, and work that names it after its end fails.
        unsafe {
            let created = |call, region| Handle::new(call, region, verbs.dereg_mr);
            let by_address = || match verbs.reg_mr_iova2 {
                Some(register) => {
                    created("ibv_reg_mr", register(domain, start, len, start, relaxed))
                }
                None => created("ibv_reg_mr", (verbs.reg_mr)(domain, start, len, flags)),
            };
            let region = match memory {
                Memory::Host(..) => by_address()?,
                Memory::Device(block) => {
                    let by_dma_buf = match block.dma_buf.zip(verbs.reg_dmabuf_mr) {
                        Some((descriptor, register)) => created(
                            "ibv_reg_dmabuf_mr",
                            register(domain, 0, len, start, descriptor, relaxed),
                        ),
                        None => Err(io::Error::other("there is no dma-buf")),
                    };
                    by_dma_buf.or_else(|first| by_address().map_err(|second| {
                        let remedy = "Use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia-peermem";
                        io::Error::other(format!("{} cannot reach the GPU's memory ({first}; {second}). {remedy}", self.name))
                    }))?
                }
            };
            Ok(Registration {
                local_key: (*region.as_ptr()).lkey.into(),
                remote_key: (*region.as_ptr()).rkey.into(),
                origin: 0,
                // In the order in which they must end.
                _region: Box::new((region, self.clone())),
            })
        }
    }
}
