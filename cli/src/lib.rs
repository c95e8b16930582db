//! The checks of `rankwire doctor --gpu`, which the GPU transport's tests run too.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

#[cfg(feature = "cuda")]
#[allow(missing_docs, reason = "only the program and those tests use them")]
pub mod gpu_checks;
