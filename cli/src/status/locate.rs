//! Finds a job's address and secret. `rankwire run` gives those only to its ranks, whose owner may
//! read them.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use anyhow::{Result, bail};
use rankwire_base::settings::Variables;

use crate::os::{LocalJob, jobs};

/// By root address.
type LocalJobs = BTreeMap<String, LocalJob>;

pub fn job(root: Option<String>) -> Result<Variables> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let mut jobs: LocalJobs = jobs::all().map(|job| (job.root.clone(), job)).collect();
    // The launcher overrides an exported secret, so that counts only for a job that is named.
    let (root, given_secret) = match root.or_else(|| variable("RANKWIRE_ROOT")) {
        Some(root) => (root, variable("RANKWIRE_SECRET")),
        None => (choose(&jobs, &env::current_dir().unwrap_or_default())?.to_owned(), None),
    };
    let mut variables = Variables::default();
    if let Some(secret) = given_secret.or_else(|| jobs.remove(&root)?.secret) {
        variables.set("SECRET", secret);
    }
    variables.set("ROOT", root);

    Ok(variables)
}

/// The root of the only job, or else of the only one that runs in `directory`.
fn choose<'a>(jobs: &'a LocalJobs, directory: &Path) -> Result<&'a str> {
    let mut candidates =
        jobs.iter().filter(|(_, job)| jobs.len() == 1 || job.directory == directory);
    match (candidates.next(), candidates.next()) {
        (Some((root, _)), None) => Ok(root),
        _ if jobs.is_empty() => {
            bail!("you have no job running on this host; name one elsewhere with --root HOST:PORT")
        }
        _ => {
            let choices = jobs.iter().map(|(root, job)| {
                format!("\n  --root {root}  runs in {}", job.directory.display())
            });
            bail!(
                "you have several jobs running on this host; choose one:{}",
                choices.collect::<String>()
            )
        }
    }
}

/// A host's real jobs are not a test's to decide, so these cases are given theirs.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_job_is_an_error_that_says_what_to_do() {
        let message = choose(&LocalJobs::new(), Path::new("/")).unwrap_err().to_string();
        assert!(message.contains("no job running") && message.contains("--root"), "{message}");
    }

    #[test]
    fn the_only_job_is_found_from_any_directory() {
        let job = LocalJob { root: String::new(), secret: None, directory: "/there".into() };
        let jobs = LocalJobs::from([("127.0.0.1:1".into(), job)]);
        assert_eq!(choose(&jobs, Path::new("/here")).unwrap(), "127.0.0.1:1");
    }
}
