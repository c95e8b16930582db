//! What is used of `<infiniband/verbs.h>`, whose layouts are part of libibverbs' stable interface.
//!
//! Of a structure that the library allocates, only the start is given. Fields keep their C names.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::LazyLock,
};

use bytemuck::Zeroable;

use crate::os;

pub type Opaque = *mut c_void;

pub const TRANSPORT_IB: c_int = 0;
pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;
pub const QPF_GRH_REQUIRED: u8 = 1;
pub const FORK_UNNEEDED: c_int = 2;
pub const QPT_RC: u32 = 2;
pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub const ACCESS_REMOTE_READ: u32 = 1 << 2;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub const QP_STATE: c_int = 1;
pub const QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const QP_PKEY_INDEX: c_int = 1 << 4;
pub const QP_PORT: c_int = 1 << 5;
pub const QP_AV: c_int = 1 << 7;
pub const QP_PATH_MTU: c_int = 1 << 8;
pub const QP_TIMEOUT: c_int = 1 << 9;
pub const QP_RETRY_CNT: c_int = 1 << 10;
pub const QP_RNR_RETRY: c_int = 1 << 11;
pub const QP_RQ_PSN: c_int = 1 << 12;
pub const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const QP_SQ_PSN: c_int = 1 << 16;
pub const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const QP_DEST_QPN: c_int = 1 << 20;

pub const WR_RDMA_WRITE: u32 = 0;
pub const WR_RDMA_WRITE_WITH_IMM: u32 = 1;
pub const WR_RDMA_READ: u32 = 4;
pub const SEND_SIGNALED: u32 = 1 << 1;
pub const SEND_INLINE: u32 = 1 << 3;
pub const WC_SUCCESS: u32 = 0;
pub const WC_REM_ACCESS_ERR: u32 = 10;
pub const WC_RECV_RDMA_WITH_IMM: u32 = 129;

#[repr(C)]
pub struct Device {
    _ops: [usize; 2],
    _node_type: c_int,
    pub transport_type: c_int,
}

#[repr(C)]
pub struct Context {
    _device: usize,
    _before_poll_cq: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Opaque, c_int) -> c_int,
    _before_post_send: [usize; 12],
    pub post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct DeviceAttr {
    _before_max_qp: [u64; 13],
    _hw_ver: u32,
    pub max_qp: c_int,
    _before_rd_atom: [c_int; 8],
    pub max_qp_rd_atom: c_int,
    _between_rd_atoms: [c_int; 2],
    pub max_qp_init_rd_atom: c_int,
    _before_pkeys: [c_int; 16],
    _max_pkeys: u16,
    _local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct PortAttr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: c_int,
    _port_cap_flags: u32,
    pub max_msg_sz: u32,
    _counters: [u32; 2],
    pub pkey_tbl_len: u16,
    pub lid: u16,
    _before_link_layer: [u8; 10],
    pub link_layer: u8,
    pub flags: u8,
    _later: [u32; 4],
}

#[repr(C)]
pub struct Mr {
    _before_handle: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct CompChannel {
    _context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct Qp {
    _before_handle: [usize; 6],
    _handle: u32,
    pub qp_num: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct QpInitAttr {
    _qp_context: usize,
    pub send_cq: Opaque,
    pub recv_cq: Opaque,
    _srq: usize,
    pub cap: QpCap,
    pub qp_type: u32,
    _sq_sig_all: c_int,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct AhAttr {
    pub dgid: [u64; 2],
    _flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    _padding: u8,
    pub dlid: u16,
    pub sl: u8,
    _src_path_bits: u8,
    _static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: u32,
    _cur_qp_state: u32,
    pub path_mtu: u32,
    _path_mig_state: u32,
    _qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    _cap: QpCap,
    pub ah_attr: AhAttr,
    _alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    _alt_pkey_index: u16,
    _draining: [u8; 2],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    _alt: [u8; 2],
    _rate_limit: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    _other_kinds: [u64; 9],
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct RecvWr {
    _wr_id: u64,
    pub next: *mut RecvWr,
    _sg_list: usize,
    _num_sge: c_int,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    _vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    _later: [u32; 5],
}

const _: () = assert!(
    size_of::<DeviceAttr>() == 232
        && size_of::<QpAttr>() == 144
        && size_of::<SendWr>() == 128
        && size_of::<Wc>() == 48
);

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* @optional $($later:ident: $type:ty;)*) => {
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $later: Option<$type>,)*
        }

        fn load() -> Result<Verbs, String> {
            let name = |name: &str| std::ffi::CString::new(format!("ibv_{name}")).expect("it has no NUL");
            os::load(c"libibverbs.so.1")?;
            // SAFETY: these are the types that the header gives.
            unsafe {
                Ok(Verbs {
                    $($name: os::symbol(&name(stringify!($name)), None).map_err(|lack| format!("libibverbs is too old: {lack}"))?,)*
                    $($later: os::symbol(&name(stringify!($later)), None).ok(),)*
                })
            }
        }
    };
}

functions! {
    get_device_list: fn(&mut c_int) -> *mut *mut Device;
    free_device_list: fn(*mut *mut Device);
    get_device_name: fn(*mut Device) -> *const c_char;
    open_device: fn(*mut Device) -> *mut Context;
    close_device: fn(*mut Context) -> c_int;
    query_device: fn(*mut Context, &mut DeviceAttr) -> c_int;
    query_port: fn(*mut Context, u8, &mut PortAttr) -> c_int;
    query_gid: fn(*mut Context, u8, c_int, &mut [u64; 2]) -> c_int;
    query_pkey: fn(*mut Context, u8, c_int, &mut u16) -> c_int;
    fork_init: fn() -> c_int;
    alloc_pd: fn(*mut Context) -> Opaque;
    dealloc_pd: fn(Opaque) -> c_int;
    reg_mr: fn(Opaque, u64, usize, u32) -> *mut Mr;
    dereg_mr: fn(*mut Mr) -> c_int;
    create_comp_channel: fn(*mut Context) -> *mut CompChannel;
    destroy_comp_channel: fn(*mut CompChannel) -> c_int;
    create_cq: fn(*mut Context, c_int, usize, *mut CompChannel, c_int) -> Opaque;
    destroy_cq: fn(Opaque) -> c_int;
    get_cq_event: fn(*mut CompChannel, &mut Opaque, &mut usize) -> c_int;
    ack_cq_events: fn(Opaque, u32);
    create_qp: fn(Opaque, &mut QpInitAttr) -> *mut Qp;
    modify_qp: fn(*mut Qp, &mut QpAttr, c_int) -> c_int;
    destroy_qp: fn(*mut Qp) -> c_int;
    wc_status_str: fn(u32) -> *const c_char;
    @optional
    is_fork_initialized: unsafe extern "C" fn() -> c_int;
    reg_mr_iova2: unsafe extern "C" fn(Opaque, u64, usize, u64, u32) -> *mut Mr;
    reg_dmabuf_mr: unsafe extern "C" fn(Opaque, u64, usize, u64, c_int, u32) -> *mut Mr;
}

/// The library, or why it cannot be used.
pub fn verbs() -> Result<&'static Verbs, &'static String> {
    static VERBS: LazyLock<Result<Verbs, String>> = LazyLock::new(|| {
        // Before Linux 5.12, a fork would move this process off the pages that are registered.
        // SAFETY: neither call has preconditions. The second fails if it comes too late, which changes nothing.
        load().inspect(|verbs| unsafe {
            if verbs.is_fork_initialized.is_none_or(|status| status() != FORK_UNNEEDED) {
                (verbs.fork_init)();
            }
        })
    });
    VERBS.as_ref()
}
