//! What is used of `<rdma/fabric.h>` and its siblings, as version 1.17 lays it out.
//!
//! Of a structure that the library allocates, only the start is given. Fields keep their C names.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::LazyLock,
};

use bytemuck::Zeroable;
use libc::iovec;

use crate::os;

pub const OLDEST: u32 = 1 << 16 | 17;
/// From this version on, EFA lets the NIC do RMA.
pub const NEWEST: u32 = 1 << 16 | 18;

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const COMPLETION: u64 = 1 << 24;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const HMEM: u64 = 1 << 47;
pub const CONTEXT2: u64 = 1 << 52;
pub const CONTEXT: u64 = 1 << 59;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;
pub const MR_ENDPOINT: c_int = 1 << 9;
pub const MR_HMEM: c_int = 1 << 10;

pub const EP_RDM: u32 = 3;
pub const THREAD_SAFE: u32 = 1;
pub const RM_ENABLED: u32 = 2;
pub const SOCKADDR_IN: u32 = 2;
pub const SOCKADDR_IN6: u32 = 3;
pub const BUS_PCI: u32 = 1;
pub const LINK_DOWN: u32 = 1;
pub const HMEM_CUDA: u32 = 1;
pub const CQ_FORMAT_MSG: u32 = 2;
pub const WAIT_NONE: u32 = 0;
pub const WAIT_FD: u32 = 3;
pub const GETWAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const OPT_ENDPOINT: c_int = 0;
pub const OPT_HMEM_P2P: c_int = 8;
pub const OPT_CUDA_API_PERMITTED: c_int = 10;
pub const HMEM_P2P_REQUIRED: c_int = 1;
pub const ADDR_UNSPEC: u64 = u64::MAX;
pub const EAVAIL: c_int = 259;
pub const ENOKEY: c_int = 266;

pub type Opaque = *mut c_void;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    _addrlens: [usize; 2],
    pub src_addr: Opaque,
    _dest_addr: usize,
    _handle: usize,
    pub tx_attr: *mut TxAttr,
    pub rx_attr: *mut RxAttr,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
    pub nic: *mut FidNic,
}

#[repr(C)]
pub struct TxAttr {
    _before_inject_size: [u64; 5],
    pub inject_size: usize,
}

#[repr(C)]
pub struct RxAttr {
    _before_size: [u64; 6],
    pub size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub r#type: u32,
    _protocol: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: usize,
    pub name: *mut c_char,
    pub threading: u32,
    _progress: [u32; 2],
    pub resource_mgmt: u32,
    pub av_type: u32,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: usize,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct FidNic {
    _fid: Fid,
    _device_attr: usize,
    pub bus_attr: *mut BusAttr,
    pub link_attr: *mut LinkAttr,
}

#[repr(C)]
pub struct BusAttr {
    pub bus_type: u32,
    pub domain_id: u16,
    pub bus_id: u8,
    pub device_id: u8,
    pub function_id: u8,
}

#[repr(C)]
pub struct LinkAttr {
    _address: usize,
    _mtu: usize,
    pub speed: usize,
    pub state: u32,
}

/// The start of every object.
#[repr(C)]
pub struct Fid {
    _fclass: usize,
    _context: usize,
    pub ops: &'static Ops,
}

#[repr(C)]
pub struct Ops {
    _size: usize,
    pub close: unsafe extern "C" fn(Opaque) -> c_int,
    pub bind: unsafe extern "C" fn(Opaque, Opaque, u64) -> c_int,
    pub control: unsafe extern "C" fn(Opaque, c_int, Opaque) -> c_int,
}

/// An object with one table of calls of its own.
#[repr(C)]
pub struct FidWith<O: 'static> {
    _fid: Fid,
    pub ops: &'static O,
}

pub type FidFabric = FidWith<OpsFabric>;
pub type FidAv = FidWith<OpsAv>;
pub type FidCq = FidWith<OpsCq>;

#[repr(C)]
pub struct OpsFabric {
    _size: usize,
    pub domain: unsafe extern "C" fn(Opaque, *mut Info, &mut *mut FidDomain, usize) -> c_int,
    _before_trywait: [usize; 3],
    pub trywait: Option<unsafe extern "C" fn(Opaque, &mut Opaque, c_int) -> c_int>,
}

#[repr(C)]
pub struct FidDomain {
    _fid: Fid,
    pub ops: &'static OpsDomain,
    pub mr: &'static OpsMr,
}

#[repr(C)]
pub struct OpsDomain {
    _size: usize,
    pub av_open: unsafe extern "C" fn(Opaque, &mut AvAttr, &mut *mut FidAv, usize) -> c_int,
    pub cq_open: unsafe extern "C" fn(Opaque, &mut CqAttr, &mut *mut FidCq, usize) -> c_int,
    pub endpoint: unsafe extern "C" fn(Opaque, *mut Info, &mut *mut FidEp, usize) -> c_int,
}

