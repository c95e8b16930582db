//! Asking libfabric what it has.

use std::{ffi::CString, io, net::IpAddr, ptr};

use super::{
    checked,
    sys::{self, Library},
};

/// One way to use one NIC.
pub struct Info {
    pub raw: Owned,
    pub provider: String,
    pub fabric: String,
    pub domain: String,
    pub ip: Option<IpAddr>,
    pub pci_address: Option<String>,
    pub megabits: Option<u32>,
    pub is_down: bool,
    pub reaches_devices: bool,
    pub mr_mode: i32,
    pub key_bytes: usize,
    pub av_type: u32,
    pub limits: Limits,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The longest message or RMA, and the longest message that needs no completion.
    pub message: usize,
    pub inject: usize,
    /// How many receives it takes.
    pub receives: usize,
}

/// A list that the library has allocated.
pub struct Owned(pub *mut sys::Info, pub &'static Library);

// SAFETY: it belongs to no thread, and is not changed once it is shared.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// `info` is valid, or null for an empty one.
    pub unsafe fn copy(library: &'static Library, info: *const sys::Info) -> io::Result<Self> {
        // SAFETY: the caller vouches for it.
        let copy = unsafe { (library.dupinfo)(info) };
        if copy.is_null() {
            Err(io::ErrorKind::OutOfMemory.into())
        } else {
            Ok(Self(copy, library))
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the list is this one's own.
        unsafe { (self.1.freeinfo)(self.0) }
    }
}

/// What `provider` offers, the best first. Every mode that this transport can obey is allowed.
pub fn ask(library: &'static Library, provider: &str, with_devices: bool) -> io::Result<Vec<Info>> {
    let name = CString::new(provider)?;
    // SAFETY: the library makes the hints with all their parts, and frees the name with them. The entries of its
    // answer are valid until that is freed.
    unsafe {
        let (hints, mut first) = (Owned::copy(library, ptr::null())?, ptr::null_mut());
        let wanted = &mut *hints.0;
        wanted.caps = sys::MSG | sys::RMA | if with_devices { sys::HMEM } else { 0 };
        wanted.caps |=
            sys::SEND | sys::RECV | sys::READ | sys::WRITE | sys::REMOTE_READ | sys::REMOTE_WRITE;
        wanted.mode = sys::CONTEXT | sys::CONTEXT2;
        (*wanted.ep_attr).r#type = sys::EP_RDM;
        (*wanted.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        let domain = &mut *wanted.domain_attr;
        (domain.threading, domain.resource_mgmt) = (sys::THREAD_SAFE, sys::RM_ENABLED);
        domain.mr_mode = sys::MR_LOCAL
            | sys::MR_VIRT_ADDR
            | sys::MR_ALLOCATED
            | sys::MR_PROV_KEY
            | sys::MR_ENDPOINT
            | sys::MR_HMEM;
        checked(
            "fi_getinfo",
            (library.getinfo)(library.version.min(sys::NEWEST), 0, 0, 0, hints.0, &mut first),
        )?;
        let list = Owned(first, library);
        let entries = std::iter::successors(list.0.as_ref(), |entry| entry.next.as_ref());
        entries.map(|entry| Owned::copy(library, entry).map(Info::of)).collect()
    }
}

impl Info {
    fn of(raw: Owned) -> Self {
        // SAFETY: an answer has all its attributes. Its NIC and its address may be missing, and the format says what
        // the address is.
        unsafe {
            let info = &*raw.0;
            let (domain, fabric, nic) = (&*info.domain_attr, &*info.fabric_attr, info.nic.as_ref());
            let bus = nic
                .and_then(|nic| nic.bus_attr.as_ref())
                .filter(|bus| bus.bus_type == sys::BUS_PCI);
            let link = nic.and_then(|nic| nic.link_attr.as_ref());
            let ip = match info.addr_format {
                _ if info.src_addr.is_null() => None,
                sys::SOCKADDR_IN => Some(
                    (*info.src_addr.cast::<libc::sockaddr_in>())
                        .sin_addr
                        .s_addr
                        .to_ne_bytes()
                        .into(),
                ),
                sys::SOCKADDR_IN6 => {
                    Some((*info.src_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
                }
                _ => None,
            };
            Self {
                provider: sys::text(fabric.prov_name),
                fabric: sys::text(fabric.name),
                domain: sys::text(domain.name),
                ip,
                pci_address: bus.map(|it| {
                    format!(
                        "{:04x}:{:02x}:{:02x}.{:x}",
                        it.domain_id, it.bus_id, it.device_id, it.function_id
                    )
                }),
                megabits: link.map(|link| (link.speed / 1_000_000) as u32).filter(|&rate| rate > 0),
                is_down: link.is_some_and(|link| link.state == sys::LINK_DOWN),
                reaches_devices: info.caps & sys::HMEM != 0,
                mr_mode: domain.mr_mode,
                key_bytes: domain.mr_key_size,
                av_type: domain.av_type,
                limits: Limits {
                    message: (*info.ep_attr).max_msg_size,
                    inject: (*info.tx_attr).inject_size,

                    receives: (*info.rx_attr).size,
                },
                raw,
            }
        }
    }
}
