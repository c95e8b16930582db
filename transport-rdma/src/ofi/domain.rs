//! The objects that a rank opens on a NIC, and its registrations.

use std::{
    io,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::{
    checked,
    info::{Info, Owned},
    sys::{self, Opaque},
};
use crate::nic::{Access, Memory, Registration};

/// No more operations than this are ever under way, since EFA does not guard the queue from overrun.
pub const COMPLETIONS: usize = 4096;

/// Shared by the threads that are closing something, so that the process's exit can wait for them.
pub static CLOSING: parking_lot::RwLock<()> = parking_lot::RwLock::new(());

/// One of libfabric's objects, until it is closed.
pub struct Object<T>(NonNull<T>, AtomicBool);

// SAFETY: the provider was asked to be thread safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    fn open(call: &str, open: impl FnOnce(&mut *mut T) -> i32) -> io::Result<Self> {
        let mut object = ptr::null_mut();
        checked(call, open(&mut object))?;
        Ok(Self(
            NonNull::new(object).ok_or_else(|| io::Error::other(format!("{call} gave nothing")))?,
            false.into(),
        ))
    }

    #[inline]
    pub fn fid(&self) -> Opaque {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// It has not been closed.
    #[inline]
    pub unsafe fn get(&self) -> &T {
        // SAFETY: the caller vouches for it, and the fields that are declared do not change while it is in use.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// It has not been closed.
    pub unsafe fn ops(&self) -> &sys::Ops {
        // SAFETY: every object starts with a `Fid`.
        unsafe { self.0.cast::<sys::Fid>().as_ref().ops }
    }

    /// Returns whether it is closed. That is refused while others depend on it.
    ///
    /// # Safety
    /// Nobody uses it meanwhile, or after it has been closed.
    pub unsafe fn close(&self) -> bool {
        let _closing = CLOSING.read_recursive();
        // SAFETY: it is still open.
        let is_closed = self.1.load(Relaxed) || unsafe { (self.ops().close)(self.fid()) } == 0;
        self.1.store(is_closed, Relaxed);
        is_closed
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.close() };
    }
}

/// Registrations keep it alive, and may outlast its endpoint.
pub struct Domain {
    // Declared in the order in which they must end.
    pub endpoint: Object<sys::FidEp>,
    /// What operations still used when the endpoint could not be closed yet.
    pub in_use: Mutex<Option<Box<dyn Send>>>,
    pub completions: Object<sys::FidCq>,
    pub addresses: Object<sys::FidAv>,
    domain: Object<sys::FidDomain>,
    pub fabric: Object<sys::FidFabric>,
    _request: Owned,
    pub info: Arc<Info>,
    pub has_wait_object: bool,
    /// Whether it reaches a GPU's memory with no call to CUDA, which could wait for a kernel that waits for it.
    reaches_devices: bool,
}

