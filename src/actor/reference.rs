//! Calling an actor.

use std::{any::type_name, marker::PhantomData, panic::Location, sync::Arc};

use derive_more::Debug;
use rankwire_base::error::invalid;
use rankwire_core::{channel::Service, group::Group};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    Actor,
    envelope::{self, NO_REPLY},
};
use crate::{
    Comm, ErrorKind, Result,
    message::{DECODING_IN, decode},
};

/// A reference to an actor on some rank.
///
/// A rank's messages to an actor are handled in the order in which they were called. They wait for
/// an actor that is not spawned yet, within that rank's `RANKWIRE_BUFFER`. A reference can be sent
/// inside a message, and works on any rank that has the actor's group open.
#[derive(Debug)]
#[debug("ActorRef {{ rank: {}, name: {:?} }}", address.rank, address.name)]
pub struct ActorRef<A: Actor> {
    address: Arc<Address>,
    /// `None` if it was decoded on a rank outside its group.
    service: Option<Arc<Service>>,
    actor: PhantomData<fn(A) -> A>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "ActorRef")]
struct Address {
    group: u64,
    rank: u64,
    name: String,
}

impl Comm {
    /// A reference to the actor called `name` on `rank`. This is local, and does not wait for it.
    ///
    /// # Errors
    /// `InvalidArgument` if `rank` is out of range, or as for [`channel`](Self::channel).
    pub fn actor<A: Actor>(&self, rank: usize, name: &str) -> Result<ActorRef<A>> {
        let service = Some(Arc::new(Service::find(&self.group, rank, name, self.terms.deadline)?));
        let address = Address { group: self.group.id(), rank: rank as u64, name: name.to_owned() };
        Ok(ActorRef { address: Arc::new(address), service, actor: PhantomData })
    }
}

impl<A: Actor> ActorRef<A> {
    /// The rank that the actor is on, in its group.
    pub fn rank(&self) -> usize {
        self.address.rank as usize
    }

    fn service(&self) -> Result<&Arc<Service>> {
        self.service.as_ref().ok_or_else(|| {
            invalid(format!(
                "the actor {:?} belongs to a group that this rank does not have open",
                self.address.name
            ))
        })
    }

    /// Sends `message`, and does not wait for it to be handled.
    ///
    /// After `Ok` it is handled, even if the actor is stopped or its group closed meanwhile. If it
    /// cannot be, as when the actor takes another type, the actor's own rank gets an error: see
    /// [`Running`](super::Running).
    ///
    /// # Errors
    /// Once this rank has heard that the actor stopped, `Closed`, or `ActorFailed` if it panicked.
    /// `PeerLost` if its rank has died.
    ///
    /// # Cancel safety
    /// A dropped call delivers the whole message or none of it.
    #[track_caller]
    pub fn tell(
        &self,
        message: &A::Message,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, A> {
        self.service.iter().for_each(|service| service.reopen());
        let queued = self.queue(NO_REPLY, Some(message));
        async move {
            let sending = queued?;
            self.service()?.catch_up().await?;
            sending.await
        }
    }

    /// Sends `message` and waits for the reply. Any number may be in flight.
    ///
    /// # Errors
    /// `Closed` if the actor stops first, `ActorFailed` if it has panicked, `PeerLost` if its rank has
    /// died, and `Mismatch` if it has other types. From a member's call of [`shrink`](Comm::shrink)
    /// until this rank's own, the error of the group.
    ///
    /// After an error the message has not been handled, unless the actor ended in the middle of it,
    /// this rank closed the group, the call timed out after its turn had come, or the error says
    /// that only the reply could not be carried.
    ///
    /// # Cancel safety
    /// A dropped call, as one that has timed out, is taken back unless its turn has come by the time
    /// that the actor's rank hears of it. Otherwise it is handled, and its reply is thrown away.
    #[track_caller]
    pub fn ask(
        &self,
        message: &A::Message,
    ) -> impl Future<Output = Result<A::Reply>> + Send + use<'_, A> {
        self.call(Some(message), decode)
    }

    /// Stops the actor after this rank's earlier messages and every rank's finished `tell`s, and waits
    /// for that.
    ///
    /// # Errors
    /// As for [`ask`](Self::ask), so `Closed` if it has stopped already.
    ///
    /// # Cancel safety
    /// If the call is dropped, the actor may stop or not.
    #[track_caller]
    pub fn stop(&self) -> impl Future<Output = Result<()>> + Send + use<'_, A> {
        self.call(None, |_, _| Ok(()))
    }

    /// Gives a request its place among this rank's.
    #[track_caller]
    fn queue(
        &self,
        tag: u64,
        message: Option<&A::Message>,
    ) -> Result<impl Future<Output = Result<()>> + Send + use<'_, A>> {
        let service = self.service()?;
        Ok(service.requests.send(service.owner, envelope::wrap(tag, message)?))
    }

    #[track_caller]
    fn call<T>(
        &self,
        message: Option<&A::Message>,
        read: fn(&Arc<Group>, &[u8]) -> Result<T, String>,
    ) -> impl Future<Output = Result<T>> + Send + use<'_, A, T> {
        let site = Location::caller();
        let queued = match self.service().and_then(|service| Ok((service, service.is_revocable()?)))
        {
            Ok((service, is_revocable)) => {
                service.reopen();
                let due = service.expect_reply();
                self.queue(due.tag, message).map(|sending| (sending, due, is_revocable))
            }
            Err(error) => Err(error),
        };
        async move {
            let (sending, due, is_revocable) = queued?;
            sending.await?;
            let (service, answer) = (self.service()?, due.take(site, is_revocable).await);
            let group = service.requests.group();
            let mut cause = match envelope::open_answer(&answer?)?.map(|reply| read(group, reply)) {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(reason)) => {
                    let (name, owner) = (&self.address.name, service.owner);
                    let message = format!(
                        "the actor {name:?} of {} has handled the message, but its reply is of \
                         another type: {reason}",
                        group.describe(owner)
                    );
                    group.cause(ErrorKind::Mismatch, owner, message)
                }
                Err(cause) => cause,
            };
            if cause.kind == ErrorKind::Mismatch {
                cause.message += &format!(". This reference takes it for a {}", type_name::<A>());
            }
            Err(group.error(cause))
        }
    }
}

impl<A: Actor> Clone for ActorRef<A> {
    fn clone(&self) -> Self {
        Self { address: self.address.clone(), service: self.service.clone(), actor: PhantomData }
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
        let find = || DECODING_IN.with(|context| context.find(address.group));
        let group = DECODING_IN.is_set().then(find).flatten();
        let service = group.and_then(|group| {
            Service::find(&group, address.rank as usize, &address.name, Default::default()).ok()
        });
        Ok(Self { address: Arc::new(address), service: service.map(Arc::new), actor: PhantomData })
    }
}
