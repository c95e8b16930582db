//! Channels of byte messages. The typed halves that users hold are thin wrappers over these.
//!
//! Invariants:
//! - Payload moves only against credit, so a link can always be drained.
//! - Per sender and channel, messages are queued in order, and only the first can be claimed.
//! - A message leaves its queue when a receive returns it, or when its sender gives it up.

mod arrival;
mod closure;
mod credit;
mod fetching;
mod inspect;
mod mailbox;
mod receive;
mod send;
mod service;
mod state;
pub(crate) mod table;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicUsize, Ordering},
};

pub use receive::{Destination, check_covers};
pub use service::Service;

use self::state::Channel;
use crate::{
    codec::Signature,
    error::{Result, invalid},
    frame::Label,
    group::{Group, table::closed_here},
};

/// The longest name of a channel, in bytes.
pub const LONGEST_NAME: usize = 255;

/// What the two halves share.
struct Endpoint {
    group: Arc<Group>,
    label: Label,
    route: u64,
    signature: Signature,
    this: Weak<Self>,
    /// How many [`RawSender`]s it has.
    senders: AtomicUsize,
}

impl Endpoint {
    fn new(group: &Arc<Group>, label: Label, signature: Signature) -> Arc<Self> {
        let (group, route) = (group.clone(), label.route());
        Arc::new_cyclic(|this| Self {
            group,
            label,
            route,
            signature,
            this: this.clone(),
            senders: 0.into(),
        })
    }

    fn sender(&self) -> RawSender {
        self.senders.fetch_add(1, Ordering::Relaxed);
        RawSender(self.this.upgrade().expect("an endpoint lives in its `Arc`"))
    }
}

/// The sending half. Dropping the last clone tells the receivers that wait on this rank.
pub struct RawSender(Arc<Endpoint>);

/// The receiving half. Dropping it throws the queued messages away, and tells their senders.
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
) -> Result<(RawSender, RawReceiver)> {
    check_name(name)?;
    let mut state = group.engine.lock();
    let Some(table) = state.groups.get(group.route) else {
        return Err(group.error(closed_here(&state.links)));
    };
    let is_closing = table.is_closing;
    let openings = table.openings.entry(name.to_owned()).or_default();
    let label = Label { group: group.route, name: name.to_owned(), opening: *openings };
    *openings += 1;
    let route = label.route();
    let state = &mut *state;
    state.channels.by_route.entry(route).or_insert_with(|| Channel::new(&label));
    if is_closing {
        state.channels.close_receiver(&mut state.links, route);
    }
    let endpoint = Endpoint::new(group, label, signature);
    Ok((endpoint.sender(), RawReceiver(endpoint)))
}

impl RawSender {
    /// The channel's name.
    pub fn name(&self) -> &str {
        &self.0.label.name
    }

    /// The channel's group.
    pub fn group(&self) -> &Arc<Group> {
        &self.0.group
    }
}

impl RawReceiver {
    /// The channel's name.
    pub fn name(&self) -> &str {
        &self.0.label.name
    }

    /// The channel's group.
    pub fn group(&self) -> &Arc<Group> {
        &self.0.group
    }
}

impl Clone for RawSender {
    fn clone(&self) -> Self {
        self.0.sender()
    }
}

impl Drop for RawSender {
    fn drop(&mut self) {
        if self.0.label.is_service() {
            return;
        }
        if std::thread::panicking() {
            self.0.group.note_panic(self.0.route);
        }
        if self.0.senders.fetch_sub(1, Ordering::AcqRel) == 1 {
            let state = &mut *self.0.group.engine.lock();
            state.channels.close_senders(&mut state.links, self.0.route);
        }
    }
}

impl Drop for RawReceiver {
    fn drop(&mut self) {
        if !self.0.label.is_service() {
            let state = &mut *self.0.group.engine.lock();
            state.channels.close_receiver(&mut state.links, self.0.route);
        }
    }
}