impl Domain {
    pub fn open(info: Arc<Info>) -> io::Result<Self> {
        // SAFETY: each object is used only once it has been opened, and each call is given what its manual asks for.
        unsafe {
            // A provider may change what it is given.
            let request = Owned::copy(info.raw.1, info.raw.0)?;
            let fabric = Object::open("fi_fabric", |it| {
                (request.1.fabric)((*request.0).fabric_attr, it, 0)
            })?;
            let domain = Object::open("fi_domain", |it| {
                (fabric.get().ops.domain)(fabric.fid(), request.0, it, 0)
            })?;
            let (ops, mut table) = (domain.get().ops, sys::AvAttr::zeroed());
            table.r#type = info.av_type;
            let addresses =
                Object::open("fi_av_open", |it| (ops.av_open)(domain.fid(), &mut table, it, 0))?;
            let open_queue = |wait_obj| {
                let mut queue = sys::CqAttr::zeroed();
                (queue.size, queue.format, queue.wait_obj) =
                    (COMPLETIONS, sys::CQ_FORMAT_MSG, wait_obj);
                Object::open("fi_cq_open", |it| (ops.cq_open)(domain.fid(), &mut queue, it, 0))
            };
            let waitable = open_queue(sys::WAIT_FD);
            let (has_wait_object, completions) =
                (waitable.is_ok(), waitable.or_else(|_| open_queue(sys::WAIT_NONE))?);

            let endpoint =
                Object::open("fi_endpoint", |it| (ops.endpoint)(domain.fid(), request.0, it, 0))?;
            let set = |option, value: *const (), len| {
                let status = (endpoint.get().ops.setopt)(
                    endpoint.fid(),
                    sys::OPT_ENDPOINT,
                    option,
                    value.cast(),
                    len,
                );
                // A provider that does not know the option has no such choice to make.
                [0, libc::ENOPROTOOPT, libc::ENOSYS].contains(&-status)
            };
            let reaches_devices = info.reaches_devices
                && set(sys::OPT_HMEM_P2P, ptr::from_ref(&sys::HMEM_P2P_REQUIRED).cast(), 4)
                && (request.1.version < sys::NEWEST
                    || set(sys::OPT_CUDA_API_PERMITTED, ptr::from_ref(&false).cast(), 1));
            let (ops, fid) = (endpoint.ops(), endpoint.fid());
            checked("fi_ep_bind", (ops.bind)(fid, addresses.fid(), 0))?;
            checked("fi_ep_bind", (ops.bind)(fid, completions.fid(), sys::SEND | sys::RECV))?;
            checked("fi_enable", (ops.control)(fid, sys::ENABLE, ptr::null_mut()))?;
            Ok(Self {
                endpoint,
                in_use: Mutex::default(),
                completions,
                addresses,
                domain,
                fabric,
                _request: request,
                info,
                has_wait_object,
                reaches_devices,
            })
        }
    }

    /// # Safety
    /// As for [`Nic::register`](crate::nic::Nic::register), and the endpoint is open.
    pub unsafe fn register(
        self: &Arc<Self>,
        memory: Memory<'_>,
        access: u64,
    ) -> io::Result<Registration> {
        let ((start, len), mut wanted, mode) =
            (memory.range(), sys::MrAttr::zeroed(), self.info.mr_mode);
        let range = libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(start as usize),
            iov_len: len,
        };
        (wanted.mr_iov, wanted.iov_count, wanted.access) = (&range, 1, access);
        if let Memory::Device(block) = memory {
            let ("cuda", number, true) = (block.device.0, block.device.1, self.reaches_devices)
            else {
                let Info { provider, .. } = &*self.info;
                let remedy =
                    "Use a libfabric that was built with CUDA, on a host with GPUDirect RDMA";
                return Err(io::Error::other(format!(
                    "{provider} does not reach the GPU's memory directly. {remedy}"
                )));
            };
            (wanted.iface, wanted.device) = (sys::HMEM_CUDA, number as i32);
        }
        // SAFETY: the attributes are valid during the call, and a region that was opened is valid.
        unsafe {
            let mut attempt = || {
                // Whoever reaches the endpoint and guesses a key has the memory.
                wanted.requested_key = getrandom::u64().map_err(io::Error::other)?
                    >> (64 - 8 * self.info.key_bytes.clamp(1, 8));
                Object::open("fi_mr_regattr", |it| {
                    (self.domain.get().mr.regattr)(self.domain.fid(), &wanted, 0, it)
                })
            };
            // A short key may be taken already.
            let region = attempt().or_else(|error| {
                if mode & sys::MR_PROV_KEY == 0 { attempt() } else { Err(error) }
            })?;
            if mode & sys::MR_ENDPOINT != 0 {
                checked("fi_mr_bind", (region.ops().bind)(region.fid(), self.endpoint.fid(), 0))?;
                checked(
                    "fi_mr_enable",
                    (region.ops().control)(region.fid(), sys::ENABLE, ptr::null_mut()),
                )?;
            }
            Ok(Registration {
                local_key: region.get().mem_desc.expose_provenance() as u64,
                remote_key: region.get().key,
                origin: if mode & sys::MR_VIRT_ADDR == 0 { start } else { 0 },
                // In the order in which they must end.
                _region: Box::new((region, self.clone())),
            })
        }
    }
}

/// What a region must allow. The rings are only copied to and from, but a rail is proved by reading them.
pub fn permissions(access: Access) -> u64 {
    sys::REMOTE_READ
        | match access {
            Access::ReadOnly | Access::Ring => 0,
            Access::LocalWrite => sys::READ | sys::WRITE,
            Access::Window => sys::REMOTE_WRITE,
        }
}
