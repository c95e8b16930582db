//! Running an actor.

use std::{any::Any, fmt, panic::AssertUnwindSafe, pin::pin, sync::Arc, thread};

use futures_util::{
    FutureExt,
    future::{Either, select},
};
use rankwire_core::{channel::Service, codec::Encoded, error::Cause, log};
use tokio::{runtime, sync::oneshot};

use super::{
    Actor,
    envelope::{self, NO_REPLY, Protocol, Request},
};
use crate::{
    Comm, ErrorKind, Result,
    message::{Raw, decode},
};

/// An actor that runs on this rank. Dropping this stops it, also in the middle of a message.
#[must_use = "dropping it stops the actor"]
pub struct Running<A> {
    mailbox: Arc<Mailbox>,
    outcome: oneshot::Receiver<Result<A>>,
}

struct Mailbox(Service);

impl Comm {
    /// Starts `actor` on this rank under `name`. This is local.
    ///
    /// It runs as a task of the current tokio runtime, or where there is none, on a thread of its own.
    ///
    /// # Errors
    /// `InvalidArgument` if this rank has used `name` for an actor of this group before, or as for
    /// [`channel`](Self::channel).
    pub fn spawn_actor<A: Actor>(&self, name: &str, actor: A) -> Result<Running<A>> {
        let protocol = Protocol::new()?;
        let mailbox = Arc::new(Mailbox(Service::serve(&self.group, name)?));
        let (mut report, outcome) = oneshot::channel();
        let (running, serving) = (Running { mailbox: mailbox.clone(), outcome }, Retiring(mailbox));
        let task = async move {
            let ended =
                match select(pin!(serving.0.serve(actor, protocol)), pin!(report.closed())).await {
                    Either::Left((ended, _)) => ended,
                    Either::Right(_) => return,
                };
            drop(serving);
            let _ = report.send(ended);
        };
        if let Ok(current) = runtime::Handle::try_current() {
            current.spawn(task);
        } else {
            let own = runtime::Builder::new_current_thread().enable_all().build()?;
            thread::Builder::new()
                .name("rankwire actor".into())
                .spawn(move || own.block_on(task))?;
        }
        Ok(running)
    }
}

impl<A> Running<A> {
    /// Waits until the actor is [stopped](super::ActorRef::stop), and returns its state.
    ///
    /// Closing the group stops it too.
    ///
    /// # Errors
    /// `ActorFailed` with the panic's text, if a handler panicked. `Closed` if its runtime has shut down.
    ///
    /// # Cancel safety
    /// Dropping the future stops the actor.
    pub async fn stopped(mut self) -> Result<A> {
        let ended = (&mut self.outcome).await;
        ended.unwrap_or_else(|_| {
            Err(self.mailbox.0.requests.group().error(self.mailbox.stop_cause()))
        })
    }
}

impl<A> Drop for Running<A> {
    fn drop(&mut self) {
        self.mailbox.0.retire(&self.mailbox.stop_cause());
    }
}

/// Tells the callers however the task ends, also when its runtime drops it.
struct Retiring(Arc<Mailbox>);

impl Drop for Retiring {
    fn drop(&mut self) {
        self.0.0.retire(&self.0.stop_cause());
    }
}

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a value that is not text")
}

impl Mailbox {
    /// What happened to the actor, as its callers hear it.
    fn cause(&self, kind: ErrorKind, what: fmt::Arguments<'_>) -> Cause {
        let (group, name) = (self.0.requests.group(), self.0.requests.name());
        let message = format!("the actor {name:?} of {} {what}", group.describe(group.rank()));
        Cause::new(kind, group.engine().rank(), message)
    }

    fn stop_cause(&self) -> Cause {
        self.cause(ErrorKind::Closed, format_args!("has stopped"))
    }

    async fn serve<A: Actor>(&self, mut actor: A, protocol: Protocol<A>) -> Result<A> {
        let served = AssertUnwindSafe(self.handle_all(&mut actor, &protocol)).catch_unwind().await;
        let cause = match served {
            Ok(outcome) => return outcome.map(|()| actor),
            Err(panic) => {
                self.cause(ErrorKind::ActorFailed, format_args!("panicked: {}", text_of(&*panic)))
            }
        };
        self.0.retire(&cause);
        Err(self.0.requests.group().error(cause))
    }

    async fn handle_all<A: Actor>(&self, actor: &mut A, protocol: &Protocol<A>) -> Result<()> {
        let unfit = |error| {
            self.cause(
                ErrorKind::InvalidArgument,
                format_args!("could not serve a message: {error}"),
            )
        };
        loop {
            let (from, bytes) = match self
                .0
                .mailbox
                .receive(None, Raw::default(), |from, bytes| (from, bytes))
                .await
            {
                Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
                received => received?,
            };
            let (tag, request) = protocol.open_request(&bytes);
            let answer = match request {
                Request::Stop => {
                    // Whoever hears that it has stopped finds it so.
                    self.0.refuse_requests(&self.stop_cause());
                    self.answer(from, tag, protocol.answer(tag, None).map_err(unfit)).await;
                    return Ok(());
                }
                Request::Foreign => Err(self.cause(
                    ErrorKind::Mismatch,
                    format_args!("has other types: {}", protocol.describe()),
                )),
                Request::Message(bytes) => {
                    match decode(&protocol.message, self.0.mailbox.group(), bytes) {
                        Err(error) => Err(unfit(error)),
                        Ok(message) => {
                            let reply = actor.handle(from, message).await;
                            protocol.answer(tag, (tag != NO_REPLY).then_some(&reply)).map_err(unfit)
                        }
                    }
                }
            };
            self.answer(from, tag, answer).await;
        }
    }

    async fn answer(&self, to: usize, tag: u64, answer: Result<Encoded, Cause>) {
        match answer {
            Ok(_) if tag == NO_REPLY => {}
            Err(cause) if tag == NO_REPLY => {
                log!(warn, "a message from rank {to} was dropped: {}", cause.message)
            }
            answer => {
                // A caller that has gone needs no reply.
                let _ = self
                    .0
                    .replies
                    .send(to, answer.unwrap_or_else(|cause| envelope::failure(tag, &cause)))
                    .await;
            }
        }
    }
}

impl<A> fmt::Debug for Running<A> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Running").field(&self.mailbox.0.requests.name()).finish()
    }
}
