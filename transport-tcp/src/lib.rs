//! Rankwire's TCP transport.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod link;
mod reader;
#[cfg(test)]
mod tests;
mod wire;
mod writer;

use std::{io, net::TcpStream};

use rankwire_core::link::{BoxFuture, Link, Pair, Setup, Transport};

/// Frames over the connection on which two ranks met, which is all the proof that it needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn cost_nanos(&self) -> u32 {
        6000
    }

    fn setup(&self, _: &Pair) -> Box<dyn Setup> {
        Box::new(Self)
    }
}

impl Setup for Tcp {
    fn turns(&self) -> usize {
        0
    }

    fn turn(&mut self, _: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async { Ok(heard) })
    }

    fn finish(self: Box<Self>, socket: TcpStream) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(link::TcpLink::new(socket)?))
    }
}
