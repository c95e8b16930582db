//! Rankwire's collectives: the algorithms, the choice between them, and the reduction kernels.
//!
//! Every collective starts with the preflight, whose pattern does not depend on its arguments and
//! which carries a small payload along. A larger one then takes an algorithm that one table selects
//! from what was agreed. Everything here works on bytes, and names no transport.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod algorithm;
mod counted;
mod description;
mod device;
mod doubling;
mod flow;
mod host;
mod inline;
pub mod kernel;
mod layout;
mod moving;
mod plan;
mod preflight;
mod reducing;
mod reduction;
mod scratch;
mod select;
mod sparse;
mod split;
mod uneven;

pub use description::{Element, Operation};
pub use device::Operands;
pub use flow::{Flow, Pattern};
pub use layout::Layout;
pub use plan::Tuning;
use rankwire_base::error::Error;
pub use rankwire_base::settings::Algorithm;
use rankwire_core::group::{Call, Outcome};
pub use select::Choice;

use crate::{
    description::{COPIES, Description, Identity, SHARED},
    plan::Plan,
    select::{Facts, Task},
};

pub use reduction::{Combine, Custom, Reduction};

/// A collective that has its place in its group's order, and has yet to run.
///
/// The methods are the collectives. They expect arguments that have been checked.
pub struct Collective {
    call: Call,
    description: Description,
    identity: Identity,
    /// The element type's name, for a mismatch.
    type_name: &'static str,
    element_size: usize,
    plan: Plan,
    /// Whether the preflight has shown that some rank's data is on a device.
    meets_device: bool,
    /// Whether it has failed for the fingerprint of the counts.
    has_other_counts: bool,
}

impl Collective {
    /// `shared` tells whether peers can map this rank's buffers.
    #[inline(always)]
    pub fn new(
        call: Call,
        operation: Operation,
        element: Element,
        shared: bool,
        mut tuning: Tuning,
    ) -> Self {
        tuning.algorithm = tuning.algorithm.or(call.group().engine().roster().algorithm);
        Self {
            description: Description::new(operation, element, shared),
            identity: Identity { element: element.fingerprint, parts: 0 },
            type_name: element.name,
            element_size: element.size,
            plan: Plan { size: call.size(), placement: call.group().placement(), tuning },
            call,
            meets_device: false,
            has_other_counts: false,
        }
    }

    /// Finishes with a method's outcome. A failure breaks the group.
    #[inline(always)]
    pub fn end<T>(&mut self, outcome: Outcome<T>) -> Result<T, Error> {
        self.call.end(outcome)
    }

    /// The underlying call.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// The facts for a task on `len` bytes in all.
    #[inline]
    fn facts(&self, task: Task, len: usize, reduction: Option<Reduction<'_>>) -> Facts {
        let (widened, element, commutes) = reduction
            .map_or((len, 1, true), |it| (it.widened(len), it.partial_size(), it.commutes()));
        Facts {
            plan: self.plan,
            task,
            len,
            widened,
            element,
            commutes,
            is_shared: self.description.has(SHARED),
            prefers_copying: self.description.has(COPIES),
        }
    }

    /// Whether the payload is to piggyback on the preflight.
    #[inline]
    fn piggybacks(&self, task: Task, len: usize, reduction: Option<Reduction<'_>>) -> bool {
        let facts = self.facts(task, len, reduction);
        facts.piggybacks().map(|choice| choice.note(self.call.group(), &facts)).is_some()
    }

    /// Tells the others how this rank would have a payload moved that does not piggyback.
    fn state_preference(&mut self, task: Task, len: usize) {
        if self.facts(task, len, None).this_host_reads_faster() {
            self.description.set(COPIES, false);
        }
    }

    /// The preflight of a payload that does not piggyback. It carries nothing, like a barrier's.
    fn preflight_for(&mut self, task: Task, len: usize) -> impl Future<Output = Outcome> {
        self.state_preference(task, len);
        self.barrier()
    }

    /// The algorithm for a payload that does not piggyback.
    fn select(&self, task: Task, len: usize, reduction: Option<Reduction<'_>>) -> Algorithm {
        let facts = self.facts(task, len, reduction);
        facts.choose().note(self.call.group(), &facts)
    }

    /// Whether `RANKWIRE_VERIFY` is on.
    fn verifies(&self) -> bool {
        self.call.group().engine().roster().verify
    }

    /// This rank, and the number of ranks.
    #[inline]
    fn place(&self) -> (usize, usize) {
        (self.call.rank(), self.call.size())
    }
}

/// The buffers of a reduction. Without an `input`, it works in place.
pub struct Buffers<'a> {
    /// As long as `output`.
    pub input: Option<&'a [u8]>,
    /// Where the result goes.
    pub output: &'a mut [u8],
}

impl Buffers<'_> {
    #[inline]
    fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    #[inline]
    fn part(&mut self, range: std::ops::Range<usize>) -> Buffers<'_> {
        Buffers {
            input: self.input.map(|input| &input[range.clone()]),
            output: &mut self.output[range],
        }
    }
}
