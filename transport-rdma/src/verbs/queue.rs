//! Reliable connections, each with a completion queue of its own.

use std::{
    ffi::CStr,
    io,
    mem::{self, MaybeUninit},
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    ptr::{self, NonNull},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{Device, Pages, checked, created, sys};

pub const SEND_DEPTH: u32 = 128;
pub const RECEIVE_DEPTH: u32 = 128;
const BATCH: usize = 16;

/// A descriptor that becomes readable when an armed queue gets a completion.
pub struct Channel {
    channel: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let channel = unsafe { sys::ibv_create_comp_channel(device.context.as_ptr()) };
        let channel =
            Self { channel: created("ibv_create_comp_channel", channel)?, device: device.clone() };
        crate::os::set_nonblocking(&channel)?;
        Ok(channel)
    }

    /// The tag of a queue that has had its event, if there is one.
    pub fn next_event(&self) -> Option<usize> {
        let (mut queue, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is valid. A queue is not destroyed until its events are acknowledged.
        unsafe {
            (sys::ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut tag) == 0).then(|| {
                sys::ibv_ack_cq_events(queue, 1);
                tag.addr()
            })
        }
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is valid, and its descriptor never changes.
        unsafe { (*self.channel.as_ptr()).fd }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues kept it alive, and so are gone.
        unsafe { sys::ibv_destroy_comp_channel(self.channel.as_ptr()) };
    }
}

/// The way to the other end of a connection.
pub struct Path {
    pub queue_number: u32,
    pub lid: u16,
    /// This port's GID by index, and the other's, if packets need a global route header.
    pub gids: Option<(u8, [u8; 16])>,
    pub mtu: u32,
    pub read_depth: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub timeout: u8,
}

#[derive(Clone, Copy)]
pub enum Verb {
    Read,
    Write,
    /// A write that also completes a receive at the other end, with this number.
    WriteAndTell(u32),
}

