//! The bytes of an actor's requests and replies.

use std::any::type_name;

use rankwire_core::{
    codec::{self, Codec, Encoded},
    error::Cause,
};

use super::Actor;
use crate::{Result, message::refused};

/// The tag of a request that wants no reply.
pub(super) const NO_REPLY: u64 = 0;

const MESSAGE: u8 = 0;
const STOP: u8 = 1;
const ANSWERED: u8 = 0;
const FAILED: u8 = 1;

/// The codecs of an actor's two types.
pub(super) struct Protocol<A: Actor> {
    pub message: Codec<A::Message>,
    pub reply: Codec<A::Reply>,
}

pub(super) enum Request<'a> {
    Message(&'a [u8]),
    Stop,
    /// The caller takes the actor for one of other types.
    Foreign,
}

impl<A: Actor> Protocol<A> {
    pub fn new() -> Result<Self> {
        Ok(Self { message: Codec::new().map_err(refused)?, reply: Codec::new().map_err(refused)? })
    }

    /// References to one name may have different types, so each request carries its own.
    fn fingerprint(&self) -> [u8; 8] {
        (self.message.signature().fingerprint ^ self.reply.signature().fingerprint.rotate_left(1))
            .to_le_bytes()
    }

    pub fn describe(&self) -> String {
        let (message, reply) = (self.message.signature(), self.reply.signature());
        format!(
            "{} takes {} and replies with {}",
            type_name::<A>(),
            message.description,
            reply.description
        )
    }

    /// `None` asks the actor to stop.
    pub fn request(&self, tag: u64, message: Option<&A::Message>) -> Result<Encoded> {
        let mut bytes = Encoded::from_slice(&tag.to_le_bytes());
        bytes.extend_from_slice(&self.fingerprint());
        bytes.push(if message.is_some() { MESSAGE } else { STOP });
        if let Some(message) = message {
            self.message.encode(message, &mut bytes).map_err(refused)?;
        }
        Ok(bytes)
    }

    pub fn open_request<'a>(&self, bytes: &'a [u8]) -> (u64, Request<'a>) {
        let Some((tag, rest)) = bytes.split_first_chunk() else {
            return (NO_REPLY, Request::Foreign);
        };
        let request = match rest.strip_prefix(&self.fingerprint()) {
            Some([MESSAGE, message @ ..]) => Request::Message(message),
            Some([STOP]) => Request::Stop,
            _ => Request::Foreign,
        };
        (u64::from_le_bytes(*tag), request)
    }

    /// `None` confirms a stop.
    pub fn answer(&self, tag: u64, reply: Option<&A::Reply>) -> Result<Encoded> {
        let mut bytes = Encoded::from_slice(&tag.to_le_bytes());
        bytes.push(ANSWERED);
        if let Some(reply) = reply {
            self.reply.encode(reply, &mut bytes).map_err(refused)?;
        }
        Ok(bytes)
    }
}

pub(super) fn failure(tag: u64, cause: &Cause) -> Encoded {
    [&tag.to_le_bytes()[..], &[FAILED], &codec::to_bytes(cause)].concat().into()
}

/// The encoded reply, or why the actor gave none.
pub(super) fn open_answer(bytes: &[u8]) -> Result<Result<&[u8], Cause>> {
    match bytes.get(size_of::<u64>()..).unwrap_or_default() {
        [ANSWERED, reply @ ..] => Ok(Ok(reply)),
        other => codec::from_bytes(other.get(1..).unwrap_or_default()).map(Err).map_err(refused),
    }
}
