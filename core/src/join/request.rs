//! What a caller wants, said once both ends are proved.

use serde::{Deserialize, Serialize};

use super::{relay::Errand, tree::Application};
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
    /// An applicant wants the verdict from this rank.
    Follow {
        instance: u64,
    },
    /// Part of connecting a pair the other way round.
    Relay {
        instance: u64,
        errand: Errand,
    },
}
