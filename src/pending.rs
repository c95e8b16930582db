//! Operations that run on the library's thread.

use std::{
    fmt, panic,
    pin::Pin,
    task::{Context, Poll},
};

use rankwire_core::{error::error, group::Group};
use tokio::task::JoinHandle;

use crate::{ErrorKind, Result};

/// An operation that advances while the caller computes. Awaiting it gives its buffers back.
///
/// # Errors
/// Those of the call that it stands for, and `Closed` if this rank leaves the job first. An error
/// does not give the buffers back. If an operator panics, awaiting it does.
///
/// # Cancel safety
/// It runs on when it is dropped, until it ends or its group is closed.
#[must_use = "await it to learn whether the operation succeeded"]
pub struct Pending<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn start(
        group: &Group,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        Self(group.engine().runtime().spawn(operation))
    }
}

impl<T> Pending<T> {
    /// Whether awaiting it would return at once.
    pub fn is_done(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map(|joined| {
            match joined.map_err(|ended| ended.try_into_panic()) {
                Ok(outcome) => outcome,
                Err(Ok(panic_in_operator)) => panic::resume_unwind(panic_in_operator),
                Err(Err(_)) => Err(error(
                    ErrorKind::Closed,
                    "this rank left the job before the operation had finished",
                )),
            }
        })
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").field("done", &self.is_done()).finish()
    }
}
