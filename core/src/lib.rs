//! Part of Rankwire.

pub mod codec;
