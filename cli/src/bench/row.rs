//! One line of results.

use serde::Serialize;

use super::element::Redop;

/// The figures for one size. The field names are those of the JSON.
#[derive(Clone, Serialize)]
pub struct Row {
    pub size: usize,
    pub count: usize,
    pub r#type: &'static str,
    pub redop: Option<Redop>,
    pub root: Option<usize>,
    /// How many calls `time_us` is taken from.
    pub iters: usize,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub wrong: u64,
    /// What the library has chosen, and why. Point-to-point calls have no choice.
    pub algorithm: Option<&'static str>,
    pub reason: Option<&'static str>,
}
