//! Driving a NIC's provider while no caller does. It serves peers' reads and writes only while it is driven.

use std::{
    future, mem,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rankwire_transport_api::alarm;
use tokio::{io::Interest, task, time};

use super::Shared;
use crate::ofi::stream::TICK;

/// The timer's resolution.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
/// Without a descriptor to wait on, the queue is polled for this long after the last sign of life. Then the naps grow.
const SPIN: Duration = Duration::from_micros(500);
const LONGEST_BLIND_NAP: Duration = Duration::from_millis(10);

static ALL: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// libfabric's destructor unloads the providers while other threads still run. The program's own come before it, and
/// after the `atexit` handlers that deliver the last messages.
#[used]
#[cfg(target_os = "linux")]
// SAFETY: the section holds pointers to functions of this type.
#[unsafe(link_section = ".fini_array")]
static STOP_AT_EXIT: extern "C" fn() = {
    fn hold_for_good<G>(try_lock: impl Fn() -> Option<G>) {
        // In a forked child, the holder may be gone.
        let deadline = Instant::now() + Duration::from_secs(2);
        while try_lock().map(mem::forget).is_none() && Instant::now() < deadline {
            thread::yield_now();
        }
    }
    extern "C" fn stop() {
        use crate::ofi::domain::CLOSING;

        for shared in ALL.try_lock().iter().flat_map(|all| all.iter().filter_map(Weak::upgrade)) {
            hold_for_good(|| shared.multiplexer.try_lock());
            mem::forget(shared);
        }
        hold_for_good(|| CLOSING.try_write());
    }
    stop
};

/// Call this inside the progress thread's runtime.
pub fn start(shared: &Arc<Shared>) {
    let all = &mut *ALL.lock();
    all.retain(|known| known.strong_count() > 0);
    all.push(Arc::downgrade(shared));
    let (weak, call) = (Arc::downgrade(shared), shared.call.clone());
    let mut descriptor = shared.with(|all| all.outlet.endpoint.wait_object()).map(Arc::new);
    tokio::spawn(async move {
        let (mut ticked, mut stirred, mut events) = (Instant::now(), Instant::now(), None);
        while let Some(shared) = weak.upgrade() {
            let now = Instant::now();
            if now - ticked >= TICK {
                shared.with(|all| {
                    all.drive();
                    all.tick()
                });
                ticked = now;
            }
            // A registration would wake this thread for every packet that a caller is polling for.
            shared.is_watched.store(false, Relaxed);
            let nap = if shared.is_polled.swap(false, Relaxed) {
                events = None;
                SHORTEST_NAP
            } else {
                shared.is_watched.store(descriptor.is_some(), Relaxed);
                let (moved, is_backlogged, may_wait) = shared.with(|all| {
                    (
                        all.drive(),
                        all.is_backlogged(),
                        descriptor.as_ref().map_or(Ok(false), |_| all.outlet.endpoint.may_wait()),
                    )
                });
                stirred = if moved { now } else { stirred };
                descriptor.take_if(|_| may_wait.is_err());
                if events.is_none() {
                    events = descriptor
                        .clone()
                        .and_then(|it| alarm::register(it, Interest::READABLE).ok());
                }
                let quiet = now - stirred;
                match may_wait {
                    Ok(true) if !moved && !is_backlogged && events.is_some() => {
                        (quiet / 8).clamp(SHORTEST_NAP, TICK)
                    }
                    Ok(true) if !moved => SHORTEST_NAP,
                    _ if quiet < SPIN => Duration::ZERO,
                    _ if is_backlogged || descriptor.is_some() => SHORTEST_NAP,
                    _ => (quiet / 64).clamp(SHORTEST_NAP, LONGEST_BLIND_NAP),
                }
            };
            drop(shared);
            if nap.is_zero() {
                thread::yield_now();
                task::yield_now().await;
                continue;
            }
            let readable = async {
                let Some(events) = &events else { return future::pending().await };
                events.readable().await.map(|mut ready| ready.clear_ready())
            };
            tokio::select! {
                biased;
                _ = readable => stirred = Instant::now(),
                () = call.notified() => stirred = Instant::now(),
                () = time::sleep(nap) => {}
            }
        }
    });
}
