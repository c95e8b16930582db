//! Finds a type's schema by deserializing made-up values.
//!
//! One value shows only one variant of each enum, so tracing takes many passes. Each follows a route
//! to a part that is still unknown, and makes everything beside the route as small as it can.
//! Containers are told apart by their visitor's type, since serde's names for them are not unique:
//! every `Result<T, E>` is `"Result"`.

mod graph;
mod tracer;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::de::DeserializeOwned;

use self::graph::{Graph, Stop};
use self::tracer::Tracer;
use super::schema::Schema;

/// Passes are fruitless while they look for the variant that ends a recursion, and for ever behind
/// a type that has no values.
const MAX_FRUITLESS_PASSES: usize = 10_000;

pub(super) enum Outcome {
    Traced(Schema),
    /// The type rejects the made-up values, or its structure depends on them.
    Opaque,
    /// The format cannot carry the type, for this reason.
    Unsupported(String),
}

pub(super) fn trace<T: DeserializeOwned>() -> Outcome {
    explore(|tracer| T::deserialize(tracer).is_ok())
}

fn explore(deserialize: fn(Tracer<'_>) -> bool) -> Outcome {
    let mut graph = Graph::default();
    let mut fruitless = 0;
    while let Some(route) = graph.route_to_unknown() {
        let known = graph.discoveries;
        // A validating type may assert what no made-up value meets.
        let pass = catch_unwind(AssertUnwindSafe(|| deserialize(Tracer::new(&mut graph, &route))));
        match (graph.stop.take(), pass) {
            (Some(Stop::Unsupported(reason)), _) => return Outcome::Unsupported(reason),
            (Some(Stop::Retry), Ok(_)) | (None, Ok(true)) => {}
            _ => return Outcome::Opaque,
        }
        fruitless = if graph.discoveries == known { fruitless + 1 } else { 0 };
        if fruitless == MAX_FRUITLESS_PASSES {
            return Outcome::Opaque;
        }
    }
    Outcome::Traced(graph.into_schema())
}
