//! Putting a link of the test's own round each real one.

use std::{io, sync::Arc};

use rankwire::{
    Builder,
    internals::{built_in_transports, with_transports},
};
use rankwire_transport_api::{
    BoxFuture,
    link::{Link, Pair, Setup, Transport},
    settings::Settings,
    stream::Stream,
};

use crate::over;

type Wrap = Arc<dyn Fn(Box<dyn Link>) -> Box<dyn Link> + Send + Sync>;

pub fn wrapped(
    transport: &str,
    wrap: impl Fn(Box<dyn Link>) -> Box<dyn Link> + Send + Sync + 'static,
) -> Builder {
    let wrap: Wrap = Arc::new(wrap);
    with_transports(over(transport), move || {
        let real = built_in_transports().into_iter();
        real.map(|real| Arc::new(Wrapping { real, wrap: wrap.clone() }) as _).collect()
    })
}

struct Wrapping<T> {
    real: T,
    wrap: Wrap,
}

impl Transport for Wrapping<Arc<dyn Transport>> {
    fn name(&self) -> &'static str {
        self.real.name()
    }

    fn cost_nanos(&self) -> u32 {
        self.real.cost_nanos()
    }

    fn preparation(&self, settings: &Settings) -> Option<Box<dyn FnOnce() + Send>> {
        self.real.preparation(settings)
    }

    fn is_confidential(&self, pair: &Pair) -> bool {
        self.real.is_confidential(pair)
    }

    fn is_host_local(&self) -> bool {
        self.real.is_host_local()
    }

    fn is_resumable(&self) -> bool {
        self.real.is_resumable()
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        Box::new(Wrapping { real: self.real.setup(pair), wrap: self.wrap.clone() })
    }
}

impl Setup for Wrapping<Box<dyn Setup>> {
    fn turns(&self) -> usize {
        self.real.turns()
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        self.real.turn(turn, heard)
    }

    fn finish(self: Box<Self>, socket: Stream) -> io::Result<Box<dyn Link>> {
        self.real.finish(socket).map(&*self.wrap)
    }
}

/// The methods of a [`Link`] that every wrapper leaves to its field `real`.
#[macro_export]
macro_rules! forward_sending {
    () => {
        fn send(&mut self, header: Header, prefix: &[u8], body: &[u8]) -> Sent {
            self.real.send(header, prefix, body)
        }

        fn flush(&mut self) -> bool {
            self.real.flush()
        }

        fn lead(&self) -> i32 {
            self.real.lead()
        }

        fn peek_nanos(&self) -> u32 {
            self.real.peek_nanos()
        }

        fn prefers_remote_read(&self, bytes: &[u8]) -> bool {
            self.real.prefers_remote_read(bytes)
        }
    };
}
