//! The side of a test that runs in each rank's process.

use std::{
    env, fs,
    os::fd::{AsRawFd, FromRawFd},
    process,
};

use rankwire::{Comm, Result, Sum, internals::transport_to};
use tokio::runtime;

use super::{
    KIB,
    marks::{FOLDER, mark, meet},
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
        process::exit(outcome.inspect_err(|error| eprintln!("Error: {error:?}")).is_err().into());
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

/// A size from `/proc/self/status`, in bytes.
pub fn memory_status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

/// Ends this process with no chance to clean up.
pub fn die() -> ! {
    // SAFETY: the call takes no memory.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be survived")
}

pub fn signal(process: u32, signal: i32) {
    // A thread that signals its own process with `kill` may run on for a while.
    let is_own = process == std::process::id();
    // SAFETY: the calls take no memory.
    let result =
        unsafe { if is_own { libc::raise(signal) } else { libc::kill(process as i32, signal) } };
    assert_eq!(result, 0);
}

/// Resets the TCP connections of this process, with all that they hold. Returns how many there were.
pub fn reset_connections() -> usize {
    let numbers = fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let reset = |number: &i32| {
        // SAFETY: any number may be duplicated, the copy is this function's own, and zeroes are an address
        // of the family `AF_UNSPEC`, to which a connection is only dissolved.
        unsafe {
            let socket = match libc::fcntl(*number, libc::F_DUPFD_CLOEXEC, 0) {
                ..0 => return false,
                copy => socket2::Socket::from_raw_fd(copy),
            };
            let nowhere: libc::sockaddr = std::mem::zeroed();
            socket.tcp_nodelay().is_ok()
                && socket.peer_addr().is_ok()
                && libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) == 0
        }
    };
    numbers.collect::<Vec<_>>().into_iter().filter(reset).count()
}
