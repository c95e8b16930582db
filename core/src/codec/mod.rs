//! Turns serde values into bytes and back, and tells whether two programs mean the same type.
//!
//! The bytes are bincode's, which carry neither names nor types. So that a receiver never makes a
//! wrong value of them:
//!
//! - [`Codec::new`] traces what the type's `Deserialize` reads. That gives the [`Signature`].
//! - [`Codec::encode`] audits what a value's `Serialize` writes against that trace.
//! - Where the trace cannot settle it, `encode` also decodes its own output and compares.
//! - [`Codec::decode`] bounds nesting and allocation whatever the bytes claim.

mod audit;
mod describe;
mod fingerprint;
mod guard;
mod limits;
mod schema;
mod signature;
#[cfg(test)]
mod tests;
mod trace;
mod wire;

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::audit::Objection;
pub use self::limits::{MAX_DEPTH, MAX_EMPTY_ELEMENTS, MAX_PROTOCOL_BYTES};
use self::schema::Schema;
pub use self::signature::Signature;
use self::trace::Outcome;

/// An encoded message. A small one allocates nothing.
pub type Encoded = smallvec::SmallVec<[u8; 128]>;

/// Why a type or a value cannot be carried. The text names the type, the cause and the remedy.
#[derive(Debug)]
pub struct CodecError(pub String);

impl CodecError {
    #[cold]
    fn new<T>(action: &str, reason: impl fmt::Display) -> Self {
        Self(format!("cannot {action} `{}`: {reason}", type_name::<T>()))
    }
}

impl fmt::Display for CodecError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for CodecError {}

/// Encodes and decodes values of one type.
pub struct Codec<T> {
    traced: Arc<Traced>,
    value: PhantomData<fn() -> T>,
}

struct Traced {
    signature: Signature,
    /// `None` if the type rejects the values that tracing offers it.
    schema: Option<Schema>,
}

impl<T: Serialize + DeserializeOwned + 'static> Codec<T> {
    /// Traces `T` on the first call in the process, and is cheap afterwards.
    ///
    /// # Errors
    ///
    /// If `T` needs a self-describing format: untagged, internally tagged and adjacently tagged
    /// enums, and flattened fields.
    pub fn new() -> Result<Self, CodecError> {
        static CACHE: RwLock<BTreeMap<TypeId, Arc<Traced>>> = RwLock::new(BTreeMap::new());
        if let Some(traced) = CACHE.read().get(&TypeId::of::<T>()) {
            return Ok(Self { traced: traced.clone(), value: PhantomData });
        }
        // Tracing runs the user's code, so it holds no lock.
        let schema = match trace::trace::<T>() {
            Outcome::Traced(schema) => Some(schema),
            Outcome::Opaque => None,
            Outcome::Unsupported(reason) => return Err(CodecError::new::<T>("carry", reason)),
        };
        let signature = Signature::of_serde(type_name::<T>(), schema.as_ref());
        let traced = Arc::new(Traced { signature, schema });
        let traced = CACHE.write().entry(TypeId::of::<T>()).or_insert(traced).clone();
        Ok(Self { traced, value: PhantomData })
    }

    /// What the two ends of a channel compare.
    pub fn signature(&self) -> &Signature {
        &self.traced.signature
    }

    /// Appends `value` to `out`. This calls the value's `Serialize` more than once.
    ///
    /// # Errors
    ///
    /// If the receiver would not get the same value back, or would refuse it for exceeding
    /// [`MAX_DEPTH`] or [`MAX_EMPTY_ELEMENTS`]. `out` is then as it was.
    pub fn encode(&self, value: &T, out: &mut Encoded) -> Result<(), CodecError> {
        let start = out.len();
        self.append(value, out).map_err(|reason| {
            out.truncate(start);
            CodecError::new::<T>("encode", reason)
        })
    }

    /// Decodes the value that takes up all of `bytes`.
    ///
    /// # Errors
    ///
    /// If they are not exactly one value of `T` within the limits.
    pub fn decode(&self, bytes: &[u8]) -> Result<T, CodecError> {
        decode(bytes)
    }

    fn append(&self, value: &T, out: &mut Encoded) -> Result<(), String> {
        let schema = self.traced.schema.as_ref();
        let (elements, proven) = match audit::audit(value, schema) {
            Ok(elements) => (elements, schema.is_some()),
            Err(Objection::Unproven) => (audit::audit(value, None)?, false),
            Err(refusal) => return Err(refusal.into()),
        };
        let start = out.len();
        wire::write(value, out)?;
        let bytes = &out[start..];
        if elements > limits::max_elements(bytes.len()) {
            return Err(limits::too_many_empty_elements());
        }
        if proven { Ok(()) } else { rehearse::<T>(bytes) }
    }
}

impl<T> Clone for Codec<T> {
    fn clone(&self) -> Self {
        Self { traced: self.traced.clone(), value: PhantomData }
    }
}

impl<T> fmt::Debug for Codec<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Codec").field(&self.traced.signature.description).finish()
    }
}

/// Encodes one of the library's own protocol messages, with no tracing and no audit.
///
/// # Panics
///
/// If the value's `Serialize` fails, which a plain derived one never does.
pub fn to_bytes<T: Serialize>(value: &T) -> Vec<u8> {
    let mut out = Encoded::new();
    if let Err(reason) = wire::write(value, &mut out) {
        panic!("{}", CodecError::new::<T>("encode", reason));
    }
    out.into_vec()
}

/// Decodes one of the library's own protocol messages, which takes up all of `bytes`.
///
/// # Errors
///
/// As [`Codec::decode`], and if there are more than [`MAX_PROTOCOL_BYTES`].
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    if bytes.len() > MAX_PROTOCOL_BYTES {
        let reason = format!(
            "its {} bytes exceed the {MAX_PROTOCOL_BYTES} of a protocol message; check that both \
             ends run the same version",
            bytes.len()
        );
        return Err(CodecError::new::<T>("decode", reason));
    }
    decode(bytes)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    wire::read(bytes).map_err(|cause| {
        let reason = format!("{cause}; check that both ends define the type alike");
        CodecError::new::<T>("decode", reason)
    })
}

/// Does what the receiver will do, and checks that its value encodes to the same bytes.
fn rehearse<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<(), String> {
    const REMEDY: &str = "make `Serialize` and `Deserialize` mirror each other, with no skipped \
                          fields or variants, no `flatten` and no untagged or `tag` enums";
    let received: T = wire::read(bytes)
        .map_err(|cause| format!("the receiver could not decode it ({cause}); {REMEDY}"))?;
    let mut again = Encoded::with_capacity(bytes.len());
    // A hash map comes back in another order, so only the counts of each byte can be compared.
    if wire::write(&received, &mut again).is_ok()
        && (*again == *bytes || counts(&again) == counts(bytes))
    {
        return Ok(());
    }
    Err(format!("the receiver would get a different value; {REMEDY}"))
}

fn counts(bytes: &[u8]) -> [usize; 256] {
    let mut counts = [0; 256];
    for &byte in bytes {
        counts[usize::from(byte)] += 1;
    }
    counts
}
