//! Keeping a forked child away from its parent's job.
//!
//! The child has none of the progress threads, and any lock may be held for good. So what was made
//! before a fork checks its [`Owner`] first. The job's sockets are closed in the child, since peers
//! learn of a rank's death from their end.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use crate::os;

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The inode of each, which tells it from a later socket with that number.
type Sockets = BTreeMap<i32, u64>;

static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Sockets>>> = const { Cell::new(None) };
}

/// The process that made something.
#[derive(Clone, Copy, Debug)]
pub struct Owner(u32);

impl Owner {
    /// This process.
    pub fn current() -> Self {
        watch();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this process was forked from the owner.
    #[inline(always)]
    pub fn in_forked_child(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// What a call says in a child.
pub const REFUSAL: &str = "this process was forked from a rank, and is no part of its job. \
    Make the call in the parent, or start the child as a program of its own";

/// Has `socket` closed in any child that is forked from now on.
pub fn close_in_children(socket: &impl os::AsSocket) {
    watch();
    let number = os::socket_number(socket);
    if let Some(inode) = os::socket_inode(number) {
        sockets().insert(number, inode);
    }
}

fn sockets() -> MutexGuard<'static, Sockets> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| os::at_fork(before, in_parent, in_child));
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(sockets())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Ok(Some(sockets)) = HELD.try_with(Cell::take) {
        let ours =
            sockets.iter().filter(|&(&number, &inode)| os::socket_inode(number) == Some(inode));
        ours.for_each(|(&number, _)| os::disconnect(number));
    }
}
