//! A value arrives with the meaning it was sent with, or is refused.

mod bounds;
mod differing;
mod heap;
mod model;
mod properties;
mod round_trips;
mod signatures;

use rankwire_codec::{Encoded, Error, decode, encode};
use serde::{Serialize, de::DeserializeOwned};

trait Serde: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Serde for T {}

fn encoded(value: &impl Serde) -> Vec<u8> {
    let mut out = Encoded::new();
    encode(value, &mut out).unwrap();
    out.to_vec()
}

fn carry<T: Serde>(value: &impl Serde) -> Result<T, Error> {
    decode(&encoded(value))
}
