//! Actors: state on one rank that the others reach by message.

mod envelope;
mod mailbox;
mod options;
mod reference;
mod responder;
mod running;

pub(crate) use mailbox::{discard_unserved, is_in_handler};
pub use options::ActorOptions;
pub use reference::ActorRef;
pub use responder::Responder;
pub use running::Running;
use serde::{Serialize, de::DeserializeOwned};

/// State that handles one message at a time.
///
/// ```
/// use rankwire::prelude::*;
///
/// struct Counter(u64);
///
/// impl Actor for Counter {
///     type Message = u64;
///     type Reply = u64;
///
///     async fn handle(&mut self, _from: usize, add: u64) -> u64 {
///         self.0 += add;
///         self.0
///     }
/// }
///
/// # rankwire::block_on(rankwire::local(1, |world| async move {
/// let running = world.spawn_actor("counter", Counter(0))?;
/// let counter = world.actor::<Counter>(0, "counter")?;
/// counter.tell(&1).await?;
/// assert_eq!(counter.ask(&1).await?, 2);
/// counter.stop().await?;
/// assert_eq!(running.stopped().await?.0, 2);
/// # Ok(()) })).unwrap();
/// ```
pub trait Actor: Send + Sized + 'static {
    /// What it is sent.
    type Message: Serialize + DeserializeOwned + Send + 'static;
    /// What it answers an [`ask`](ActorRef::ask) with.
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    /// Handles a message from rank `from` of the actor's group.
    ///
    /// A panic stops the actor, unless it is [restarted](ActorOptions::restart), and is `ActorFailed` for
    /// its callers. The rank lives on.
    fn handle(
        &mut self,
        from: usize,
        message: Self::Message,
    ) -> impl Future<Output = Self::Reply> + Send;

    /// Handles an [`ask`](ActorRef::ask). By default it replies with what [`handle`](Self::handle) returns.
    ///
    /// To reply later, override it and keep the `responder`. The actor then goes on to its next message.
    fn handle_ask(
        &mut self,
        from: usize,
        message: Self::Message,
        responder: Responder<Self::Reply>,
    ) -> impl Future<Output = ()> + Send {
        let (mailbox, caller) = responder.defuse();
        async move {
            let reply = self.handle(from, message).await;
            mailbox.reply_next(caller, &reply);
        }
    }
}
