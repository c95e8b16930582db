//! Calling an actor.

use std::{
    cell::RefCell,
    fmt,
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rankwire_core::{channel::Service, error::invalid, group::Group};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    Actor,
    envelope::{self, NO_REPLY, Protocol},
};
use crate::{Comm, ErrorKind, Result, message::decode};

/// A reference to an actor on some rank.
///
/// A rank's messages to an actor are handled in the order in which they were called. They wait for
/// an actor that is not spawned yet, within that rank's `RANKWIRE_BUFFER`. A reference can be sent
/// inside a message, and works on any rank that has the actor's group open.
pub struct ActorRef<A: Actor> {
    address: Arc<Address>,
    /// `None` if it was decoded on a rank outside its group.
    service: Option<Arc<Service>>,
    /// Made on first use: an actor's message may hold a reference to its own type.
    protocol: Arc<std::sync::OnceLock<Protocol<A>>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "ActorRef")]
struct Address {
    group: u64,
    rank: u64,
    name: String,
}

thread_local! {
    static DECODING_IN: RefCell<Option<Arc<Group>>> = const { RefCell::new(None) };
}

/// Runs `decode` so that the references it meets belong to the rank that has `group`.
pub(crate) fn decoding_in<T>(group: &Arc<Group>, decode: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<Group>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            DECODING_IN.set(self.0.take());
        }
    }

    let _restore = Restore(DECODING_IN.replace(Some(group.clone())));
    decode()
}

impl Comm {
    /// A reference to the actor called `name` on `rank`. This is local, and does not wait for it.
    ///
    /// # Errors
    /// `InvalidArgument` if `rank` is out of range, or as for [`channel`](Self::channel).
    pub fn actor<A: Actor>(&self, rank: usize, name: &str) -> Result<ActorRef<A>> {
        let protocol = Arc::new(Protocol::new()?.into());
        let service = Some(Arc::new(Service::find(&self.group, rank, name)?));
        let address = Address { group: self.group.id(), rank: rank as u64, name: name.to_owned() };
        Ok(ActorRef { address: Arc::new(address), service, protocol })
    }
}

fn new_tag() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(NO_REPLY);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// Has the reply of an `ask` that was dropped thrown away.
struct Unclaimed<'a> {
    service: &'a Arc<Service>,
    tag: Option<u64>,
}

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        if let Some(tag) = self.tag {
            self.service.forgo_reply(tag);
        }
    }
}

impl<A: Actor> ActorRef<A> {
    /// The rank that the actor is on, in its group.
    pub fn rank(&self) -> usize {
        self.address.rank as usize
    }

    fn parts(&self) -> Result<(&Arc<Service>, &Protocol<A>)> {
        let service = self.service.as_ref().ok_or_else(|| {
            invalid(format!(
                "the actor {:?} belongs to a group that this rank does not have open",
                self.address.name
            ))
        })?;
        if let Some(protocol) = self.protocol.get() {
            return Ok((service, protocol));
        }
        let protocol = Protocol::new()?;
        Ok((service, self.protocol.get_or_init(|| protocol)))
    }

    /// Sends `message`, and does not wait for it to be handled.
    ///
    /// # Errors
    /// Once this rank has heard that the actor stopped, `Closed`, or `ActorFailed` if it panicked.
    /// `PeerLost` if its rank has died. If the actor takes another type, its rank logs a warning.
    ///
    /// # Cancel safety
    /// A dropped call delivers the whole message or none of it.
    #[track_caller]
    pub fn tell(
        &self,
        message: &A::Message,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, A> {
        let queued = self.queue(NO_REPLY, Some(message));
        async move {
            let sending = queued?;
            self.parts()?.0.catch_up().await;
            sending.await
        }
    }

    /// Sends `message` and waits for the reply. Any number may be in flight.
    ///
    /// # Errors
    /// `Closed` if the actor stops first, `ActorFailed` if it has panicked, `PeerLost` if its rank has
    /// died, and `Mismatch` if it has other types.
    ///
    /// # Cancel safety
    /// A dropped call delivers the whole message or none of it, and its reply is thrown away.
    #[track_caller]
    pub fn ask(
        &self,
        message: &A::Message,
    ) -> impl Future<Output = Result<A::Reply>> + Send + use<'_, A> {
        self.call(Some(message), |protocol, group, reply| decode(&protocol.reply, group, reply))
    }

    /// Stops the actor after this rank's earlier messages, and waits for that.
    ///
    /// # Errors
    /// As for [`ask`](Self::ask), so `Closed` if it has stopped already.
    ///
    /// # Cancel safety
    /// If the call is dropped, the actor may stop or not.
    #[track_caller]
    pub fn stop(&self) -> impl Future<Output = Result<()>> + Send + use<'_, A> {
        self.call(None, |_, _, _| Ok(()))
    }

    /// Gives a request its place among this rank's.
    #[track_caller]
    fn queue(
        &self,
        tag: u64,
        message: Option<&A::Message>,
    ) -> Result<impl Future<Output = Result<()>> + Send + use<'_, A>> {
        let (service, protocol) = self.parts()?;
        Ok(service.requests.send(service.owner, protocol.request(tag, message)?))
    }

    #[track_caller]
    fn call<T>(
        &self,
        message: Option<&A::Message>,
        read: Read<A, T>,
    ) -> impl Future<Output = Result<T>> + Send + use<'_, A, T> {
        let (tag, site) = (new_tag(), Location::caller());
        let queued = self.queue(tag, message);
        async move {
            queued?.await?;
            let (service, protocol) = self.parts()?;
            let mut unclaimed = Unclaimed { service, tag: Some(tag) };
            let answer = service.reply(tag, site).await;
            unclaimed.tag = None;
            let group = service.requests.group();
            match envelope::open_answer(&answer?)? {
                Ok(reply) => read(protocol, group, reply),
                Err(mut cause) => {
                    if cause.kind == ErrorKind::Mismatch {
                        cause.message += &format!(", but this reference's {}", protocol.describe());
                    }
                    Err(group.error(cause))
                }
            }
        }
    }
}

type Read<A, T> = fn(&Protocol<A>, &Arc<Group>, &[u8]) -> Result<T>;

impl<A: Actor> Clone for ActorRef<A> {
    fn clone(&self) -> Self {
        Self {
            address: self.address.clone(),
            service: self.service.clone(),
            protocol: self.protocol.clone(),
        }
    }
}

impl<A: Actor> Serialize for ActorRef<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.address.serialize(serializer)
    }
}

impl<'de, A: Actor> Deserialize<'de> for ActorRef<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let address = Address::deserialize(deserializer)?;
        let group = DECODING_IN.with_borrow(|context| context.as_ref()?.find(address.group));
        let service = group
            .and_then(|group| Service::find(&group, address.rank as usize, &address.name).ok());
        Ok(Self {
            address: Arc::new(address),
            service: service.map(Arc::new),
            protocol: Arc::default(),
        })
    }
}

impl<A: Actor> fmt::Debug for ActorRef<A> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ActorRef")
            .field("rank", &self.rank())
            .field("name", &self.address.name)
            .finish()
    }
}
