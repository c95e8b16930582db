//! The driver's state. One lock guards all of it, and work runs in the thread that waits for it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    mem::ManuallyDrop,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use crate::{
    allocation::Kind,
    context::Context,
    counters::count,
    memory::Memory,
    ptx::Kernel,
    queues::{Mark, Queues, StreamKind},
    settings::SETTINGS,
    status::{Error, Result, require, violation},
};

/// A context, stream, event, module or function. No value is used twice.
pub(crate) type Handle = usize;

pub(crate) const LEGACY_STREAM: Handle = 1;
pub(crate) const PER_THREAD_STREAM: Handle = 2;

pub(crate) fn fresh_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

thread_local! {
    /// Ordinals, the current one last. It is never dropped, since other destructors may call in.
    pub(crate) static CONTEXT_STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static THREAD: Cell<Handle> = const { Cell::new(0) };
}

pub(crate) struct Event {
    pub context: usize,
    pub mark: Option<Mark>,
}

pub(crate) struct Module {
    pub context: usize,
    pub functions: BTreeMap<Handle, Arc<Kernel>>,
}

pub(crate) struct Driver {
    pub contexts: Vec<Context>,
    pub memory: Memory,
    pub queues: Queues,
    pub events: BTreeMap<Handle, Event>,
    pub modules: BTreeMap<Handle, Module>,
    /// How often the mapping at each address has been opened and not closed.
    pub opens: BTreeMap<u64, usize>,
    /// The ends of the kernels that [wait](Kernel::waits), until they have run.
    pub unattended: Vec<Mark>,
    /// Whether a kernel has failed, which spoils every later wait.
    pub has_faulted: bool,
}

static DRIVER: OnceLock<Result<Mutex<Driver>>> = OnceLock::new();

pub(crate) fn initialize() -> Result {
    let create = || {
        require(SETTINGS.init_error == 0, Error(SETTINGS.init_error))?;
        require(!SETTINGS.visible.is_empty(), Error::NO_DEVICE)?;
        let context =
            |ordinal| Context { handle: fresh_handle(), ordinal, retains: 0, peers: Vec::new() };
        Ok(Mutex::new(Driver {
            contexts: (0..SETTINGS.visible.len()).map(context).collect(),
            memory: Memory::new()?,
            queues: Queues::default(),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            opens: BTreeMap::new(),
            unattended: Vec::new(),
            has_faulted: false,
        }))
    };
    DRIVER.get_or_init(create).as_ref().map(|_| ()).map_err(|&error| error)
}

pub(crate) fn driver() -> Result<MutexGuard<'static, Driver>> {
    let Some(Ok(driver)) = DRIVER.get() else { return Err(Error::NOT_INITIALIZED) };
    Ok(driver.lock().expect("a panic aborts"))
}

/// Blocks until the work before `mark` has run.
pub(crate) fn wait(mut guard: MutexGuard<'static, Driver>, mark: Mark) -> Result {
    while let Err(time) = guard.run(mark) {
        drop(guard);
        std::thread::sleep(time.saturating_duration_since(Instant::now()));
        guard = driver()?;
    }
    guard.has_waited()
}

pub(crate) fn bound_context() -> Option<usize> {
    CONTEXT_STACK.with(|stack| stack.borrow().last().copied())
}

impl Driver {
    /// Runs the work before `mark`, or says when to try again.
    pub fn run(&mut self, mark: Mark) -> std::result::Result<(), Instant> {
        self.queues.run(mark, Instant::now(), Some((&self.memory, &self.contexts)))
    }

    pub fn query(&mut self, mark: Mark) -> Result {
        self.queues.admit_query(mark)?;
        self.run(mark).map_err(|_| Error::NOT_READY)?;
        self.has_waited()
    }

    fn has_waited(&self) -> Result {
        count(|counters| counters.host_waits += 1);
        require(!self.has_faulted, Error::LAUNCH_FAILED)
    }

    pub fn ordinal(&self, device: i32) -> Result<usize> {
        let ordinal = usize::try_from(device).ok().filter(|&ordinal| ordinal < self.contexts.len());
        ordinal.ok_or(Error::INVALID_DEVICE)
    }

    pub fn context(&self, handle: Handle) -> usize {
        (self.contexts.iter())
            .position(|context| context.handle == handle && context.retains > 0)
            .unwrap_or_else(|| violation!("{handle:#x} is not a live context"))
    }

    pub fn current(&self) -> usize {
        match bound_context() {
            None => violation!("this thread has no current context"),
            Some(context) if self.contexts[context].retains == 0 => {
                violation!("this thread's current context has been released")
            }
            Some(context) => context,
        }
    }

    /// The stream that `handle` means in the current context.
    pub fn stream(&mut self, handle: Handle) -> Handle {
        let current = self.current();
        let stream = self.stream_in(current, handle);
        self.expect_current("stream", self.queues.context(stream));
        stream
    }

    /// A default stream is that of `context`. Any other may belong to any context.
    pub fn stream_in(&mut self, context: usize, handle: Handle) -> Handle {
        match handle {
            0 | LEGACY_STREAM => self.queues.default_stream(context, StreamKind::Legacy),
            PER_THREAD_STREAM => {
                if THREAD.get() == 0 {
                    THREAD.set(fresh_handle());
                }
                self.queues.default_stream(context, StreamKind::PerThread(THREAD.get()))
            }
            _ => {
                // It must be live.
                self.queues.context(handle);
                handle
            }
        }
    }

    pub fn expect_current(&self, what: &str, context: usize) {
        let current = self.current();
        if context != current {
            violation!("the {what} belongs to device {context}, but device {current} is current");
        }
    }

    pub fn event(&mut self, handle: Handle) -> &mut Event {
        let event = self.events.get_mut(&handle);
        event.unwrap_or_else(|| violation!("{handle:#x} is not a live event"))
    }

    /// The last release takes everything in the context with it. Pool memory is the device's.
    pub fn reset(&mut self, context: usize) {
        for stream in self.queues.of(context).collect::<Vec<_>>() {
            self.queues.destroy(stream);
        }
        self.events.retain(|_, event| event.context != context);
        self.modules.retain(|_, module| module.context != context);
        let owned = self.memory.all().filter(|allocation| {
            allocation.context == context && !matches!(allocation.kind, Kind::Pool { .. })
        });
        for address in owned.map(|allocation| allocation.address).collect::<Vec<_>>() {
            self.opens.remove(&address);
            self.memory.remove(address, |_| true).release();
        }
        self.contexts[context].peers.clear();
        for other in &mut self.contexts {
            other.peers.retain(|&peer| peer != context);
        }
    }
}
