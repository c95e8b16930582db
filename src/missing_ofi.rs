//! Stands where the `ofi` transport would, so that a job which could have used it says why it does not.

use std::{io, sync::Arc};

use rankwire_transport_api::{
    BoxFuture,
    fabrics::Fabric,
    finding::Finding,
    link::{Link, Pair, Setup, Transport},
    settings::Settings,
    stream::Stream,
};

const REMEDY: &str = "Build it with Rankwire's `ofi` feature";

#[derive(Clone, Copy)]
struct MissingOfi(&'static Fabric);

pub(crate) fn if_needed() -> Option<Arc<dyn Transport>> {
    if cfg!(feature = "ofi") { None } else { Some(Arc::new(MissingOfi(Fabric::of_this_host()?))) }
}

impl MissingOfi {
    fn detail(self) -> String {
        format!("the program cannot use this host's {} device", self.0.name)
    }

    fn refusal(self) -> io::Error {
        io::Error::other(format!("{}. {REMEDY}", self.detail()))
    }
}

impl Transport for MissingOfi {
    fn name(&self) -> &'static str {
        "ofi"
    }

    fn cost_nanos(&self) -> u32 {
        Fabric::COST_NANOS
    }

    fn setup(&self, _: &Pair) -> Box<dyn Setup> {
        Box::new(*self)
    }

    fn inspect(&self, _: &Settings) -> Vec<Finding> {
        vec![Finding::problem("devices", self.detail(), REMEDY)]
    }
}

impl Setup for MissingOfi {
    fn turns(&self) -> usize {
        2
    }

    fn turn(&mut self, _: usize, _: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async { Err(self.refusal()) })
    }

    fn finish(self: Box<Self>, _: Stream) -> io::Result<Box<dyn Link>> {
        Err(self.refusal())
    }
}
