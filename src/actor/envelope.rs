//! The bytes of an actor's requests and replies. Each starts with the tag of its call.

use rankwire_base::error::{Cause, invalid};
use rankwire_codec as codec;
use rankwire_codec::Encoded;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, message::encode};

/// The tag of a request that wants no reply.
pub(super) const NO_REPLY: u64 = 0;

const TAG: usize = size_of::<u64>();
const FAILED: u8 = u8::MAX;

/// A request without a value asks the actor to stop, and a reply without one confirms that.
pub(super) fn wrap<T: Serialize + DeserializeOwned>(
    tag: u64,
    value: Option<&T>,
) -> Result<Encoded> {
    let mut bytes = Encoded::new();
    bytes.extend(&tag.to_le_bytes());
    value.map_or(Ok(()), |value| encode(value, &mut bytes)).map_err(invalid)?;
    Ok(bytes)
}

/// The tag, and the encoded value if there is one.
pub(super) fn open_request(bytes: &[u8]) -> (u64, Option<&[u8]>) {
    match bytes.split_first_chunk() {
        Some((tag, value)) => (u64::from_le_bytes(*tag), Some(value).filter(|it| !it.is_empty())),
        None => (NO_REPLY, Some(bytes)),
    }
}

pub(super) fn failure(tag: u64, cause: &Cause) -> Encoded {
    let mut bytes = Encoded::new();
    // No encoded value starts with that byte.
    bytes.extend(&[&tag.to_le_bytes()[..], &[FAILED], &codec::to_bytes(cause)].concat());
    bytes
}

/// The encoded reply, or why the actor gave none.
pub(super) fn open_answer(bytes: &[u8]) -> Result<Result<&[u8], Cause>> {
    match bytes.get(TAG..).unwrap_or_default() {
        [FAILED, cause @ ..] => {
            codec::from_bytes(cause).map(Err).map_err(|error| invalid(error.to_string()))
        }
        reply => Ok(Ok(reply)),
    }
}
