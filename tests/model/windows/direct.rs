//! Direct accesses over a link that acts as a NIC may: a write that failed or was given up can still
//! land, until the target has withdrawn its memory.

use std::{future::pending, io, mem, sync::Arc, task::Waker};

use futures_util::poll;
use parking_lot::Mutex;
use rankwire::{Builder, Result, prelude::*};
use rankwire_testkit::{forward_sending, wrapped};
use rankwire_transport_api::{
    BoxFuture,
    frame::Header,
    link::{Arrival, Link, Sent},
    remote::{Exposed, RemoteKey, RemoteMemory},
    span::Span,
};

use super::open_window;
use crate::harness::job_with;

#[derive(Default)]
struct Nic {
    accesses: usize,
    fails: bool,
    stalls: bool,
    write_may_land: bool,
}

type Shared = Arc<Mutex<Nic>>;

struct Watched<T: ?Sized> {
    real: Box<T>,
    nic: Shared,
}

impl Link for Watched<dyn Link> {
    forward_sending!();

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

    fn expose(&mut self, memory: Exposed<'_>) -> Option<RemoteKey> {
        self.real.expose(memory)
    }

    fn revoke(&mut self, key: &RemoteKey) {
        self.nic.lock().write_may_land = false;
        self.real.revoke(key);
    }

    fn open(&mut self, key: &RemoteKey, len: usize) -> io::Result<Box<dyn RemoteMemory>> {
        Ok(Box::new(Watched { real: self.real.open(key, len)?, nic: self.nic.clone() }))
    }
}

impl Watched<dyn RemoteMemory> {
    async fn begin(&self, writes: bool) -> io::Result<()> {
        let (fails, stalls) = {
            let nic = &mut *self.nic.lock();
            nic.accesses += 1;
            nic.write_may_land |= writes && (nic.fails || nic.stalls);
            (nic.fails, nic.stalls)
        };
        if stalls {
            pending::<()>().await;
        }
        if fails { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }
}

impl RemoteMemory for Watched<dyn RemoteMemory> {
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            self.begin(true).await?;
            self.real.put(offset, bytes).await
        })
    }

    fn get<'a>(&'a self, offset: usize, into: &'a mut [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            self.begin(false).await?;
            self.real.get(offset, into).await
        })
    }
}

/// Rank 0 runs `accesses`, after which the window of rank 1 must hold `[1, 2]`.
fn check(
    adjust: fn(Builder) -> Builder,
    accesses: impl for<'a> Fn(&'a Epoch<u8>, &'a Shared) -> BoxFuture<'a, Result<()>>
    + Copy
    + Send
    + 'static,
) -> usize {
    let nic = Shared::default();
    let of_links = nic.clone();
    let builder = wrapped("shm", move |real| Box::new(Watched { real, nic: of_links.clone() }));
    job_with(adjust(builder), 2, |world| {
        let nic = nic.clone();
        async move {
            let epoch = open_window::<u8>(&world, 2).await?;
            if world.rank() == 0 {
                accesses(&epoch, &nic).await?;
            }
            let mut window = epoch.close().await?;
            assert!(!nic.lock().write_may_land);
            assert!(world.rank() == 0 || window.local() == [1, 2]);
            world.barrier().await
        }
    });
    nic.lock().accesses
}

fn put_and_get<'a>(epoch: &'a Epoch<u8>, _: &'a Shared) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let mut seen = [0; 2];
        epoch.put(1, 0, &[1, 2]).await?;
        epoch.get(1, 0, &mut seen).await?;
        assert_eq!(seen, [1, 2]);
        Ok(())
    })
}

#[test]
fn accesses_are_direct_unless_they_are_to_be_verified() {
    assert_eq!(check(|builder| builder, put_and_get), 2);
    assert_eq!(check(|builder| builder.verify(true), put_and_get), 0);
}

#[test]
fn after_a_failed_put_the_target_revokes_access_and_serves() {
    let accesses = check(
        |builder| builder,
        |epoch, nic| {
            Box::pin(async move {
                nic.lock().fails = true;
                epoch.put(1, 0, &[8, 9]).await?;
                assert!(!nic.lock().write_may_land, "it could overwrite the next put");
                put_and_get(epoch, nic).await
            })
        },
    );
    assert_eq!(accesses, 1);
}

#[test]
fn a_failed_get_is_served() {
    let accesses = check(
        |builder| builder,
        |epoch, nic| {
            Box::pin(async move {
                let mut seen = [0; 2];
                epoch.put(1, 0, &[1, 2]).await?;
                nic.lock().fails = true;
                epoch.get(1, 0, &mut seen).await?;
                assert_eq!(seen, [1, 2]);
                Ok(())
            })
        },
    );
    assert_eq!(accesses, 2);
}

#[test]
fn close_revokes_a_put_that_was_dropped_or_forgotten() {
    for forgets in [false, true] {
        check(
            |builder| builder,
            move |epoch, nic| {
                Box::pin(async move {
                    epoch.put(1, 0, &[1, 2]).await?;
                    nic.lock().stalls = true;
                    let mut putting = Box::pin(epoch.put(1, 0, &[8, 9]));
                    while !nic.lock().write_may_land {
                        assert!(poll!(&mut putting).is_pending());
                    }
                    if forgets {
                        mem::forget(putting);
                    }
                    Ok(())
                })
            },
        );
    }
}
