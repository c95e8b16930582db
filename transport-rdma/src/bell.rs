//! Waking whoever waits on a link.

use std::{mem, task::Waker};

use parking_lot::Mutex;

/// Completion channels, the socket and the pool ring it. Each ring wakes its listeners once.
#[derive(Default)]
pub struct Bell(Mutex<Listeners>);

#[derive(Default)]
struct Listeners {
    engine: Option<Waker>,
    accesses: Vec<Waker>,
}

impl Bell {
    pub fn set_engine(&self, waker: Option<&Waker>) {
        self.0.lock().engine = waker.cloned();
    }

    pub fn add_access(&self, waker: &Waker) {
        let accesses = &mut self.0.lock().accesses;
        if !accesses.iter().any(|known| known.will_wake(waker)) {
            accesses.push(waker.clone());
        }
    }

    pub fn ring(&self) {
        let Listeners { engine, accesses } = mem::take(&mut *self.0.lock());
        engine.into_iter().chain(accesses).for_each(Waker::wake);
    }
}
