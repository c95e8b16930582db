//! What a part of the library reports of this host.

use serde::{Deserialize, Serialize};

/// One line of `rankwire doctor`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// What was looked at.
    pub subject: String,
    /// What was found.
    pub detail: String,
    /// What to do, if that is a problem.
    pub remedy: Option<String>,
}

impl Finding {
    /// Something that is in order.
    pub fn fact(subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { subject: subject.into(), detail: detail.into(), remedy: None }
    }

    /// Something that is not.
    pub fn problem(
        subject: impl Into<String>,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::fact(subject, detail) }
    }
}
