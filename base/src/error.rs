//! The one error type, and the form in which a failure travels between ranks.

use std::{error, fmt, io, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::text::printable;

/// The result of a Rankwire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A rank ended, or fell silent, without having left the job.
    PeerLost,
    /// The other side, or this rank, has closed what the call needs.
    Closed,
    /// Ranks disagree on a collective's arguments or on a channel's type.
    Mismatch,
    /// A rank dropped a collective, a sender or an actor before its work was finished.
    Cancelled,
    /// An argument, a value or a setting cannot be right.
    InvalidArgument,
    /// The job could not form.
    Join,
    /// An actor's handler panicked.
    ActorFailed,
    /// Bytes cannot move between two live ranks.
    Transport,
    /// The sum or the product of integers does not fit their type.
    Overflow,
    /// A call has passed its deadline. [`Error::missing`] tells whom it was waiting for.
    TimedOut,
    /// Made by [`Error::other`] or from an [`io::Error`].
    Other,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum WireKind {
    PeerLost,
    Closed,
    Mismatch,
    Cancelled,
    InvalidArgument,
    Join,
    ActorFailed,
    Transport,
    Overflow,
    TimedOut,
    Other,
}

/// A failure, with the rank at its origin and what to do about it.
///
/// `Debug` prints the same sentence as `Display`, so `main` can return it.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    world_rank: Option<usize>,
    missing: Vec<usize>,
    error: Box<dyn error::Error + Send + Sync>,
}

impl Error {
    /// Wraps an error of the program's own, or a message, as [`ErrorKind::Other`].
    pub fn other(error: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        Self(Arc::new(Details {
            kind: ErrorKind::Other,
            rank: None,
            world_rank: None,
            missing: Vec::new(),
            error,
        }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at the origin of the failure, numbered in the group of the failed call.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The rank at the origin of the failure, numbered in the whole job.
    pub fn world_rank(&self) -> Option<usize> {
        self.0.world_rank
    }

    /// After [`ErrorKind::TimedOut`], the ranks that held the call up, numbered in its group. Otherwise none.
    ///
    /// For a collective, they had not made the call, or did not answer. Those that were only waiting for one
    /// of them in another call are left out. It names 1,500 at most.
    pub fn missing(&self) -> &[usize] {
        &self.0.missing
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(formatter)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self} [{:?}]", self.kind())
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.0.error.source()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::other(error)
    }
}

/// An error with no rank at its origin.
///
/// This is not a method, because every method of [`Error`] is part of the stable interface.
pub fn error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Cause::without_origin(kind, message.into()).into_error(None)
}

/// `error`, with another sentence at its end.
pub fn with_remark(error: &Error, remark: &str) -> Error {
    let (kind, origin) = (error.kind(), error.world_rank());
    Cause { origin, ..Cause::without_origin(kind, format!("{error}. {remark}")) }
        .into_error(error.rank())
}

/// An [`ErrorKind::InvalidArgument`].
pub fn invalid(message: impl Into<String>) -> Error {
    error(ErrorKind::InvalidArgument, message)
}

/// A failure as ranks tell it to each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// What kind of thing went wrong.
    #[serde(with = "WireKind")]
    pub kind: ErrorKind,
    /// The world rank at the origin.
    pub origin: Option<usize>,
    /// The whole sentence for the user.
    pub message: String,
    /// The world ranks that a call which has timed out was waiting for.
    pub missing: Vec<u16>,
}

impl Cause {
    /// A cause must fit in one control frame.
    const LONGEST: usize = 3000;
    const MOST_MISSING: usize = 1500;

    /// A failure whose origin is the world rank `origin`.
    pub fn new(kind: ErrorKind, origin: usize, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(Self::LONGEST));
        Self { origin: Some(origin), ..Self::without_origin(kind, message) }
    }

    /// A failure that no rank is at the origin of.
    pub fn without_origin(kind: ErrorKind, message: String) -> Self {
        Self { kind, origin: None, message, missing: Vec::new() }
    }

    /// A deadline has passed while a call waited for these world ranks.
    pub fn timed_out(missing: &[usize], mut message: String) -> Self {
        let missing =
            Vec::from_iter(missing.iter().take(Self::MOST_MISSING).map(|&rank| rank as u16));
        message.truncate(message.floor_char_boundary(Self::LONGEST + 600 - 2 * missing.len()));
        let origin = missing.first().map(|&rank| rank.into());
        Self { kind: ErrorKind::TimedOut, origin, message, missing }
    }

    /// The error for a group in which the origin has the number `rank`.
    pub fn into_error(self, rank: Option<usize>) -> Error {
        self.into_error_by(|_| rank)
    }

    /// The error for a group in which `rank_of` gives each world rank's number.
    pub fn into_error_by(self, rank_of: impl Fn(usize) -> Option<usize>) -> Error {
        let Self { kind, origin: world_rank, message, missing } = self;
        let rank = world_rank.and_then(&rank_of);
        let missing = missing.into_iter().filter_map(|it| rank_of(it.into())).collect();
        let error = printable(&message).into();
        Error(Arc::new(Details { kind, rank, world_rank, missing, error }))
    }
}
