//! Reliable connections, each with a completion queue of its own.

use std::{
    ffi::{CStr, c_int, c_void},
    io,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::Zeroable;
use smallvec::SmallVec;

use super::{channel::Channel, checked, device::Device, handle::Handle, sys};
use crate::{
    bell::Bell,
    nic::{
        self, Access, Breakdown, Completion, Memory, Nic, Path, Queue, RECEIVE_DEPTH, Registration,
        SEND_DEPTH, Verb, Work, patience,
    },
    pages::Pages,
    ports::{Port, Protocol},
};

const BATCH: usize = 16;
/// DSCP 26, with congestion notification: UCX's default, and the class that RoCE networks mostly make lossless.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

impl nic::Device for Device {
    fn open(self: Arc<Self>) -> io::Result<Box<dyn Nic>> {
        Ok(Box::new(Channel::new(self)?))
    }
}

impl Nic for Arc<Channel> {
    fn domain(&self) -> usize {
        self.device.id
    }

    unsafe fn register(&self, memory: Memory<'_>, access: Access) -> io::Result<Registration> {
        // SAFETY: the caller vouches for it.
        unsafe { self.device.register(memory, access) }
    }

    fn queue(&self, port: &Port, bell: &Arc<Bell>, _: &Arc<Pages>) -> io::Result<Box<dyn Queue>> {
        Ok(Box::new(QueuePair::new(self, port, bell)?))
    }
}

/// Once it is dropped, the device does nothing more for it.
struct QueuePair {
    // Declared in the order in which they must end.
    pair: Handle<sys::Qp>,
    completions: Handle<c_void>,
    channel: Arc<Channel>,
    tag: usize,
    /// A write of up to this many bytes travels in its request.
    largest_inline: usize,
}

impl QueuePair {
    fn new(channel: &Arc<Channel>, port: &Port, bell: &Arc<Bell>) -> io::Result<Self> {
        static LAST_TAG: AtomicUsize = AtomicUsize::new(0);
        let (Device { verbs, context, domain, .. }, tag) =
            (&*channel.device, LAST_TAG.fetch_add(1, Relaxed));
        let (depth, events) = ((SEND_DEPTH + RECEIVE_DEPTH) as c_int, channel.channel.as_ptr());
        // SAFETY: the context and the channel are valid, and are kept with the queue. Each of its events is
        // acknowledged as soon as it is read.
        let completions = unsafe {
            let queue = (verbs.create_cq)(context.as_ptr(), depth, tag, events, 0);
            Handle::new("ibv_create_cq", queue, verbs.destroy_cq)
        }?;
        let queue = completions.as_ptr();
        // No call tells how much a device can take inline. One that takes what is asked says how much it gives.
        let create = |max_inline_data| {
            let mut wanted = sys::QpInitAttr::zeroed();
            (wanted.send_cq, wanted.recv_cq, wanted.qp_type) = (queue, queue, sys::QPT_RC);
            wanted.cap = sys::QpCap {
                max_send_wr: SEND_DEPTH,
                max_recv_wr: RECEIVE_DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            // SAFETY: the domain and the queue are valid, and are kept with the pair.
            let pair = unsafe {
                let pair = (verbs.create_qp)(domain.as_ptr(), &mut wanted);
                Handle::new("ibv_create_qp for a reliable connection", pair, verbs.destroy_qp)
            }?;
            io::Result::Ok((pair, wanted.cap.max_inline_data as usize))
        };
        let (pair, largest_inline) = create(192).or_else(|_| create(64)).or_else(|_| create(0))?;
        let pair = Self { pair, completions, channel: channel.clone(), tag, largest_inline };
        channel.bells.lock().insert(tag, bell.clone());
        pair.enter(
            sys::QPS_INIT,
            sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS,
            |next| {
                (next.port_num, next.pkey_index) = (port.number, port.partition);
                next.qp_access_flags = sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE;
            },
        )?;
        Ok(pair)
    }

    fn verbs(&self) -> &'static sys::Verbs {
        self.channel.device.verbs
    }

    /// The calls that the header makes inline.
    #[inline]
    fn context(&self) -> &sys::Context {
        // SAFETY: the context is open, and its table of functions never changes.
        unsafe { &*self.channel.device.context.as_ptr() }
    }

    fn enter(
        &self,
        state: u32,
        mask: c_int,
        fill: impl FnOnce(&mut sys::QpAttr),
    ) -> io::Result<()> {
        let mut next = sys::QpAttr::zeroed();
        next.qp_state = state;
        fill(&mut next);
        // SAFETY: the pair is valid.
        checked("ibv_modify_qp", unsafe {
            (self.verbs().modify_qp)(self.pair.as_ptr(), &mut next, mask | sys::QP_STATE)
        })
    }

    /// # Safety
    /// `ibv_poll_cq` has returned `entry`. Which of its fields are set depends on the others.
    #[inline]
    unsafe fn read(&self, entry: *const sys::Wc) -> Completion {
        // SAFETY: the status and the id are always set, the opcode on success, and the rest as that says. The
        // library's texts are static.
        unsafe {
            match (*entry).status {
                sys::WC_SUCCESS if (*entry).opcode == sys::WC_RECV_RDMA_WITH_IMM => {
                    Completion::Told {
                        word: u32::from_be((*entry).imm_data),
                        len: (*entry).byte_len as usize,
                    }
                }
                sys::WC_SUCCESS => Completion::Done((*entry).wr_id),
                status => Completion::Failed(Breakdown {
                    reason: CStr::from_ptr((self.verbs().wc_status_str)(status))
                        .to_string_lossy()
                        .into(),
                    refused: (status == sys::WC_REM_ACCESS_ERR).then(|| (*entry).wr_id),
                }),
            }
        }
    }
}

impl Queue for QueuePair {
    fn address(&self) -> Vec<u8> {
        // SAFETY: the pair is valid, and its number never changes.
        unsafe { (*self.pair.as_ptr()).qp_num }.to_le_bytes().into()
    }

    fn connect(
        &mut self,
        &Path { ports: [ours, theirs], gids: [our_gid, their_gid], address, nonce, settings }: &Path<'_>,
    ) -> io::Result<()> {
        let number = u32::from_le_bytes(address.try_into().map_err(io::Error::other)?);
        let (first_packet, read_depth) =
            (nonce & 0xff_ffff, ours.read_depth.min(theirs.read_depth));
        let mask = sys::QP_AV
            | sys::QP_PATH_MTU
            | sys::QP_DEST_QPN
            | sys::QP_RQ_PSN
            | sys::QP_MAX_DEST_RD_ATOMIC
            | sys::QP_MIN_RNR_TIMER;
        self.enter(sys::QPS_RTR, mask, |next| {
            next.path_mtu = ours.mtu.min(theirs.mtu).clamp(256, 4096).ilog2() - 7;
            (next.dest_qp_num, next.rq_psn) = (number, first_packet);
            (next.max_dest_rd_atomic, next.min_rnr_timer) = (read_depth, 12);
            let route = &mut next.ah_attr;
            (route.dlid, route.port_num, route.sl) =
                (theirs.lid, ours.number, settings.rdma_service_level);
            if ours.needs_routing_header || theirs.needs_routing_header {
                let usual_class =
                    if our_gid.protocol == Protocol::RoceV2 { ROCE_V2_TRAFFIC_CLASS } else { 0 };
                (route.is_global, route.dgid) = (1, bytemuck::cast(their_gid.address.octets()));
                (route.sgid_index, route.hop_limit) = (our_gid.index, 64);
                route.traffic_class = settings.rdma_traffic_class.unwrap_or(usual_class);
            }
        })?;
        let mask = sys::QP_TIMEOUT
            | sys::QP_RETRY_CNT
            | sys::QP_RNR_RETRY
            | sys::QP_SQ_PSN
            | sys::QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::QPS_RTS, mask, |next| {
            // A packet is sent seven times, after 4.096 µs times two to this power. Soft-RoCE takes 7 retries to mean for ever.
            next.timeout = (patience(settings).as_secs_f64() / 7.0 / 4.096e-6).log2().round() as u8;
            (next.retry_cnt, next.rnr_retry) = (6, 6);
            (next.sq_psn, next.max_rd_atomic) = (first_packet, read_depth);
        })
    }

    fn is_offloaded(&self) -> bool {
        true
    }

    #[inline]
    fn is_inline(&self, work: &Work) -> bool {
        !matches!(work.verb, Verb::Read) && (1..=self.largest_inline).contains(&work.len)
    }

    /// All of `batch` takes one ring of the doorbell.
    unsafe fn post(&mut self, batch: &[Work]) -> io::Result<()> {
        let mut requests = SmallVec::<[(sys::SendWr, sys::Sge); BATCH]>::new();
        for work in batch {
            let mut request = sys::SendWr::zeroed();
            // To some devices, an entry of length zero means 2 GiB.
            request.num_sge = (work.len > 0).into();
            (request.remote_addr, request.rkey) = (work.remote_address, work.remote_key as u32);
            (request.opcode, request.imm_data) = match work.verb {
                Verb::Read => (sys::WR_RDMA_READ, 0),
                Verb::Write => (sys::WR_RDMA_WRITE, 0),
                Verb::WriteAndTell { word, .. } => (sys::WR_RDMA_WRITE_WITH_IMM, word.to_be()),
            };
            request.wr_id = work.signal.unwrap_or(0);
            request.send_flags = if self.is_inline(work) { sys::SEND_INLINE } else { 0 }
                | work.signal.map_or(0, |_| sys::SEND_SIGNALED);
            requests.push((
                request,
                sys::Sge {
                    addr: work.address,
                    length: work.len as u32,
                    lkey: work.local_key as u32,
                },
            ));
        }
        let mut first = ptr::null_mut();
        for (request, entry) in requests.iter_mut().rev() {
            (request.next, request.sg_list) = (first, entry);
            first = request;
        }
        // SAFETY: the chain is valid during the call, and the caller vouches for what is copied inline. The device
        // touches only pages that a registration pins.
        checked("ibv_post_send", unsafe {
            (self.context().post_send)(self.pair.as_ptr(), first, &mut ptr::null_mut())
        })
    }

    /// These receives have no memory.
    fn expect(&mut self, count: usize) -> io::Result<()> {
        let (mut requests, mut first) =
            (SmallVec::<[_; 2 * BATCH]>::from_elem(sys::RecvWr::zeroed(), count), ptr::null_mut());
        for request in &mut requests {
            request.next = first;
            first = request;
        }
        // SAFETY: the chain is valid during the call.
        checked("ibv_post_recv", unsafe {
            (self.context().post_recv)(self.pair.as_ptr(), first, &mut ptr::null_mut())
        })
    }

    fn poll(&mut self, take: &mut dyn FnMut(Completion)) {
        let mut entries = [const { MaybeUninit::<sys::Wc>::uninit() }; BATCH];
        loop {
            // SAFETY: the queue is valid, and there is room for that many entries.
            let count = unsafe {
                (self.context().poll_cq)(
                    self.completions.as_ptr(),
                    BATCH as c_int,
                    entries.as_mut_ptr().cast(),
                )
            };
            let Ok(count) = usize::try_from(count) else {
                return take(Completion::Failed(io::Error::other("ibv_poll_cq failed").into()));
            };
            // SAFETY: the call has filled these entries in.
            entries[..count].iter().for_each(|entry| take(unsafe { self.read(entry.as_ptr()) }));
            if count < BATCH {
                return;
            }
        }
    }

    fn arm(&mut self) -> io::Result<()> {
        // SAFETY: the queue is valid.
        checked("ibv_req_notify_cq", unsafe {
            (self.context().req_notify_cq)(self.completions.as_ptr(), 0)
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.channel.bells.lock().remove(&self.tag);
    }
}
