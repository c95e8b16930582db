//! Reads of a peer's memory that start to fail in the middle of a collective.

use std::{cell::Cell, io, task::Waker};

use rankwire::{Result, internals::Algorithm, prelude::*};
use rankwire_testkit::{forward_sending, wrapped};
use rankwire_transport_api::{
    frame::Header,
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};

use crate::harness::{assert_bits, forced, job_with, rough_floats};

thread_local! {
    // A collective that borrows reads on its rank's thread, so these belong to one rank.
    static READS: Cell<usize> = const { Cell::new(0) };
    static FIRST_FAILURE: Cell<usize> = const { Cell::new(usize::MAX) };
}

fn count_read() -> io::Result<()> {
    let fails = READS.replace(READS.get() + 1) >= FIRST_FAILURE.get();
    if fails { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(()) }
}

struct Failing<T: ?Sized> {
    real: Box<T>,
}

impl Link for Failing<dyn Link> {
    forward_sending!();

    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        self.real.expose(memory)
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        self.real.peek()
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        self.real.payload()
    }

    fn consume(&mut self, len: usize) {
        self.real.consume(len);
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        self.real.arm(waker, room);
    }

    fn disarm(&mut self) {
        self.real.disarm();
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        count_read()?;
        Ok(Box::new(Failing { real: self.real.open(key, len)? }))
    }
}

impl RemoteMemory for Failing<dyn RemoteMemory> {
    fn mapped(&self) -> Option<Span<'_>> {
        self.real.mapped()
    }

    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()> {
        count_read()?;
        self.real.read(offset, destination)
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Allreduce,
    ReduceScatter,
    Reduce,
    Broadcast,
    Alltoall,
}

const BLOCK: usize = 211;

async fn run(comm: &Comm, operation: Operation, memory: &mut [f32]) -> Result<Vec<f32>> {
    let buf = &mut memory[..comm.size() * BLOCK];
    buf.copy_from_slice(&rough_floats(comm.rank(), buf.len()));
    let mut dst = vec![0.0; buf.len()];
    match operation {
        Operation::Allreduce => comm.allreduce(buf, Avg).await?,
        Operation::ReduceScatter => comm.reduce_scatter(buf, &mut dst[..BLOCK], Sum).await?,
        Operation::Reduce => comm.reduce(buf, Sum, 1).await?,
        Operation::Broadcast => comm.broadcast(buf, 0).await?,
        Operation::Alltoall => comm.alltoall(buf, &mut dst).await?,
    }
    Ok([buf, &dst[..]].concat())
}

#[test]
fn the_bits_stay_the_same_whichever_read_fails_first() {
    use Operation::*;
    for (size, shared) in [(2, false), (2, true), (3, false), (3, true), (5, false)] {
        let builder = wrapped("shm", |real| Box::new(Failing { real }));
        job_with(builder, size, |world| async move {
            let comm = forced(&world, Algorithm::Direct, 64);
            let (mut buffer, mut vector) = (world.alloc(1 << 14)?, vec![0.0; 1 << 14]);
            let memory = if shared { &mut buffer[..] } else { &mut vector[..] };
            for operation in [Allreduce, ReduceScatter, Reduce, Broadcast, Alltoall] {
                for victim in [1, size - 1] {
                    READS.set(0);
                    let expected = run(&comm, operation, memory).await?;
                    let reads = world.allgather_values(&READS.get()).await?[victim];
                    assert!(reads > 0, "{operation:?} reads no peer's memory");
                    for first in 0..reads {
                        READS.set(0);
                        FIRST_FAILURE.set(if world.rank() == victim { first } else { usize::MAX });
                        let actual = run(&comm, operation, memory).await?;
                        FIRST_FAILURE.set(usize::MAX);
                        assert_bits(&actual, &expected, (operation, size, shared, victim, first));
                    }
                }
            }
            Ok(())
        });
    }
}
