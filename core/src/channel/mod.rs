//! Channels of byte messages. The typed halves that users hold are thin wrappers over these.
//!
//! A message is sent *eagerly* if the sender's credit covers it. Otherwise there is a rendezvous: the
//! sender requests to send, and the receiver reads the message in place or clears it to be sent.
//!
//! ```text
//! eager:       Eager, More...
//! cleared:     RequestToSend -> ClearToSend -> Data...
//! in place:    RequestToSend(key) -> Read -> (NextPart -> Read)... -> Confirm
//! send dropped halfway:   Abort -> Aborted(whether it is needed) -> the message again, if so
//! ```
//!
//! Host and device buffers share all of that. `source` and `target` make the calls to a device.

mod closure;
mod fill;
mod receive;
mod send;
mod service;
mod source;
mod take;
mod target;

use std::{
    sync::{
        Arc, Weak,
        atomic::{
            AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
};

use derive_more::Deref;
use rankwire_base::error::{Cause, Error, ErrorKind, Result, invalid};
use rankwire_codec::Signature;

use crate::{
    activity::{Activity, Deadline},
    attempt::Step,
    engine::Engine,
    group::Group,
    matching::channel::Channel,
    peer::locked::Locked,
    survey::PAIRING,
};

pub use self::{
    service::{Due, Replying, Service},
    target::{Destination, ReceiveBuffer},
};
pub use crate::matching::message::Storage;

/// The longest name of a channel, in bytes.
pub const LONGEST_NAME: usize = 255;

/// What the two halves share.
pub struct Endpoint {
    group: Arc<Group>,
    channel: Arc<Channel>,
    context: u64,
    signature: Signature,
    deadline: Deadline,
    this: Weak<Self>,
    /// How many [`RawSender`]s it has.
    senders: AtomicUsize,
    /// How many [`RawReceiver`]s: the first, and one for each receive that owns its future.
    receivers: AtomicUsize,
}

impl Endpoint {
    fn new(
        group: &Arc<Group>,
        channel: Arc<Channel>,
        signature: Signature,
        deadline: Deadline,
    ) -> Arc<Self> {
        let (group, context) = (group.clone(), channel.context);
        Arc::new_cyclic(|this| Self {
            group,
            channel,
            context,
            signature,
            deadline,
            this: this.clone(),
            senders: 0.into(),
            receivers: 1.into(),
        })
    }

    /// The channel's name.
    pub fn name(&self) -> &str {
        &self.channel.label.name
    }

    /// The channel's group.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    fn sender(&self) -> RawSender {
        self.senders.fetch_add(1, Relaxed);
        RawSender(self.this.upgrade().expect("an endpoint lives in its `Arc`"))
    }

    #[inline(always)]
    fn engine(&self) -> &Arc<Engine> {
        &self.group.engine
    }

    #[inline(always)]
    fn lock(&self, peer: usize) -> Locked<'_> {
        self.engine().peers.lock(peer)
    }

    #[inline]
    fn is_service(&self) -> bool {
        self.channel.partner.is_some()
    }

    #[cold]
    fn closed_here<T>(&self) -> Step<Result<T, Cause>> {
        Step::Done(Err(self.engine().peers.closed_here()))
    }

    /// Why a wait for `peer`, or for any, that is blocked has to end: its deadline, or the group's revocation.
    ///
    /// An actor goes on serving, and a rank that has shrunk may go on calling it. No lock may be held.
    #[inline]
    fn why_give_up(
        &self,
        activity: &Activity,
        peer: Option<usize>,
        is_send: bool,
    ) -> Option<Cause> {
        if self.engine().is_overdue(activity) {
            return Some(self.engine().waited_too_long(peer));
        }
        let (cause, has_shrunk) = self.group.communicator.revocation()?;
        let is_request = is_send && !self.channel.label.is_replies();
        (!self.is_service() || is_request && !has_shrunk).then_some(cause)
    }

    #[cold]
    fn failure(&self, operation: &str, mut cause: Cause) -> Error {
        let (name, rank) = (&self.channel.label.name, self.engine().rank());
        let what = if self.is_service() {
            "a call to actor".into()
        } else {
            format!("{operation} on channel")
        };
        if cause.kind == ErrorKind::Closed
            && !self.is_service()
            && !cause.message.contains(PAIRING)
            && let Some(remark) = self.group.communicator.remark_on_openings(&self.channel.label)
        {
            cause.message = format!("{}. {remark}", cause.message);
        }
        cause.message = format!("{what} {name:?} failed on rank {rank}: {}", cause.message);
        self.group.error(cause)
    }
}

/// The sending half. Dropping the last clone tells the receivers that wait on this rank.
#[derive(Deref)]
pub struct RawSender(Arc<Endpoint>);

/// The receiving half. Dropping it throws the queued messages away, and tells their senders.
#[derive(Deref)]
pub struct RawReceiver(Arc<Endpoint>);

fn check_name(name: &str) -> Result<()> {
    match name.len() {
        ..=LONGEST_NAME => Ok(()),
        len => {
            Err(invalid(format!("a name has at most {LONGEST_NAME} bytes, and this one has {len}")))
        }
    }
}

/// Opens the group's next channel called `name`. This is local, and does not wait.
pub fn open(
    group: &Arc<Group>,
    name: &str,
    signature: Signature,
    deadline: Deadline,
) -> Result<(RawSender, RawReceiver)> {
    check_name(name)?;
    let channel = group.communicator.open_channel(name).map_err(|cause| group.error(cause))?;
    let endpoint = Endpoint::new(group, channel, signature, deadline);
    Ok((endpoint.sender(), RawReceiver(endpoint)))
}

impl Clone for RawSender {
    fn clone(&self) -> Self {
        self.sender()
    }
}

impl Drop for RawSender {
    fn drop(&mut self) {
        let Endpoint { group, channel, senders, .. } = &*self.0;
        if self.is_service() {
            return;
        }
        if thread::panicking() {
            group.note_panic(channel.context);
        }
        if senders.fetch_sub(1, SeqCst) == 1 {
            group.communicator.close_senders(channel);
        }
    }
}

impl Drop for RawReceiver {
    fn drop(&mut self) {
        if !self.is_service() && self.receivers.fetch_sub(1, SeqCst) == 1 {
            self.group.communicator.close_receiver(&self.channel);
        }
    }
}
