//! Devices and their ports.

use std::{
    ffi::CStr,
    io, mem,
    ptr::NonNull,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{checked, created, query_port, sys};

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
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) domain: NonNull<sys::ibv_pd>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// What a port reports of itself.
pub struct PortState {
    pub is_active: bool,
    pub is_ethernet: bool,
    /// Whether even packets within an InfiniBand subnet need a global route header.
    pub needs_routing_header: bool,
    pub lid: u16,
    pub mtu: u32,
    pub largest_message: u32,
    pub gids: usize,
}

impl Device {
    /// Every device by name. Opening one takes a while, so only those that are wanted are opened.
    pub fn all(is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<(String, Option<Opened>)>> {
        let mut count = 0;
        // SAFETY: the count is a valid place to write.
        let list = unsafe { sys::ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the list holds `count` devices with their names, and is freed only afterwards.
        // Those that were opened outlive it.
        unsafe {
            let devices = (0..count as usize).map(|index| {
                let listed = *list.add(index);
                let name = CStr::from_ptr(sys::ibv_get_device_name(listed)).to_string_lossy();
                (name.to_string(), is_wanted(&name).then(|| Self::open(listed, &name)))
            });
            let devices = devices.collect();
            sys::ibv_free_device_list(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `listed` is in a list that has not been freed.
    unsafe fn open(listed: *mut sys::ibv_device, name: &str) -> Opened {
        let mut open = OPEN.lock();
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(|open| open.name == name) {
            return Ok(device);
        }
        // SAFETY: the device is valid, the context is used only if it was opened, and all zeros
        // are valid attributes.
        let device = unsafe {
            // EFA has only datagrams, and iWARP connects only through its own connection manager.
            if (*listed).transport_type != sys::ibv_transport_type::IBV_TRANSPORT_IB {
                let text = "it has no reliable connections of the InfiniBand or RoCE kind";
                return Err(io::Error::new(io::ErrorKind::Unsupported, text));
            }
            let context = created("ibv_open_device", sys::ibv_open_device(listed))?;
            let mut limits: sys::ibv_device_attr = mem::zeroed();
            let domain =
                checked("ibv_query_device", sys::ibv_query_device(context.as_ptr(), &mut limits))
                    .and_then(|()| created("ibv_alloc_pd", sys::ibv_alloc_pd(context.as_ptr())))
                    .inspect_err(|_| _ = sys::ibv_close_device(context.as_ptr()))?;
            Arc::new(Self {
                name: name.to_owned(),
                ports: limits.phys_port_cnt,
                read_depth: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16)
                    as u8,
                most_connections: limits.max_qp as u32,
                context,
                domain,
            })
        };
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    /// Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<PortState> {
        const ETHERNET: u8 = 2;
        const GRH_REQUIRED: u8 = 1;
        // SAFETY: all zeros are valid attributes, and the context is open.
        let port = unsafe {
            let mut port: sys::ibv_port_attr = mem::zeroed();
            checked("ibv_query_port", query_port(self.context.as_ptr(), number, &mut port))?;
            port
        };
        Ok(PortState {
            is_active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            is_ethernet: port.link_layer == ETHERNET,
            needs_routing_header: port.flags & GRH_REQUIRED != 0,
            lid: port.lid,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            largest_message: port.max_msg_sz,
            gids: port.gid_tbl_len as usize,
        })
    }

    /// An entry of a port's address table, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = sys::ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and every value of the union is sixteen bytes.
        let (status, raw) = unsafe {
            (sys::ibv_query_gid(self.context.as_ptr(), port, index.into(), &mut gid), gid.raw)
        };
        (status == 0 && raw[8..] != [0; 8]).then_some(raw)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything that was made on the device kept it alive, and so is gone.
        unsafe {
            sys::ibv_dealloc_pd(self.domain.as_ptr());
            sys::ibv_close_device(self.context.as_ptr());
        }
    }
}