/// One transfer between `pages` and the peer's memory.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub verb: Verb,
    pub pages: &'a Pages,
    pub offset: usize,
    pub len: usize,
    pub local_key: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    /// Asks for a completion with this number. Without, only a failure makes one.
    pub signal: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Completion {
    /// The work with this signal is done, and all before it.
    Done(u64),
    /// The peer wrote `len` bytes.
    Told { number: u32, len: usize },
    /// The connection is broken. `refused` is the signal of the work that the peer denied, if it did.
    Failed { reason: &'static str, refused: Option<u64> },
}

/// One end of a reliable connection. Once it is dropped, the device does nothing more for it.
pub struct Queue {
    pair: NonNull<sys::ibv_qp>,
    completions: Completions,
    port: u8,
    /// A write of up to this many bytes travels in its request.
    largest_inline: usize,
}

struct Completions(NonNull<sys::ibv_cq>, #[expect(dead_code, reason = "kept alive")] Arc<Channel>);

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Queue {}

impl Queue {
    /// A connection whose events come on `channel`, with `tag`.
    pub fn new(channel: &Arc<Channel>, port: u8, tag: usize) -> io::Result<Self> {
        use sys::{ibv_access_flags as Flags, ibv_qp_attr_mask as Mask};
        let Device { context, domain, .. } = *channel.device;
        let (depth, tag) = ((SEND_DEPTH + RECEIVE_DEPTH) as i32, ptr::without_provenance_mut(tag));
        // SAFETY: the context, domain and channel are valid, and so are attributes of all zeros.
        unsafe {
            let queue =
                sys::ibv_create_cq(context.as_ptr(), depth, tag, channel.channel.as_ptr(), 0);
            let completions = Completions(created("ibv_create_cq", queue)?, channel.clone());
            // No call tells how much a device can take inline.
            let create = |max_inline_data| {
                let mut wanted: sys::ibv_qp_init_attr = mem::zeroed();
                (wanted.send_cq, wanted.recv_cq) = (queue, queue);
                wanted.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
                wanted.cap = sys::ibv_qp_cap {
                    max_send_wr: SEND_DEPTH,
                    max_recv_wr: RECEIVE_DEPTH,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                };
                let pair = sys::ibv_create_qp(domain.as_ptr(), &mut wanted);
                created("ibv_create_qp for a reliable connection", pair)
                    .map(|pair| (pair, max_inline_data as usize))
            };
            let (pair, largest_inline) =
                create(192).or_else(|_| create(64)).or_else(|_| create(0))?;
            let queue = Self { pair, completions, port, largest_inline };
            let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            queue.enter(sys::ibv_qp_state::IBV_QPS_INIT, mask, |next| {
                next.port_num = port;
                next.qp_access_flags =
                    (Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE).0;
            })?;
            Ok(queue)
        }
    }

    fn enter(
        &self,
        state: sys::ibv_qp_state::Type,
        mask: sys::ibv_qp_attr_mask,
        fill: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: all zeros are valid attributes.
        let mut next: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        next.qp_state = state;
        fill(&mut next);
        let mask = (mask | sys::ibv_qp_attr_mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is valid.
        checked("ibv_modify_qp", unsafe { sys::ibv_modify_qp(self.pair.as_ptr(), &mut next, mask) })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is valid, and its number never changes.
        unsafe { (*self.pair.as_ptr()).qp_num }
    }

    /// Connects. Both ends give the same `first_packet`. This blocks while an address is resolved.
    pub fn connect(&self, path: &Path, first_packet: u32) -> io::Result<()> {
        use sys::ibv_qp_attr_mask as Mask;
        let first_packet = first_packet & 0xff_ffff;
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(sys::ibv_qp_state::IBV_QPS_RTR, mask, |next| {
            next.path_mtu = path.mtu.clamp(256, 4096).ilog2() - 7;
            (next.dest_qp_num, next.rq_psn) = (path.queue_number, first_packet);
            (next.max_dest_rd_atomic, next.min_rnr_timer) = (path.read_depth, 12);
            (next.ah_attr.dlid, next.ah_attr.port_num) = (path.lid, self.port);
            if let Some((index, raw)) = path.gids {
                next.ah_attr.is_global = 1;
                next.ah_attr.grh.dgid = sys::ibv_gid { raw };
                (next.ah_attr.grh.sgid_index, next.ah_attr.grh.hop_limit) = (index, 64);
            }
        })?;
        let mask = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::ibv_qp_state::IBV_QPS_RTS, mask, |next| {
            // Soft-RoCE takes 7 to mean for ever.
            (next.timeout, next.retry_cnt, next.rnr_retry) = (path.timeout, 6, 6);
            (next.sq_psn, next.max_rd_atomic) = (first_packet, path.read_depth);
        })
    }

    #[inline]
    pub fn is_inline(&self, work: &Work<'_>) -> bool {
        !matches!(work.verb, Verb::Read) && (1..=self.largest_inline).contains(&work.len)
    }

    /// Posts all of `batch` with one ring of the doorbell.
    #[inline]
    pub fn post(&mut self, batch: &[Work<'_>]) -> io::Result<()> {
        use sys::{ibv_send_flags as Flags, ibv_wr_opcode as Code};
        let mut requests = SmallVec::<[(sys::ibv_send_wr, sys::ibv_sge); BATCH]>::new();
        for work in batch {
            let addr = work.pages.address(work.offset, work.len);
            // SAFETY: all zeros are a valid request.
            let mut request: sys::ibv_send_wr = unsafe { mem::zeroed() };
            // To some devices, an entry of length zero means 2 GiB.
            request.num_sge = (work.len > 0).into();
            request.wr.rdma =
                sys::rdma_t { remote_addr: work.remote_address, rkey: work.remote_key };
            request.opcode = match work.verb {
                Verb::Read => Code::IBV_WR_RDMA_READ,
                Verb::Write => Code::IBV_WR_RDMA_WRITE,
                Verb::WriteAndTell(number) => {
                    request.imm_data_invalidated_rkey_union.imm_data = number.to_be();
                    Code::IBV_WR_RDMA_WRITE_WITH_IMM
                }
            };
            if self.is_inline(work) {
                request.send_flags |= Flags::IBV_SEND_INLINE.0;
            }
            if let Some(signal) = work.signal {
                request.wr_id = signal;
                request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
            }
            requests.push((
                request,
                sys::ibv_sge { addr, length: work.len as u32, lkey: work.local_key },
            ));
        }
        let mut first = ptr::null_mut();
        for (request, entry) in requests.iter_mut().rev() {
            (request.next, request.sg_list) = (first, entry);
            first = request;
        }
        // SAFETY: the chain is valid during the call, and so are the pages that are copied inline.
        // The device touches only pages that a registration pins, and `Pages` has no references.
        let status = unsafe { sys::ibv_post_send(self.pair.as_ptr(), first, &mut ptr::null_mut()) };
        checked("ibv_post_send", status)
    }

    /// Lets the peer tell `count` more times. These receives have no memory.
    pub fn expect(&mut self, count: usize) -> io::Result<()> {
        let empty = sys::ibv_recv_wr {
            wr_id: 0,
            next: ptr::null_mut(),
            sg_list: ptr::null_mut(),
            num_sge: 0,
        };
        let mut requests = SmallVec::<[_; 2 * BATCH]>::from_elem(empty, count);
        let mut first = ptr::null_mut();
        for request in &mut requests {
            request.next = first;
            first = request;
        }
        // SAFETY: the chain is valid during the call.
        let status = unsafe { sys::ibv_post_recv(self.pair.as_ptr(), first, &mut ptr::null_mut()) };
        checked("ibv_post_recv", status)
    }

    /// Takes every completion that is there.
    #[inline]
    pub fn poll(&mut self, mut take: impl FnMut(Completion)) {
        let mut entries = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        loop {
            // SAFETY: the queue is valid, and there is room for that many entries.
            let count = unsafe {
                sys::ibv_poll_cq(
                    self.completions.0.as_ptr(),
                    BATCH as i32,
                    entries.as_mut_ptr().cast(),
                )
            };
            let Ok(count) = usize::try_from(count) else {
                return take(Completion::Failed { reason: "ibv_poll_cq failed", refused: None });
            };
            for entry in &entries[..count] {
                // SAFETY: the call has filled this entry in.
                take(unsafe { read(entry.as_ptr()) });
            }
            if count < BATCH {
                return;
            }
        }
    }

    /// Asks for one event on the channel, at the next completion.
    pub fn arm(&mut self) -> io::Result<()> {
        // SAFETY: the queue is valid.
        checked("ibv_req_notify_cq", unsafe {
            sys::ibv_req_notify_cq(self.completions.0.as_ptr(), 0)
        })
    }
}

/// # Safety
/// `ibv_poll_cq` has returned `entry`. Which of its fields are set depends on the others.
#[inline]
unsafe fn read(entry: *const sys::ibv_wc) -> Completion {
    // SAFETY: the status and the id are always set, the opcode on success, and the rest as that
    // says. The library's texts are static.
    unsafe {
        let status = (*entry).status;
        if status != sys::ibv_wc_status::IBV_WC_SUCCESS {
            let reason =
                CStr::from_ptr(sys::ibv_wc_status_str(status)).to_str().unwrap_or("unknown");
            let refused =
                (status == sys::ibv_wc_status::IBV_WC_REM_ACCESS_ERR).then(|| (*entry).wr_id);
            Completion::Failed { reason, refused }
        } else if (*entry).opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM {
            let number = u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data);
            Completion::Told { number, len: (*entry).byte_len as usize }
        } else {
            Completion::Done((*entry).wr_id)
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the pair is valid, and not used again.
        unsafe { sys::ibv_destroy_qp(self.pair.as_ptr()) };
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: its pair is gone, and each event is acknowledged as soon as it is read.
        unsafe { sys::ibv_destroy_cq(self.0.as_ptr()) };
    }
}
