//! Part of Rankwire.
