//! The side of a test that runs in each rank's process.

use std::env;

use rankwire::{Comm, Result, Sum, internals::transport_to};
use tokio::runtime;

use super::{
    marks::{FOLDER, mark, meet},
    os::exit,
};

/// Marks that some rank has checked its transport.
pub(super) const CARRIED: &str = "carried";

#[derive(Clone, Copy)]
pub enum Executor {
    CurrentThread,
    MultiThread,
    BlockOn,
}

impl Executor {
    /// In a rank's process, runs `main` and exits as a return from `main` does. Elsewhere, returns.
    pub(super) fn run_if_rank(self, main: impl Future<Output = Result<()>>) {
        if env::var_os(FOLDER).is_none() {
            return;
        }
        let outcome = match self {
            Self::CurrentThread => {
                runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(main)
            }
            Self::MultiThread => runtime::Runtime::new().unwrap().block_on(main),
            Self::BlockOn => rankwire::block_on(main),
        };
        exit(outcome.inspect_err(|error| eprintln!("Error: {error:?}")).is_err().into());
    }
}

/// Opens a test that starts its processes by hand. They run `main`, and never the rest of the test.
pub fn as_rank(main: impl Future<Output = Result<()>>) {
    Executor::CurrentThread.run_if_rank(main);
}

/// The least that shows a job to work.
pub async fn join_and_sum() -> Result<()> {
    let world = rankwire::init().await?;
    let size = world.size() as u64;
    assert_eq!(world.allreduce_value(world.rank() as u64 + 1, Sum).await?, size * (size + 1) / 2);
    world.close().await
}

/// The one that carries frames. Device memory's may follow it in the list.
pub fn transport_under_test() -> String {
    env::var("RANKWIRE_TRANSPORTS").unwrap().trim_end_matches(",gpu").into()
}

/// Checks that the link to `peer` is up, on the transport under test.
#[track_caller]
pub fn assert_carried(world: &Comm, peer: usize) {
    assert_eq!(transport_to(world, peer), Some(&*transport_under_test()));
    mark(CARRIED);
}

/// Links each rank to the next, and returns once all have checked that link.
pub async fn link_ring(world: &Comm) -> Result<()> {
    let next = (world.rank() + 1) % world.size();
    let (tx, rx) = world.channel::<u8>("ring")?;
    tokio::try_join!(
        tx.send(next, &0),
        rx.recv_from((world.rank() + world.size() - 1) % world.size())
    )?;
    assert_carried(world, next);
    meet(world, "linked");
    Ok(())
}
