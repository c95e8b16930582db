//! Running an actor.

use std::{mem, pin::pin, sync::Arc};

use derive_more::Debug;
use futures_util::future::{Either, select};
use rankwire_base::error::Cause;
use rankwire_core::{channel::Service, group::Work, threads};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::oneshot,
};

use super::{Actor, ActorOptions, mailbox::Mailbox};
use crate::{Comm, Result};

/// An actor that runs on this rank. Dropping this stops it, also in the middle of a message.
///
/// A [`tell`](super::ActorRef::tell) that gave `Ok` is never lost in silence. If one goes unhandled,
/// [`stopped`](Self::stopped) is an error, and until that has answered, [`Comm::close`] is.
#[derive(Debug)]
#[must_use = "dropping it stops the actor"]
#[debug("Running({:?})", mailbox.name())]
pub struct Running<A> {
    mailbox: Arc<Mailbox>,
    outcome: Option<oneshot::Receiver<Result<A, Cause>>>,
}

impl Comm {
    /// Starts `actor` on this rank under `name`. This is local.
    ///
    /// It runs beside the caller: as a task of the current tokio runtime if that has worker threads.
    /// The actors of a current-thread runtime share another thread, and without a runtime each has its own.
    ///
    /// # Errors
    /// `InvalidArgument` if an actor of this rank and group has `name` and has not ended, or as for
    /// [`channel`](Self::channel). `Closed` once the group has begun to close.
    ///
    /// A name is free again once [`stop`](super::ActorRef::stop) or [`stopped`](Running::stopped) has
    /// returned. References to the earlier actor then reach the new one.
    pub fn spawn_actor<A: Actor>(&self, name: &str, actor: A) -> Result<Running<A>> {
        let mut actor = Some(actor);
        self.spawn_actor_with(name, ActorOptions::new(), move || {
            actor.take().expect("it is never restarted")
        })
    }

    /// Like [`spawn_actor`](Self::spawn_actor), with `options`. `make` gives the actor's state, at first
    /// and at each restart. If it panics, the actor stops for good.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rankwire::{ActorOptions, prelude::*};
    /// struct Divider;
    ///
    /// impl Actor for Divider {
    ///     type Message = u32;
    ///     type Reply = u32;
    ///
    ///     async fn handle(&mut self, _from: usize, by: u32) -> u32 {
    ///         12 / by
    ///     }
    /// }
    ///
    /// # rankwire::block_on(rankwire::local(1, |world| async move {
    /// let options = ActorOptions::new().restart(3, Duration::from_secs(60)).mailbox(1 << 20);
    /// let running = world.spawn_actor_with("divider", options, || Divider)?;
    /// let divider = world.actor::<Divider>(0, "divider")?;
    /// assert_eq!(divider.ask(&0).await.unwrap_err().kind(), ErrorKind::ActorFailed);
    /// assert_eq!((divider.ask(&4).await?, running.restarts()), (3, 1));
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for `spawn_actor`.
    pub fn spawn_actor_with<A: Actor>(
        &self,
        name: &str,
        options: ActorOptions,
        make: impl FnMut() -> A + Send + 'static,
    ) -> Result<Running<A>> {
        let mailbox = Arc::new(Mailbox::new(Service::serve(&self.group, name, options.capacity)?));
        let (mut report, outcome) = oneshot::channel();
        let running = Running { mailbox: mailbox.clone(), outcome: Some(outcome) };
        // It is seen to however the task ends, also when its runtime drops it.
        let mailbox = scopeguard::guard(mailbox, |mailbox| mailbox.discard());
        let ending = (mailbox, self.group.begin_work(Work::Other));
        // Only now, so that a `close` on another thread either seals the mailbox or is seen here.
        self.group.check_open()?;
        let task = async move {
            let serving = ending.0.serve(options, make);
            let ended = match select(pin!(report.closed()), pin!(serving)).await {
                Either::Left(_) => return,
                Either::Right((ended, _)) => ended,
            };
            drop(ending);
            let _ = report.send(ended);
        };
        let engine = self.group.engine();
        match Handle::try_current() {
            Ok(current)
                if current.runtime_flavor() == RuntimeFlavor::CurrentThread
                    && !engine.is_simulated() =>
            {
                drop(engine.actors.runtime()?.spawn(task))
            }
            Ok(current) => drop(current.spawn(task)),
            Err(_) => drop(threads::spawn_runtime("rankwire actor", task)?),
        }
        Ok(running)
    }
}

impl<A> Running<A> {
    /// How often the actor has been [restarted](ActorOptions::restart).
    pub fn restarts(&self) -> usize {
        self.mailbox.restarts()
    }

    /// Waits until the actor is [stopped](super::ActorRef::stop), and returns its state.
    ///
    /// Closing the group stops it too. Either way it first handles every `tell` that has given `Ok`.
    ///
    /// # Errors
    /// `Mismatch` if it was told a message of another type. `ActorFailed` with the panic's text, if
    /// a handler panicked. `Closed` if its runtime has shut down.
    ///
    /// # Cancel safety
    /// Dropping the future stops the actor.
    pub async fn stopped(self) -> Result<A> {
        let (actor, outcome) = self.recover().await;
        outcome.map(|()| actor.expect("only an error takes the state"))
    }

    /// Like [`stopped`](Self::stopped), and gives the state back after a `Mismatch` too.
    pub async fn recover(mut self) -> (Option<A>, Result<()>) {
        let group = self.mailbox.group().clone();
        if let Err(error) = group.check_process() {
            return (None, Err(error));
        }
        let ended = self.outcome.as_mut().expect("only the drop takes it").await;
        self.mailbox.retired.wait().await;
        let unhandled = self.mailbox.take_over_reporting();
        match ended.unwrap_or_else(|_| Err(self.mailbox.service.stop_cause())) {
            Ok(actor) => (Some(actor), unhandled.map_or(Ok(()), |cause| Err(group.error(cause)))),
            Err(cause) => (None, Err(group.error(cause))),
        }
    }
}

impl<A> Drop for Running<A> {
    fn drop(&mut self) {
        match self.mailbox.group().check_process() {
            Ok(()) => self.mailbox.refuse_callers(),
            // That would wake the parent's runtime.
            Err(_) => mem::forget(self.outcome.take()),
        }
    }
}
