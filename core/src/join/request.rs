//! What a caller wants, said once both ends are proved.

use serde::{Deserialize, Serialize};

use super::rendezvous::Application;
use crate::engine::Consultation;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Join(Application),
    Link {
        instance: u64,
    },
    Consult {
        instance: u64,
        question: Consultation,
    },
    /// From `rankwire status`.
    Survey,
}
