//! Memory that peers read and write without its owner's program taking part.

use std::{io, sync::Arc};

use crate::{
    engine::{parked::Key, waiter::Step},
    error::Cause,
    frame::Loan,
    group::{Group, Outcome},
    link::BoxFuture,
};

/// The memory of a window on this rank. It stays mapped for as long as the value lives.
pub trait Exposed: Send + Sync {
    /// Its first byte, at the start of a page.
    fn start(&self) -> *mut u8;

    /// Its length in bytes.
    fn size(&self) -> usize;
}

/// A window of a peer, reached in place. The caller has checked every range.
///
/// The slices are touched only while the future that borrows them is polled. After an error, the
/// caller has the peer's library thread serve the access instead.
pub trait PeerWindow: Send + Sync {
    /// Ends once `bytes` are in the peer's memory.
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>>;

    /// Fills `destination` from `offset` on.
    fn get<'a>(&'a self, offset: usize, destination: &'a mut [u8])
    -> BoxFuture<'a, io::Result<()>>;

    /// Ends once no access whose future was dropped or forgotten can still reach the peer's memory.
    ///
    /// After an error here or in an access, the caller has the peer
    /// [withdraw](crate::link::Link::withdraw) the memory, which must then make that so.
    fn settle(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }
}

/// What a window needs of the links to its members.
impl Group {
    /// Lets the member `rank` reach `memory` in place. The loan is [`Loan::NONE`] if it cannot.
    pub fn expose(&self, rank: usize, memory: &Arc<dyn Exposed>) -> Loan {
        let links = &mut self.engine.lock().links;
        links.link(self.members()[rank]).map_or(Loan::NONE, |link| link.expose(memory))
    }

    /// Revokes what [`expose`](Self::expose) gave to `rank`.
    pub fn withdraw(&self, rank: usize, loan: Loan) {
        match self.engine.lock().links.link(self.members()[rank]) {
            Some(link) if loan != Loan::NONE => link.withdraw(loan),
            _ => {}
        }
    }

    /// Opens the `len` bytes that `rank` exposed.
    pub fn attach(&self, rank: usize, loan: Loan, len: usize) -> io::Result<Box<dyn PeerWindow>> {
        match self.engine.lock().links.link(self.members()[rank]) {
            Some(link) if loan != Loan::NONE => link.attach(loan, len),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Why `rank` cannot be reached any more, if that is so.
    pub fn absence(&self, rank: usize) -> Option<Cause> {
        self.engine.lock().links.gone(self.members()[rank]).cloned()
    }

    /// Ends once `rank` cannot be reached any more.
    pub fn until_absent(&self, rank: usize) -> impl Future<Output = Cause> {
        self.engine.wait(move |state, _| match state.links.gone(self.members()[rank]) {
            Some(cause) => Step::Done(cause.clone()),
            None => Step::Blocked(Key::Delivery),
        })
    }

    /// Comes before `bytes` are moved in place: lets other tasks run if that is due, and fails if
    /// `rank` has gone.
    pub fn approach(&self, rank: usize, bytes: usize) -> impl Future<Output = Outcome> {
        self.engine.wait(move |state, _| {
            state.count_work(bytes);
            let gone = state.links.gone(self.members()[rank]);
            Step::Done(gone.map_or(Ok(()), |cause| Err(cause.clone().into())))
        })
    }
}
