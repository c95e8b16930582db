//! The variables by which a launcher is recognised.

mod slurm_step;

use std::{collections::HashMap, str::FromStr};

/// The variables that are set, not empty, and text.
pub(super) struct Environment(pub HashMap<String, String>);

impl Environment {
    /// It comes with a warning if the variables of a Slurm step were set aside.
    pub fn of_this_process() -> (Self, Option<String>) {
        let text = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let mut environment = Self(text.filter(|(_, value)| !value.is_empty()).collect());
        let warning = slurm_step::review(&mut environment);
        (environment, warning)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.trim().parse().ok()
    }
}
