//! A descriptor that becomes readable when an armed queue gets a completion.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    ptr,
    sync::Arc,
};

use parking_lot::Mutex;
use rankwire_transport_api::alarm;
use tokio::io::Interest;

use super::{device::Device, handle::Handle, sys};
use crate::bell::Bell;

pub struct Channel {
    // Declared before the device, so that it ends first.
    pub channel: Handle<sys::CompChannel>,
    pub device: Arc<Device>,
    /// By each queue's tag.
    pub bells: Mutex<HashMap<usize, Arc<Bell>>>,
}

impl Channel {
    /// The current runtime then rings the bells.
    pub fn new(device: Arc<Device>) -> io::Result<Arc<Self>> {
        let Device { verbs, context, .. } = &*device;
        // SAFETY: the context is open, and is kept with the channel.
        let channel = unsafe {
            let channel = (verbs.create_comp_channel)(context.as_ptr());
            Handle::new("ibv_create_comp_channel", channel, verbs.destroy_comp_channel)
        }?;
        let channel = Arc::new(Self { channel, device, bells: Mutex::default() });
        crate::os::set_nonblocking(&channel)?;
        // Only an armed queue has events, so this costs nothing while a task polls.
        let events = alarm::register(channel.clone(), Interest::READABLE)?;
        tokio::spawn(async move {
            while let Ok(mut ready) = events.readable().await {
                ready.clear_ready();
                while let Some(tag) = events.get_ref().next_event() {
                    let bell = events.get_ref().bells.lock().get(&tag).cloned();
                    bell.inspect(|bell| bell.ring());
                }
            }
        });
        Ok(channel)
    }

    /// The tag of a queue that has had its event, if there is one.
    fn next_event(&self) -> Option<usize> {
        let (verbs, mut queue, mut tag) = (self.device.verbs, ptr::null_mut(), 0);
        // SAFETY: the channel is valid. A queue is not destroyed until its events are acknowledged.
        unsafe {
            ((verbs.get_cq_event)(self.channel.as_ptr(), &mut queue, &mut tag) == 0).then(|| {
                (verbs.ack_cq_events)(queue, 1);
                tag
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
