//! What a rank's links share.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use rankwire_transport_api::{alarm, log, remote::WindowMemory, settings::Settings};
use tokio::io::Interest;

use crate::{
    bell::Bell,
    counters::{Count, Counters},
    limits::{self, MOST_LINKS},
    os,
    pool::Pool,
    ports::Survey,
    verbs::{Access, Channel, Device, Registration},
};

/// Nothing is opened or allocated before a link needs it.
#[derive(Default)]
pub struct Host {
    pub counters: Counters,
    survey: OnceLock<Survey>,
    pool: Mutex<Option<Arc<Pool>>>,
    adapters: Mutex<Vec<Arc<Adapter>>>,
    bells: Arc<Mutex<HashMap<usize, Arc<Bell>>>>,
    last_tag: AtomicUsize,
    registrations: Mutex<Vec<Weak<WindowRegistration>>>,
    warned_of: Mutex<HashSet<String>>,
}

/// A device that this rank uses.
pub struct Adapter {
    pub device: Arc<Device>,
    pub channel: Arc<Channel>,
    pub pool: Registration,
}

/// A link's place among the rank's links. Its queues carry the tag, so that their events ring the bell.
pub struct Seat {
    pub host: Arc<Host>,
    pub tag: usize,
    pub bell: Arc<Bell>,
}

/// A window's memory as one device knows it. All links on that device share it.
pub struct WindowRegistration {
    // Declared before the memory, so that access is revoked first.
    pub registration: Registration,
    device: Arc<Device>,
    memory: Arc<dyn WindowMemory>,
}

impl Host {
    pub fn survey(&self, settings: &Settings) -> &Survey {
        self.survey.get_or_init(|| {
            let survey = Survey::take(settings);
            if !survey.usable.is_empty() {
                os::raise_limit();
            }
            survey
        })
    }

    pub fn pool(&self) -> io::Result<Arc<Pool>> {
        match &mut *self.pool.lock() {
            Some(pool) => Ok(pool.clone()),
            none => Ok(none.insert(Arc::new(Pool::new()?)).clone()),
        }
    }

    /// Call this on the progress thread, which then watches the device's channel.
    pub fn adapter(&self, device: &Arc<Device>) -> io::Result<Arc<Adapter>> {
        let mut adapters = self.adapters.lock();
        if let Some(known) = adapters.iter().find(|known| Arc::ptr_eq(&known.device, device)) {
            return Ok(known.clone());
        }
        let pool = self.pool()?.pages.register(device, Access::LocalWrite)?;
        let channel = Arc::new(Channel::new(device)?);
        // Only an armed queue has events, so this costs nothing while a task polls.
        let (events, bells) =
            (alarm::register(channel.clone(), Interest::READABLE)?, self.bells.clone());
        tokio::spawn(async move {
            while let Ok(mut ready) = events.readable().await {
                ready.clear_ready();
                while let Some(tag) = events.get_ref().next_event() {
                    let bell = bells.lock().get(&tag).cloned();
                    bell.inspect(|bell| bell.ring());
                }
            }
        });
        let adapter = Arc::new(Adapter { device: device.clone(), channel, pool });
        adapters.push(adapter.clone());
        Ok(adapter)
    }

    pub fn seat(self: &Arc<Self>) -> io::Result<Seat> {
        let mut bells = self.bells.lock();
        if bells.len() >= MOST_LINKS {
            let text = format!("a rank keeps at most {MOST_LINKS} RDMA links, to bound its memory");
            return Err(io::Error::other(text));
        }
        let (tag, bell) = (self.last_tag.fetch_add(1, Ordering::Relaxed), Arc::<Bell>::default());
        bells.insert(tag, bell.clone());
        Ok(Seat { host: self.clone(), tag, bell })
    }

    pub fn expose(
        &self,
        memory: &Arc<dyn WindowMemory>,
        device: &Arc<Device>,
    ) -> Option<Arc<WindowRegistration>> {
        let mut registrations = self.registrations.lock();
        registrations.retain(|window| window.strong_count() > 0);
        let known = registrations
            .iter()
            .filter_map(Weak::upgrade)
            .find(|known| Arc::ptr_eq(&known.memory, memory) && Arc::ptr_eq(&known.device, device));
        known.or_else(|| {
            // SAFETY: a window's owner expects writes, and the registration keeps its memory.
            let registration = unsafe {
                Registration::new(device, memory.start(), memory.size(), Access::RemoteWrite)
            };
            let registration = self.note_registration(registration, "window", memory.size())?;
            let window = Arc::new(WindowRegistration {
                registration,
                device: device.clone(),
                memory: memory.clone(),
            });
            registrations.push(Arc::downgrade(&window));
            Some(window)
        })
    }

    /// Counts the registration of a program's memory, or warns that its bytes will be copied.
    pub fn note_registration(
        &self,
        outcome: io::Result<Registration>,
        what: &str,
        len: usize,
    ) -> Option<Registration> {
        match outcome {
            Ok(registration) => {
                self.counters.add(Count::Registrations, 1);
                Some(registration)
            }
            Err(error) => {
                let error = limits::explain(error, len);
                self.warn_once(
                    what,
                    format!(
                        "RDMA cannot reach a {what} in place, so its bytes are copied: {error}"
                    ),
                );
                None
            }
        }
    }

    pub fn warn_once(&self, topic: &str, text: String) {
        if self.warned_of.lock().insert(topic.to_owned()) {
            log!(WARN, "{text}");
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.host.bells.lock().remove(&self.tag);
    }
}
