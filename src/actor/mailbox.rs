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

use super::{
    Actor,
    envelope::{self, NO_REPLY},
};
use crate::{
    ErrorKind, Result,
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
    for service in names.iter().filter_map(|name| Service::serve(group, name).ok()) {
        let mailbox = Arc::new(Mailbox::new(service));
        mailbox.service.seal(&mailbox.cause(ErrorKind::Closed, format_args!("was never spawned")));
        mailbox.discard();
    }
}

pub(super) struct Mailbox {
    service: Service,
    account: Mutex<Account>,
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
    loss: Option<Unseen>,
}

impl Mailbox {
    pub fn new(service: Service) -> Self {
        Self { service, account: Mutex::default() }
    }

    pub fn group(&self) -> &Arc<Group> {
        self.service.requests.group()
    }

    pub fn name(&self) -> &str {
        self.service.requests.name()
    }

    /// What happened to the actor, as its callers hear it.
    fn cause(&self, kind: ErrorKind, what: fmt::Arguments<'_>) -> Cause {
        let (group, name) = (self.group(), self.name());
        let message = format!("the actor {name:?} of {} {what}", group.describe(group.rank()));
        Cause::new(kind, group.engine().rank(), message)
    }

    pub fn stop_cause(&self) -> Cause {
        self.service.stop_cause()
    }

    pub fn refuse_callers(&self) {
        self.service.stop_replying(&self.stop_cause());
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
        let receiving = self.service.mailbox.receive(None, Raw::default(), |from, it| (from, it));
        match receiving.await {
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

    /// Runs `actor` until it is stopped, or panics.
    pub async fn serve<A: Actor>(&self, actor: A) -> Result<A, Cause> {
        // Unwinding drops the state, so its senders tell their receivers of the panic.
        let serving = IN_HANDLER.scope((), async move {
            let mut actor = actor;
            self.handle_all(&mut actor).await.map(|()| actor)
        });
        let cause = match AssertUnwindSafe(serving).catch_unwind().await {
            Ok(Ok(actor)) => return Ok(actor),
            Ok(Err(error)) => {
                self.cause(ErrorKind::ActorFailed, format_args!("cannot go on: {error}"))
            }
            Err(panic) => self
                .cause(ErrorKind::ActorFailed, format_args!("panicked: {}", panic_text(&*panic))),
        };
        self.service.stop_replying(&cause);
        self.account.lock().refusal.get_or_insert_with(|| cause.clone());
        Err(cause)
    }

    async fn handle_all<A: Actor>(&self, actor: &mut A) -> Result<()> {
        let (mut stopper, mut replying) = (None, Replying::default());
        while let Some((from, bytes)) = mem::take(&mut replying).until(self.next()).await? {
            match envelope::open_request(&bytes) {
                (NO_REPLY, Some(message)) => self.handle_tell(actor, from, message).await,
                (tag, _) if stopper.is_some() => {
                    replying = self.answer(from, tag, Err(self.stop_cause()))
                }
                (tag, None) => {
                    self.service.seal(&self.stop_cause());
                    stopper = Some((from, tag));
                }
                (tag, Some(message)) => {
                    let answer = self.handle_ask(actor, from, tag, message).await;
                    replying = self.answer(from, tag, answer);
                }
            }
        }
        if let Some((from, tag)) = stopper {
            self.answer(from, tag, Ok(envelope::wrap::<()>(tag, None)?)).until(async {}).await;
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

    async fn handle_ask<A: Actor>(
        &self,
        actor: &mut A,
        from: usize,
        tag: u64,
        bytes: &[u8],
    ) -> Result<Encoded, Cause> {
        let origin = Some(self.group().engine().rank());
        let message = self.read::<A>(from, bytes).map_err(|cause| Cause { origin, ..cause })?;
        let reply = actor.handle(from, message).await;
        envelope::wrap(tag, Some(&reply)).map_err(|error| {
            self.cause(error.kind(), format_args!("has handled the message, but {error}"))
        })
    }

    fn answer(&self, to: usize, tag: u64, answer: Result<Encoded, Cause>) -> Replying {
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
        self.service.retire(&self.stop_cause());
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
    }
}
