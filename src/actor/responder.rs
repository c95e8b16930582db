//! Answering an `ask` after its handler has returned.

use std::{marker::PhantomData, sync::Arc, thread};

use derive_more::Debug;
use serde::{Serialize, de::DeserializeOwned};

use super::mailbox::{Caller, Mailbox, is_in_handler};
use crate::ErrorKind;

/// The right to answer one `ask`, from [`Actor::handle_ask`](super::Actor::handle_ask).
///
/// It may be kept in the actor's state, or moved to another task. If it is dropped, the caller gets
/// `Cancelled`, or `ActorFailed` if a panic dropped it. If the actor stops first, the caller gets `Closed`.
#[derive(Debug)]
#[must_use = "dropping it fails the caller's `ask`"]
#[debug("Responder {{ .. }}")]
pub struct Responder<R> {
    owed: Option<(Arc<Mailbox>, Caller)>,
    reply: PhantomData<fn(R)>,
}

impl<R: Serialize + DeserializeOwned> Responder<R> {
    pub(super) fn new(mailbox: Arc<Mailbox>, caller: Caller) -> Self {
        Self { owed: Some((mailbox, caller)), reply: PhantomData }
    }

    /// Sends the reply, without waiting. If it cannot be encoded, the caller gets that error.
    pub fn send(self, reply: &R) {
        let (mailbox, caller) = self.defuse();
        mailbox.reply(caller, reply).send_now();
    }

    /// Leaves the answer to whoever has the parts.
    pub(super) fn defuse(mut self) -> (Arc<Mailbox>, Caller) {
        self.owed.take().expect("only using it up takes them")
    }
}

impl<R> Drop for Responder<R> {
    fn drop(&mut self) {
        let Some((mailbox, caller)) = self.owed.take() else { return };
        let cause = match thread::panicking() {
            _ if mailbox.group().check_process().is_err() => return,
            // That caller gets the panic's text, once it is caught.
            true if is_in_handler() && mailbox.is_handling(caller) => return,
            true => {
                mailbox.cause(ErrorKind::ActorFailed, format_args!("panicked before it replied"))
            }
            false => mailbox.cause(
                ErrorKind::Cancelled,
                format_args!("dropped its `Responder` without a reply"),
            ),
        };
        mailbox.answer(caller, Err(cause)).send_now();
    }
}
