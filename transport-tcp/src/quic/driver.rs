//! The task on the progress thread that moves packets when no link is polled.
//!
//! While a task polls a link, this one leaves the socket alone, so that a packet wakes no thread.
//! It then only looks in at each tick, and is back as soon as a link is armed.

use std::{
    future::poll_fn,
    mem,
    net::UdpSocket,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rankwire_transport_api::alarm::{Registration, register};
use tokio::{io::Interest, time};

use super::endpoint::{Endpoint, TICK};

pub async fn drive(endpoint: Arc<Mutex<Endpoint>>) {
    let (mut watch, mut timer) = (None, pin!(time::sleep(Duration::ZERO)));
    poll_fn(|context| {
        let look = take_turn(&mut endpoint.lock(), &mut watch, context);
        if let Some(look) = look {
            timer.as_mut().reset(look.into());
            if timer.as_mut().poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await
}

/// Returns when to look again, if nothing happens before.
fn take_turn(
    endpoint: &mut Endpoint,
    watch: &mut Option<Registration<UdpSocket>>,
    context: &mut Context<'_>,
) -> Option<Instant> {
    endpoint.driver = None;
    if mem::take(&mut endpoint.was_polled) && endpoint.has_polled_links() {
        *watch = None;
    } else {
        if watch.is_none() {
            *watch = register(endpoint.socket.socket.clone(), Interest::READABLE).ok();
        }
        // Readiness is cleared before the socket is read, so no packet can slip between the two.
        while let Some(watch) = watch
            && let Poll::Ready(Ok(mut readiness)) = watch.poll_read_ready(context)
        {
            readiness.clear_ready();
        }
        if endpoint.pump() {
            context.waker().wake_by_ref();
        }
    }
    endpoint.is_unwatched = watch.is_none();
    let look = if watch.is_none() { Some(Instant::now() + TICK) } else { endpoint.next_timer };
    endpoint.driver = Some((context.waker().clone(), look));
    look
}
