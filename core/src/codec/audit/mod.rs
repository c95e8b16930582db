//! Checks that what a value's `Serialize` writes is what its type's `Deserialize` will read.
//!
//! The check of a number does not depend on its value, so the compiler lifts it out of a loop over
//! a `Vec` of numbers, and then drops the loop.

mod auditor;
mod parts;

use std::cell::Cell;
use std::fmt;

use serde::Serialize;

use self::auditor::Auditor;
use super::schema::{Node, Schema};

#[derive(Debug)]
pub(super) enum Objection {
    /// The value cannot be carried, for this reason.
    Refused(String),
    /// The value departs from the schema in a way that may be harmless.
    Unproven,
}

impl fmt::Display for Objection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Refused(reason) => reason,
            Self::Unproven => {
                "its `Serialize` and `Deserialize` differ; make them mirror each other"
            }
        })
    }
}

impl From<Objection> for String {
    fn from(objection: Objection) -> Self {
        objection.to_string()
    }
}

impl std::error::Error for Objection {}

impl serde::ser::Error for Objection {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Refused(format!("its `Serialize` failed ({cause}); send a value that it accepts"))
    }
}

struct Audit<'a> {
    nodes: &'a [Node],
    elements: Cell<usize>,
}

/// Returns how many elements the value's sequences and maps have in all. Without a schema it checks
/// only what the value shows by itself, and never finds it [`Objection::Unproven`].
pub(super) fn audit<T: Serialize>(value: &T, schema: Option<&Schema>) -> Result<usize, Objection> {
    let nodes = schema.map_or(&[][..], |schema| &schema.nodes);
    let audit = Audit { nodes, elements: Cell::new(0) };
    value.serialize(Auditor { audit: &audit, node: nodes.get(Schema::ROOT), depth: 0 })?;
    Ok(audit.elements.get())
}
