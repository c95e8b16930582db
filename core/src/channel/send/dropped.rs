//! A send that is dropped after part of it may have reached the receiver's own buffer.
//!
//! Those bytes cannot be taken back, and a shorter message would leave them there. So the library's
//! thread keeps a copy until the receiver has answered the abort, and sends that if it is needed.

use std::ops::Deref;

use super::{Phase, Sending};
use crate::{channel::Endpoint, codec::Signature, frame::Kind, group::Work};

/// Holds the bytes of a send for as long as it runs.
pub(super) struct Guard<'a, E: Deref<Target = Endpoint>> {
    pub sending: &'a mut Sending<E>,
    pub bytes: &'a [u8],
}

impl<E: Deref<Target = Endpoint>> Drop for Guard<'_, E> {
    #[inline]
    fn drop(&mut self) {
        if self.sending.ticket.is_some() {
            self.sending.hand_over(self.bytes.len(), |copy| {
                copy.copy_from_slice(self.bytes);
                true
            });
        }
    }
}

impl<E: Deref<Target = Endpoint>> Sending<E> {
    /// Leaves an unfinished send to the library's thread, if the receiver may have part of it.
    ///
    /// `read` fills a copy of the message, and tells whether it could.
    #[cold]
    pub(super) fn hand_over(&mut self, len: usize, read: impl FnOnce(&mut [u8]) -> bool) {
        let (Phase::Flowing { sequence, .. } | Phase::Offered { sequence, is_lent: true }) =
            self.phase
        else {
            return;
        };
        let Endpoint { group, route, signature, .. } = &*self.endpoint;
        // Only slices are received into the caller's memory.
        let is_slice = signature.fingerprint != Signature::SERDE;
        if self.ticket.is_none() || !is_slice || group.check_process().is_err() {
            return;
        }
        let Ok(mut copy) = bytemuck::try_zeroed_vec(len) else { return };
        if !read(&mut copy) {
            return;
        }
        group.engine.lock().links.notify(self.peer, Kind::Abort, *route, sequence, 1);
        let (sender, working) = (self.endpoint.sender(), group.begin_work(Work::Delivery));
        let mut rest = Sending {
            endpoint: sender.0.clone(),
            peer: self.peer,
            ticket: self.ticket.take(),
            phase: Phase::Aborted,
            site: self.site,
            start: None,
        };
        group.engine.runtime().spawn(async move {
            // A dropped send may deliver nothing.
            let _ = rest.run(&copy).await;
            drop((rest, sender, working));
        });
    }
}
