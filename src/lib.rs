//! Message passing for Rust programs that run as many processes, called ranks.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! #[tokio::main]
//! async fn main() -> rankwire::Result<()> {
//!     let world = rankwire::init().await?;
//!     let mut gradient = vec![1.0f32; 1 << 20];
//!     world.allreduce(&mut gradient, Sum).await?;
//!     assert_eq!(gradient[0], world.size() as f32);
//!     world.close().await
//! }
//! ```
//!
//! Start such a program with `rankwire run -n 4 PROGRAM`. Without a launcher it is a job of one.
//! [`local`] runs several ranks inside one process, for tests.
//!
//! Everything starts from a [`Comm`]: collectives, [channels](Comm::channel),
//! [actors](Comm::spawn_actor), [subgroups](Comm::split) and [grids](Comm::grid). All futures are
//! `Send` and run on any executor, or on none with [`block_on`].

mod actor;
#[cfg(feature = "ndarray")]
mod arrays;
mod buffer;
mod builder;
mod channel;
mod comm;
#[cfg(feature = "cuda")]
pub mod cuda;
mod data;
mod ghosts;
mod grid;
#[cfg(feature = "_internals")]
#[doc(hidden)]
pub mod internals;
mod local;
mod local_rank;
mod message;
pub mod op;
#[cfg(any(feature = "rdma", feature = "ofi"))]
mod os;
mod pending;
mod place;
mod route;
mod stats;
mod transports;
mod unavailable;
mod window;

pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use rankwire_base::{
    block_on,
    error::{Error, ErrorKind, Result},
};
pub use rankwire_core::route::Rejection;

pub use self::{
    actor::{Actor, ActorOptions, ActorRef, Responder, Running},
    buffer::Buffer,
    builder::{Builder, builder, init},
    channel::{Messages, Receiver, Sender},
    comm::Comm,
    data::{Data, DataMut, HostData},
    ghosts::{GhostExchange, Ghosts},
    grid::{Corners, Exchange, Grid, Halo, Mesh},
    local::local,
    local_rank::local_rank,
    message::Message,
    op::{
        Avg, BitAnd, BitOr, BitXor, Max, Min, Number, Numeric, Op, Operator, Prod, Sum,
        WrappingProd, WrappingSum,
    },
    pending::Pending,
    route::Route,
    stats::{Latencies, Stats},
    window::{Epoch, HostMemory, Recovered, Window},
};

/// The operators, traits and types that most programs use.
pub mod prelude {
    pub use crate::{
        Actor, ActorRef, Avg, BitAnd, BitOr, BitXor, Buffer, Comm, Corners, Data, DataMut, Epoch,
        ErrorKind, Ghosts, Grid, Halo, HostData, Max, Min, Number, Op, Operator, Pending, Prod,
        Receiver, Running, Sender, Sum, Window, WrappingProd, WrappingSum, bf16, f16,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/simulations.md")]
#[doc = include_str!("../docs/recovery.md")]
#[doc = include_str!("../docs/troubleshooting.md")]
#[cfg_attr(feature = "cuda", doc = include_str!("../docs/gpu.md"))]
struct Snippets;
