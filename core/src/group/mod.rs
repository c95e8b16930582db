//! A group of ranks, and the interface that collectives are written against.

mod agree;
mod call;
mod closing;
mod grow;
mod pending;
mod placement;
mod remote;
mod sink;

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use rankwire_base::error::{Cause, Error, ErrorKind, Result, invalid};

use self::placement::Members;
use crate::{
    activity::{Activity, Site},
    communicator::{Communicator, WORLD},
    engine::Engine,
    protocol::ledger::{Break, Panic},
};

pub use self::{
    agree::Terms,
    call::{Call, DEFAULT_WINDOW, Overflow},
    closing::{Backlog, Unseen, Work, Working},
    grow::Offer,
    pending::PendingGroup,
    placement::Placement,
};

/// How a step of a collective ends. The box keeps success in registers.
pub type Outcome<T = ()> = Result<T, Box<Cause>>;

/// This rank's membership of a group. Dropping it closes the group.
pub struct Group {
    pub(crate) engine: Arc<Engine>,
    pub(crate) communicator: Arc<Communicator>,
    rank: usize,
    members: Members,
    /// A bit for each member that is known to be a contact, which saves the communicator's lock.
    contacts: Box<[AtomicU64]>,
    backlog: Arc<Backlog>,
    /// Whether it is the latest group of all ranks. Only that one grows, so no two give out the same number.
    is_whole_job: AtomicBool,
    /// For the collectives to note which row of their table they have last chosen.
    pub last_choice: AtomicUsize,
    /// For the calls that are enqueued on streams to keep their state in.
    pub enqueued: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Group {
    /// The group of every rank. Each engine has it made once.
    pub fn world(engine: Arc<Engine>) -> Arc<Self> {
        let (rank, size) = (engine.rank(), engine.roster().members.len());
        let world = engine.communicator(WORLD).expect("the world is open until it is dropped");
        let members = Members::new(engine.roster(), (0..size).collect(), None);
        let world = Self::new(engine, world, rank, members);
        world.is_whole_job.store(true, Relaxed);
        world
    }

    fn new(
        engine: Arc<Engine>,
        communicator: Arc<Communicator>,
        rank: usize,
        members: Members,
    ) -> Arc<Self> {
        let group = Arc::new(Self {
            engine,
            communicator,
            rank,
            contacts: (0..members.len().div_ceil(64)).map(|_| 0.into()).collect(),
            members,
            backlog: Arc::default(),
            is_whole_job: false.into(),
            last_choice: usize::MAX.into(),
            enqueued: OnceLock::new(),
        });
        let (ranks, handle) = (group.members.ranks.clone(), Arc::downgrade(&group));
        group.communicator.set_members(rank, ranks, handle);
        group
    }

    /// Identifies the group within its job, the same on every member.
    #[inline]
    pub fn id(&self) -> u64 {
        self.communicator.context
    }

    /// Another open group of this rank, by its [id](Self::id).
    pub fn find(&self, id: u64) -> Option<Arc<Self>> {
        let handle = self.engine.communicator(id)?.with(|state| state.handle.clone())?;
        handle.upgrade()?.downcast().ok()
    }

    /// The rank's engine.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Where the members are.
    #[inline]
    pub fn placement(&self) -> Placement {
        self.members.placement
    }

    /// The members on each host in ascending order, with the hosts in the order of their first.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.members.hosts
    }

    /// The world rank of each member.
    #[inline]
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// The member with this world rank.
    #[inline]
    pub fn rank_of(&self, world_rank: usize) -> Option<usize> {
        if self.members.get(world_rank) == Some(&world_rank) {
            return Some(world_rank);
        }
        let index =
            self.members.by_world_rank.binary_search_by_key(&world_rank, |pair| pair.0).ok()?;
        Some(self.members.by_world_rank[index].1)
    }

    /// The world rank of a member that the user named.
    #[inline]
    pub fn check_rank(&self, rank: usize) -> Result<usize> {
        self.members.get(rank).copied().ok_or_else(|| invalid(self.out_of_range("rank", rank)))
    }

    /// Says that `rank`, which plays this `role` in a call, is no member.
    #[cold]
    pub fn out_of_range(&self, role: &str, rank: usize) -> String {
        let size = self.size();
        format!("{role} {rank} is out of range: this group has {size}, from 0 to {}", size - 1)
    }

    /// A member as messages name it.
    pub fn describe(&self, rank: usize) -> String {
        self.engine.roster().describe(self.members[rank])
    }

    /// Turns a cause into the error of a call on this group.
    #[cold]
    pub fn error(&self, cause: Cause) -> Error {
        if let Some(culprit) = cause.origin
            && culprit != self.engine.rank()
            && !self.engine.owner().in_forked_child()
        {
            self.engine.lifeline.blame(culprit);
        }
        cause.into_error_by(|rank| self.rank_of(rank))
    }

    /// A failure whose origin is the member `rank`.
    pub fn cause(&self, kind: ErrorKind, rank: usize, message: String) -> Cause {
        Cause::new(kind, self.members[rank], message)
    }

    /// Says that this rank's arguments are wrong.
    #[cold]
    pub fn refusal(&self, operation: &str, site: Site, reason: &str) -> Cause {
        let who = self.describe(self.rank);
        let message = format!("{operation} at {site} cannot be right on {who}: {reason}");
        self.cause(ErrorKind::InvalidArgument, self.rank, message)
    }

    /// Refuses a collective's arguments, without leaving the other members waiting for it.
    #[cold]
    pub fn refuse(&self, operation: &str, site: Site, reason: &str) -> Error {
        let cause = self.refusal(operation, site, reason);
        if let Some(from) = self.communicator.void_call(&cause) {
            self.engine.break_group(Break { group: self.id(), from, cause: cause.clone() });
        }
        self.error(cause)
    }

    /// Has the receivers of the channel or the group `context` told that a panic cut it short.
    #[cold]
    pub(crate) fn note_panic(&self, context: u64) {
        let message = format!(
            "a panic on {} dropped its sender, so messages may be missing. \
             Look at its output for the panic",
            self.describe(self.rank)
        );
        let cause = Cause::new(ErrorKind::Cancelled, self.engine.rank(), message);
        if self.communicator.is_open() {
            self.engine.hear_of_panic(Panic { context, cause });
        }
    }

    /// The error of a collective, or of a call like one.
    #[cold]
    fn failure(&self, Activity { operation, site, .. }: Activity, mut cause: Cause) -> Error {
        let rank = self.engine.rank();
        cause.message = format!("{operation} at {site} failed on rank {rank}: {}", cause.message);
        self.error(cause)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.note_panic(self.id());
        }
        self.engine.close_group(&self.communicator);
    }
}
