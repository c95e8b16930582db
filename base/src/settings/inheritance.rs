//! Telling the variables that `rankwire run` gave a rank from those of the jobs that this rank starts.
//!
//! A child inherits its rank's place in the job. So the launcher records a checksum of each value
//! that it gave, and of what other launchers had set by then.

use std::ffi::OsString;

use crate::checksum;

/// The variable that holds the record.
pub const RECORD: &str = "RANKWIRE_LAUNCHED_WITH";

/// What makes a process one rank of one job.
const PLACE: [&str; 8] = [
    "RANKWIRE_SIZE",
    "RANKWIRE_RANK",
    "RANKWIRE_ROOT",
    "RANKWIRE_JOB",
    "RANKWIRE_LOCAL_RANK",
    "RANKWIRE_LAUNCHER",
    "RANKWIRE_REPLACES",
    "RANKWIRE_TRACE",
];

/// Launchers set these anew for what they start, and wrapper scripts have no reason to.
const OF_LAUNCHERS: [&str; 9] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_TASK_PID",
    "PMI_FD",
    "PMIX_NAMESPACE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "FLUX_JOB_ID",
    "PALS_APID",
];

fn entry(name: &str, value: OsString) -> String {
    let bytes = [name.as_bytes(), b"=", value.as_encoded_bytes()].concat();
    format!("{:08x}", checksum(&bytes) as u32)
}

/// The value of [`RECORD`] for a rank that starts with these variables.
pub fn record(variable: impl Fn(&str) -> Option<OsString>) -> String {
    let names = PLACE.iter().chain(&OF_LAUNCHERS);
    names.filter_map(|name| Some(entry(name, variable(name)?))).collect::<Vec<_>>().join(",")
}

/// The variables that describe a job round this process, and not its own.
pub(super) fn of_outer_job(variable: impl Fn(&str) -> Option<OsString>) -> Vec<&'static str> {
    let Some(record) = variable(RECORD).and_then(|record| record.into_string().ok()) else {
        return Vec::new();
    };
    let is_inherited = |name: &&str| Some(record.contains(&entry(name, variable(name)?)));
    let is_new = |name: &&str| is_inherited(name) == Some(false);
    let works_alone = is_new(&"RANKWIRE_SIZE") && variable("RANKWIRE_SIZE") == Some("1".into());
    let has_other_job = works_alone || OF_LAUNCHERS.iter().any(is_new);
    PLACE.into_iter().filter(|name| has_other_job && is_inherited(name) == Some(true)).collect()
}
