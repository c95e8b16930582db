//! Serving an actor's requests, and accounting for every `tell` among them.

use std::{any::type_name, fmt, mem, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use parking_lot::Mutex;
use rankwire_base::{error::Cause, log};
use rankwire_codec::Encoded;
use rankwire_core::{
    channel::{Replying, Service},
    group::{Group, Unseen, Work},
    threads::panic_text,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::SetOnce;

use super::{
    Actor, ActorOptions, Responder,
    envelope::{self, NO_REPLY},
};
use crate::{
    Error, ErrorKind, Result,
    message::{Raw, decode},
};

tokio::task_local! {
    static IN_HANDLER: ();
}

/// Whether the caller is an actor, which `close` must not wait for.
pub(crate) fn is_in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

/// Accounts for what was told to the actors that this rank never spawned.
pub(crate) fn discard_unserved(group: &Arc<Group>) {
    let names = Service::unserved(group);
    for service in names.iter().filter_map(|name| Service::serve(group, name, None).ok()) {
        let mailbox = Arc::new(Mailbox::new(service));
        mailbox.service.seal(&mailbox.cause(ErrorKind::Closed, format_args!("was never spawned")));
        mailbox.discard();
    }
}

/// The member that has made an `ask`, and the tag of that call.
pub(super) type Caller = (usize, u64);

pub(super) struct Mailbox {
    pub service: Service,
    account: Mutex<Account>,
    /// Set once the name is free again.
    pub retired: SetOnce<()>,
}

#[derive(Default)]
struct Account {
    /// The `tell`s that were taken out, and not handled to their end.
    unhandled: usize,
    /// Why the first of them was not.
    refusal: Option<Cause>,
    /// Whether `stopped` has answered, so that `close` need not.
    is_reported: bool,
    is_drained: bool,
    is_retired: bool,
    loss: Option<Unseen>,
    /// Whose `ask` the handler has, and whose `stop` waits for the mailbox to empty.
    handling: Option<Caller>,
    stopper: Option<Caller>,
    /// The last handler's reply, which advances while the next request is awaited.
    replying: Replying,
    restarts: usize,
}

impl Mailbox {
    pub fn new(service: Service) -> Self {
        Self { service, account: Mutex::default(), retired: SetOnce::new() }
    }

    pub fn group(&self) -> &Arc<Group> {
        self.service.requests.group()
    }

    pub fn name(&self) -> &str {
        self.service.requests.name()
    }

    /// What happened to the actor, as its callers hear it.
    pub fn cause(&self, kind: ErrorKind, what: fmt::Arguments<'_>) -> Cause {
        let (group, name) = (self.group(), self.name());
        let message = format!("the actor {name:?} of {} {what}", group.describe(group.rank()));
        Cause::new(kind, group.engine().rank(), message)
    }

    pub fn refuse_callers(&self) {
        self.service.stop_replying(&self.service.stop_cause());
    }

    pub fn is_handling(&self, caller: Caller) -> bool {
        self.account.lock().handling == Some(caller)
    }

    pub fn restarts(&self) -> usize {
        self.account.lock().restarts
    }

    /// The first `tell` that was refused. The caller answers for all that go unhandled.
    pub fn take_over_reporting(&self) -> Option<Cause> {
        let mut account = self.account.lock();
        account.is_reported = true;
        if let Some(loss) = account.loss.take() {
            loss.see();
        }
        account.refusal.take()
    }

    /// The next request and its sender, until the mailbox is sealed and empty.
    async fn next(&self) -> Result<Option<(usize, Encoded)>> {
        match self.service.mailbox.receive_any(Raw::default()).await {
            // A request has failed its checksum.
            Err(error) if error.kind() == ErrorKind::Transport => {
                self.account.lock().unhandled += 1;
                Err(error)
            }
            Err(error) if error.kind() != ErrorKind::InvalidArgument => {
                self.account.lock().is_drained = true;
                Ok(None)
            }
            received => received.map(Some),
        }
    }

    /// Runs what `make` gives until it is stopped, or panics more often than the `options` allow.
    pub async fn serve<A: Actor>(
        self: &Arc<Self>,
        mut options: ActorOptions,
        mut make: impl FnMut() -> A,
    ) -> Result<A, Cause> {
        let cause = loop {
            let mut is_made = false;
            // Unwinding drops the state, so its senders tell their receivers of the panic.
            let serving = IN_HANDLER.scope((), async {
                let mut actor = make();
                is_made = true;
                self.handle_all(&mut actor).await.map(|()| actor)
            });
            let cause = match AssertUnwindSafe(serving).catch_unwind().await {
                Ok(Ok(actor)) => return Ok(actor),
                Ok(Err(error)) => {
                    break self
                        .cause(ErrorKind::ActorFailed, format_args!("cannot go on: {error}"));
                }
                Err(panic) => self.cause(
                    ErrorKind::ActorFailed,
                    format_args!("panicked: {}", panic_text(&*panic)),
                ),
            };
            if !is_made || !options.allow_restart() {
                break cause;
            }
            self.note_restart(cause);
        };
        self.service.stop_replying(&cause);
        self.account.lock().refusal.get_or_insert_with(|| cause.clone());
        Err(cause)
    }

    fn note_restart(&self, mut cause: Cause) {
        cause.message += ". It is restarted";
        log!(WARN, "{}", cause.message);
        let mut account = self.account.lock();
        account.restarts += 1;
        let Some(caller) = account.handling.take() else {
            return account.unhandled = account.unhandled.saturating_sub(1);
        };
        drop(account);
        self.answer(caller, Err(cause)).send_now();
    }

    async fn handle_all<A: Actor>(self: &Arc<Self>, actor: &mut A) -> Result<()> {
        loop {
            let (replying, is_stopping) = {
                let account = &mut *self.account.lock();
                account.handling = None;
                (mem::take(&mut account.replying), account.stopper.is_some())
            };
            let Some((from, bytes)) = replying.until(self.next()).await? else { break };
            match envelope::open_request(&bytes) {
                (NO_REPLY, Some(message)) => self.handle_tell(actor, from, message).await,
                (tag, _) if is_stopping => {
                    self.answer((from, tag), Err(self.service.stop_cause())).send_now()
                }
                (tag, None) => {
                    self.service.seal(&self.service.stop_cause());
                    self.account.lock().stopper = Some((from, tag));
                }
                (tag, Some(message)) => self.handle_ask(actor, (from, tag), message).await,
            }
        }
        let stopper = self.account.lock().stopper.take();
        if let Some(caller) = stopper {
            let confirming = self.answer(caller, Ok(envelope::wrap::<()>(caller.1, None)?));
            // Whoever hears that it has stopped finds its name free.
            self.retire();
            confirming.send_now();
        }
        Ok(())
    }

    fn read<A: Actor>(&self, from: usize, bytes: &[u8]) -> Result<A::Message, Cause> {
        decode(self.group(), bytes).map_err(|reason| {
            let (actor, sender) = (type_name::<A>(), self.group().describe(from));
            let what =
                format_args!("is a {actor}, and cannot take a message of {sender}: {reason}");
            Cause {
                origin: Some(self.group().members()[from]),
                ..self.cause(ErrorKind::Mismatch, what)
            }
        })
    }

    async fn handle_tell<A: Actor>(&self, actor: &mut A, from: usize, bytes: &[u8]) {
        self.account.lock().unhandled += 1;
        match self.read::<A>(from, bytes) {
            Ok(message) => {
                actor.handle(from, message).await;
                self.account.lock().unhandled -= 1;
            }
            Err(cause) => {
                // The error may be a long time coming.
                if self.account.lock().refusal.is_none() {
                    log!(WARN, "{}", cause.message);
                }
                self.account.lock().refusal.get_or_insert(cause);
            }
        }
    }

    async fn handle_ask<A: Actor>(self: &Arc<Self>, actor: &mut A, caller: Caller, bytes: &[u8]) {
        self.account.lock().handling = Some(caller);
        let origin = Some(self.group().engine().rank());
        let message = match self.read::<A>(caller.0, bytes) {
            Ok(message) => message,
            Err(cause) => return self.answer(caller, Err(Cause { origin, ..cause })).send_now(),
        };
        actor.handle_ask(caller.0, message, Responder::new(self.clone(), caller)).await;
    }

    pub fn reply<R: Serialize + DeserializeOwned>(&self, caller: Caller, reply: &R) -> Replying {
        let refusal = |error: Error| {
            self.cause(error.kind(), format_args!("has handled the message, but {error}"))
        };
        self.answer(caller, envelope::wrap(caller.1, Some(reply)).map_err(refusal))
    }

    /// For a handler that is about to return.
    pub fn reply_next<R: Serialize + DeserializeOwned>(&self, caller: Caller, reply: &R) {
        let replying = self.reply(caller, reply);
        self.account.lock().replying = replying;
    }

    pub fn answer(&self, (to, tag): Caller, answer: Result<Encoded, Cause>) -> Replying {
        self.service.reply(to, answer.unwrap_or_else(|cause| envelope::failure(tag, &cause)))
    }

    /// Ends the mailbox. The progress thread counts the `tell`s that are left in it.
    pub fn discard(self: &Arc<Self>) {
        let group = self.group();
        if group.check_process().is_err() {
            return;
        }
        if self.account.lock().is_drained {
            return self.retire();
        }
        self.refuse_callers();
        let (mailbox, working) = (self.clone(), group.begin_work(Work::Delivery));
        group.engine().spawn(async move {
            while let Ok(Some((_, bytes))) = mailbox.next().await {
                let is_tell = envelope::open_request(&bytes).0 == NO_REPLY;
                mailbox.account.lock().unhandled += usize::from(is_tell);
            }
            mailbox.retire();
            drop((mailbox, working));
        });
    }

    /// Has `close` answer for the `tell`s that went unhandled.
    fn retire(&self) {
        if mem::replace(&mut self.account.lock().is_retired, true) {
            return;
        }
        self.service.retire(&self.service.stop_cause());
        let account = &mut *self.account.lock();
        if let (unhandled @ 1.., false) = (account.unhandled, account.is_reported) {
            let what = format_args!(
                "has not handled {unhandled} of the messages that it was told. \
                 Spawn it, and keep its `Running` until it has stopped or the group is closed"
            );
            let cause =
                account.refusal.clone().unwrap_or_else(|| self.cause(ErrorKind::Cancelled, what));
            account.loss = Some(self.group().backlog().report_loss(cause.into_error(None)));
        }
        let _ = self.retired.set(());
    }
}
