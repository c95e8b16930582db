//! Checks of the GPU transport that every rank of a job runs, against serial answers.
//!
//! `rankwire doctor --gpu` runs them on hardware, and the transport's tests on a stand-in driver.

pub mod channels;
pub mod collectives;
pub mod foreign;
pub mod halos;
pub mod hazards;
pub mod numerics;
pub mod rig;
pub mod streams;
pub mod uneven;
pub mod windows;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use self::rig::Rig;

pub type Check = for<'a> fn(&'a Rig) -> LocalBoxFuture<'a, Result<()>>;

macro_rules! checks {
    ($($name:literal: $check:path,)*) => {
        &[$(($name, |rig| Box::pin($check(rig))),)*]
    };
}

/// They need at least two ranks.
pub const ALL: &[(&str, Check)] = checks! {
    "messages, in each pairing of host and device": channels::pairings,
    "order, refusal and closure": channels::rules,
    "dropped sends and receives": channels::cancellation,
    "collectives on devices": collectives::on_devices,
    "collectives on hosts and devices": collectives::mixed,
    "collectives with counts": uneven::on_devices,
    "calls in the background": collectives::in_background,
    "every operator and element type": numerics::every_kernel,
    "collectives on a stream": streams::every_collective,
    "every operator and element type on a stream": streams::every_kernel,
    "calls on a stream wait for nobody": streams::order,
    "messages on a stream": streams::messages,
    "failures release the stream": streams::failures,
    "windows": windows::accesses,
    "halos": halos::exchanges,
    "halos that are refused or dropped": halos::rules,
    "another library's memory and stream": foreign::memory_and_stream,
    "calls beside a graph capture": foreign::captures,
    "memory that is freed and allocated again": hazards::reused_addresses,
    "work still queued at the call": hazards::running_producers,
    "dropped collectives": hazards::dropped_collectives,
    "forgotten calls": hazards::forgotten_calls,
};