#[repr(C)]
pub struct OpsMr {
    _before_regattr: [usize; 3],
    pub regattr: unsafe extern "C" fn(Opaque, &MrAttr, u64, &mut *mut FidMr) -> c_int,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct MrAttr {
    pub mr_iov: *const iovec,
    pub iov_count: usize,
    pub access: u64,
    _offset: u64,
    pub requested_key: u64,
    _before_iface: [usize; 3],
    pub iface: u32,
    _padding: u32,
    pub device: c_int,
    /// Later versions read their own fields whichever version was asked for.
    _later: [u32; 15],
}

#[repr(C)]
pub struct FidMr {
    _fid: Fid,
    pub mem_desc: Opaque,
    pub key: u64,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct AvAttr {
    pub r#type: u32,
    _rx_ctx_bits: c_int,
    _later: [u64; 5],
}

#[repr(C)]
pub struct OpsAv {
    _size: usize,
    pub insert: unsafe extern "C" fn(Opaque, *const u8, usize, &mut u64, u64, usize) -> c_int,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct CqAttr {
    pub size: usize,
    _flags: u64,
    pub format: u32,
    pub wait_obj: u32,
    _later: [u64; 2],
}

#[repr(C)]
pub struct OpsCq {
    _size: usize,
    pub read: unsafe extern "C" fn(Opaque, *mut CqMsgEntry, usize) -> isize,
    _readfrom: usize,
    pub readerr: unsafe extern "C" fn(Opaque, &mut CqErrEntry, u64) -> isize,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct CqMsgEntry {
    pub op_context: usize,
    _flags: u64,
    pub len: usize,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct CqErrEntry {
    pub op_context: usize,
    _before_err: [u64; 6],
    pub err: c_int,
    _prov_errno: c_int,
    _later: [u64; 4],
}

#[repr(C)]
pub struct FidEp {
    _fid: Fid,
    pub ops: &'static OpsEp,
    pub cm: &'static OpsCm,
    pub msg: &'static OpsMsg,
    pub rma: &'static OpsRma,
}

#[repr(C)]
pub struct OpsEp {
    _before_setopt: [usize; 3],
    pub setopt: unsafe extern "C" fn(Opaque, c_int, c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct OpsCm {
    _before_getname: [usize; 2],
    pub getname: unsafe extern "C" fn(Opaque, *mut u8, &mut usize) -> c_int,
}

/// Each takes the endpoint, an address and a length, and then a descriptor, the peer and a context if it has them.
#[repr(C)]
pub struct OpsMsg {
    _size: usize,
    pub recv: unsafe extern "C" fn(Opaque, u64, usize, u64, u64, usize) -> isize,
    _before_send: [usize; 2],
    pub send: unsafe extern "C" fn(Opaque, u64, usize, u64, u64, usize) -> isize,
    _before_inject: [usize; 2],
    pub inject: unsafe extern "C" fn(Opaque, u64, usize, u64) -> isize,
}

#[repr(C)]
pub struct OpsRma {
    _before_readmsg: [usize; 3],
    pub readmsg: unsafe extern "C" fn(Opaque, &MsgRma, u64) -> isize,
    _before_writemsg: [usize; 2],
    pub writemsg: unsafe extern "C" fn(Opaque, &MsgRma, u64) -> isize,
}

#[repr(C)]
pub struct MsgRma {
    pub msg_iov: *const iovec,
    pub desc: *mut u64,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const RmaIov,
    pub rma_iov_count: usize,
    pub context: usize,
    pub data: u64,
}

#[repr(C)]
pub struct RmaIov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

/// The few functions that are not reached through an object.
pub struct Library {
    pub version: u32,
    pub getinfo: unsafe extern "C" fn(u32, usize, usize, u64, *const Info, &mut *mut Info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, &mut *mut FidFabric, usize) -> c_int,
    strerror: extern "C" fn(c_int) -> *const c_char,
}

pub fn version_text(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

fn load() -> Result<Library, String> {
    os::load(c"libfabric.so.1")?;
    let lacking = |lack| format!("libfabric cannot be used: {lack}");
    // SAFETY: these are the types that the headers give. The versions of the symbols are those that 1.17 links with:
    // later ones take larger structures.
    unsafe {
        let version = os::symbol::<extern "C" fn() -> u32>(c"fi_version", None).map_err(lacking)?();
        if version < OLDEST {
            return Err(format!("libfabric {} is too old", version_text(version)));
        }
        Ok(Library {
            version,
            getinfo: os::symbol(c"fi_getinfo", Some(c"FABRIC_1.3")).map_err(lacking)?,
            dupinfo: os::symbol(c"fi_dupinfo", Some(c"FABRIC_1.3")).map_err(lacking)?,
            freeinfo: os::symbol(c"fi_freeinfo", Some(c"FABRIC_1.3")).map_err(lacking)?,
            fabric: os::symbol(c"fi_fabric", Some(c"FABRIC_1.1")).map_err(lacking)?,
            strerror: os::symbol(c"fi_strerror", None).map_err(lacking)?,
        })
    }
}

/// The library, or why it cannot be used.
pub fn library() -> Result<&'static Library, &'static String> {
    static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(load);
    LIBRARY.as_ref()
}

/// What an error's number means.
pub fn describe(code: c_int) -> String {
    // SAFETY: it returns a text for any number.
    library().map_or_else(String::clone, |library| unsafe { text((library.strerror)(code)) })
}

/// # Safety
/// `pointer` is null, or a text that ends in NUL.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: the caller vouches for it.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
    }
}
