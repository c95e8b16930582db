//! Stands where a transport would, so that a job which could have used it says why it does not.

use std::io;

use rankwire_transport_api::{
    BoxFuture,
    finding::Finding,
    link::{Link, Pair, Setup, Transport},
    settings::Settings,
    stream::Stream,
};

#[derive(Clone)]
pub(crate) struct Unavailable {
    pub name: &'static str,
    pub reason: String,
    /// Without one, the host has nothing that the transport could have used.
    pub remedy: Option<&'static str>,
}

impl Unavailable {
    fn refusal(&self) -> io::Error {
        match self.remedy {
            Some(remedy) => io::Error::other(format!("{}. {remedy}", self.reason)),
            None => io::Error::new(io::ErrorKind::Unsupported, self.reason.clone()),
        }
    }
}

impl Transport for Unavailable {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cost_nanos(&self) -> u32 {
        rankwire_transport_api::fabrics::Fabric::COST_NANOS
    }

    fn setup(&self, _: &Pair) -> Box<dyn Setup> {
        Box::new(self.clone())
    }

    fn inspect(&self, _: &Settings) -> Vec<Finding> {
        vec![Finding {
            remedy: self.remedy.map(String::from),
            ..Finding::fact("devices", &self.reason)
        }]
    }
}

impl Setup for Unavailable {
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
