//! Where a rank's part of a window lies.

use std::sync::Arc;

use rankwire_collectives::kernel::{ElementType, Operator};
use rankwire_transport_api::{BoxFuture, remote::WindowMemory};

/// A step that storage takes. An error says what went wrong.
pub(crate) type Step<'a> = BoxFuture<'a, Result<(), String>>;

/// How `accumulate` combines elements.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    pub operator: Operator,
    pub element: ElementType,
}

/// Bytes that the progress thread and the rank's own accesses reach, at the same time.
///
/// An access that has ended has taken effect. One that is out of range, or that comes while the
/// storage is not open, fails and touches nothing.
pub(crate) trait Storage: Send + Sync + 'static {
    /// Takes the bytes from the program, or gives them back once no access is under way.
    fn set_open(&self, open: bool) -> Step<'_>;

    fn read<'a>(&'a self, offset: usize, destination: &'a mut [u8]) -> Step<'a>;

    fn write<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> Step<'a>;

    /// No other `accumulate` comes between the read and the write of an element.
    fn accumulate<'a>(&'a self, offset: usize, bytes: &'a [u8], fold: Fold) -> Step<'a>;

    /// The bytes themselves, if a link may let peers reach them in place.
    fn exposed(&self) -> Option<Arc<dyn WindowMemory>>;
}
