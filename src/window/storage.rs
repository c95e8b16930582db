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

/// How one element is changed, by an access that returns what it was.
#[derive(Clone, Copy)]
pub(crate) enum Update {
    Fold(Fold),
    /// The operand is two elements. It becomes the second if it has the bits of the first.
    CompareExchange,
}

impl Update {
    /// The size of the element that it changes with an `operand`.
    pub fn element_size(self, operand: &[u8]) -> usize {
        if let Self::CompareExchange = self { operand.len() / 2 } else { operand.len() }
    }
}

/// Bytes that the progress thread and the rank's own accesses reach, at the same time.
///
/// An access that has ended has taken effect. One that is out of range, or that comes while the
/// storage is not open, fails and touches nothing.
pub(crate) trait Storage: Send + Sync + 'static {
    /// Takes the bytes from the program, or gives them back once no access is under way.
    fn set_open(&self, open: bool) -> Step<'_>;

    fn read<'a>(&'a self, offset: usize, destination: &'a mut [u8]) -> Step<'a>;

    /// With a `fold`, it accumulates: no other such call comes between the read and the write of an element.
    fn write<'a>(&'a self, offset: usize, bytes: &'a [u8], fold: Option<Fold>) -> Step<'a>;

    /// Changes one element, and copies what it was to `before`. It is atomic as accumulating is, and with that.
    fn update<'a>(
        &'a self,
        offset: usize,
        operand: &'a [u8],
        update: Update,
        before: &'a mut [u8],
    ) -> Step<'a>;

    /// The bytes themselves, if a link may let peers reach them in place.
    fn exposed(&self) -> Option<Arc<dyn WindowMemory>>;
}
