//! The calls on a NIC's endpoint and its completion queue.

use std::{
    collections::HashMap,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytemuck::Zeroable;

use super::{checked, domain::Domain, failed, sys};
use crate::nic::{Verb, Work};

/// No provider's addresses are longer.
const LONGEST_NAME: usize = 256;
pub const BATCH: usize = 16;

/// The endpoint is open for as long as this lives.
pub struct Endpoint {
    pub domain: Arc<Domain>,
    pub name: Vec<u8>,
    peers: HashMap<Vec<u8>, u64>,
}

/// Registered memory, and its descriptor.
#[derive(Clone, Copy)]
pub struct Local {
    pub address: u64,
    pub len: usize,
    pub key: u64,
}

pub enum Completions<'a> {
    Done(&'a [sys::CqMsgEntry]),
    /// An operation's context, and an error's number.
    Failed(usize, i32),
}

/// Whether the operation was taken. If not, it is to be tried again once the queue has been read.
#[inline]
fn taken(call: &str, status: isize) -> io::Result<bool> {
    match -status as i32 {
        0 => Ok(true),
        libc::EAGAIN => Ok(false),
        code => Err(failed(call, code)),
    }
}

impl Endpoint {
    pub fn new(domain: Arc<Domain>) -> io::Result<Self> {
        let (mut name, mut len) = (vec![0; LONGEST_NAME], LONGEST_NAME);
        // SAFETY: the endpoint is open, and the name has room for that length.
        checked("fi_getname", unsafe {
            (domain.endpoint.get().cm.getname)(domain.endpoint.fid(), name.as_mut_ptr(), &mut len)
        })?;
        name.truncate(len);
        Ok(Self { domain, name, peers: HashMap::new() })
    }

    #[inline]
    fn parts(&self) -> (sys::Opaque, &sys::FidEp) {
        // SAFETY: only this one's owner closes it, as the last thing that it does.
        (self.domain.endpoint.fid(), unsafe { self.domain.endpoint.get() })
    }

    /// The number by which operations know the endpoint called `name`.
    pub fn peer(&mut self, name: &[u8]) -> io::Result<u64> {
        if let Some(&known) = self.peers.get(name) {
            return Ok(known);
        }
        // The call is given no length, and some names are texts.
        let (padded, table, mut peer) =
            ([name, &[0; LONGEST_NAME]].concat(), &self.domain.addresses, sys::ADDR_UNSPEC);
        // SAFETY: the table is open, and reads no more than the longest name.
        let count =
            unsafe { (table.get().ops.insert)(table.fid(), padded.as_ptr(), 1, &mut peer, 0, 0) };
        checked("fi_av_insert", if count == 0 { -libc::EADDRNOTAVAIL } else { count })?;
        self.peers.insert(name.to_vec(), peer);
        Ok(peer)
    }

    /// # Safety
    /// The memory and the 64 bytes at `context` stay valid and untouched until that completes, or the endpoint closes.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        Local { address, len, key }: Local,
        context: usize,
    ) -> io::Result<bool> {
        let (fid, endpoint) = self.parts();
        // SAFETY: the caller vouches for it.
        taken("fi_recv", unsafe {
            (endpoint.msg.recv)(fid, address, len, key, sys::ADDR_UNSPEC, context)
        })
    }

    /// Without a context, the message is copied at once and has no completion.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline]
    pub unsafe fn send(
        &mut self,
        Local { address, len, key }: Local,
        peer: u64,
        context: Option<usize>,
    ) -> io::Result<bool> {
        let (fid, endpoint) = self.parts();
        // SAFETY: the caller vouches for it.
        unsafe {
            match context {
                Some(context) => {
                    taken("fi_send", (endpoint.msg.send)(fid, address, len, key, peer, context))
                }
                None => taken("fi_inject", (endpoint.msg.inject)(fid, address, len, peer)),
            }
        }
    }

    /// Reads or writes `len` of the work's bytes, from `offset` on. A write completes once it is in the peer's memory.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    pub unsafe fn transfer(
        &mut self,
        work: &Work,
        (offset, len): (usize, usize),
        peer: u64,
        context: usize,
    ) -> io::Result<bool> {
        let ((fid, endpoint), mut descriptor) = (self.parts(), work.local_key);
        let local = libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(work.address as usize + offset),
            iov_len: len,
        };
        let remote = sys::RmaIov {
            addr: work.remote_address.wrapping_add(offset as u64),
            len,
            key: work.remote_key,
        };
        let message = sys::MsgRma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        let (call, post, flags) = match work.verb {
            Verb::Read => ("fi_readmsg", endpoint.rma.readmsg, sys::COMPLETION),
            _ => ("fi_writemsg", endpoint.rma.writemsg, sys::COMPLETION | sys::DELIVERY_COMPLETE),
        };
        // SAFETY: the caller vouches for it. Without `FI_ASYNC_IOV`, the lists are needed only during the call.
        taken(call, unsafe { post(fid, &message, flags) })
    }

    /// This also drives the provider, which may do nothing otherwise.
    #[inline]
    pub fn completions<'a>(
        &mut self,
        entries: &'a mut [sys::CqMsgEntry; BATCH],
    ) -> io::Result<Completions<'a>> {
        let queue = &self.domain.completions;
        // SAFETY: the queue is open, and there is room for that many entries of its format.
        unsafe {
            let count = (queue.get().ops.read)(queue.fid(), entries.as_mut_ptr(), BATCH);
            if count != -sys::EAVAIL as isize {
                let count = if count >= 0 {
                    count as usize
                } else {
                    taken("fi_cq_read", count).map(|_| 0)?
                };
                return Ok(Completions::Done(&entries[..count]));
            }
            let mut entry = sys::CqErrEntry::zeroed();
            match (queue.get().ops.readerr)(queue.fid(), &mut entry, 0) {
                1.. => Ok(Completions::Failed(entry.op_context, entry.err.abs())),
                status => taken("fi_cq_readerr", status).map(|_| Completions::Done(&[])),
            }
        }
    }

    /// A descriptor that becomes readable when the queue is worth reading, if the provider has one.
    pub fn wait_object(&self) -> Option<OwnedFd> {
        let (queue, mut descriptor) = (&self.domain.completions, -1);
        // SAFETY: the queue is open, and its wait object is a descriptor that stays open with it.
        unsafe {
            let is_given = self.domain.has_wait_object
                && (queue.ops().control)(queue.fid(), sys::GETWAIT, (&raw mut descriptor).cast())
                    == 0;
            (is_given && descriptor >= 0)
                .then(|| BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().ok())?
        }
    }

    /// Whether that descriptor may be waited on now. An error says that it never may.
    pub fn may_wait(&mut self) -> io::Result<bool> {
        let Domain { fabric, completions, .. } = &*self.domain;
        // SAFETY: both are open.
        let status = unsafe {
            fabric.get().ops.trywait.map(|trywait| trywait(fabric.fid(), &mut completions.fid(), 1))
        };
        taken("fi_trywait", status.unwrap_or(-libc::ENOSYS) as isize)
    }

    /// Ends all operations. The memory that is `in_use` by them is dropped once that has happened.
    pub fn close<T: Send + 'static>(mut self, in_use: impl FnOnce() -> T) {
        if self.domain.info.provider.contains("ofi_rxm") {
            self.drain();
        }
        // SAFETY: every other use of the endpoint borrows this, or its owner.
        if !unsafe { self.domain.endpoint.close() } {
            // Slingshot refuses while a region is bound to it.
            *self.domain.in_use.lock() = Some(Box::new(in_use()));
        }
    }

    /// RxM frees a connection and then handles what has come over it, which crashes (ofiwg/libfabric#11828).
    /// So this takes in what is on its way, until the peers have been quiet for a while.
    fn drain(&mut self) {
        const QUIET: Duration = Duration::from_millis(50);
        let (start, mut entries) = (Instant::now(), Zeroable::zeroed());
        let mut stirred = start;
        while stirred.elapsed() < QUIET && start.elapsed() < 20 * QUIET {
            match self.completions(&mut entries) {
                Ok(Completions::Done([])) => thread::yield_now(),
                Ok(_) => stirred = Instant::now(),
                Err(_) => return,
            }
        }
    }
}
