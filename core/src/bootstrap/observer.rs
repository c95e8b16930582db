//! Looking into a running job from outside.

use std::{io, time::Duration};

use rankwire_base::{
    clock,
    error::{ErrorKind, Result, error, invalid},
    settings::{Settings, Variables},
};

use super::{
    conversation::Line,
    handshake::{Credentials, OBSERVER, Refusal},
    rendezvous::reach,
    request::Request,
    secret,
};
use crate::survey::Survey;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Asks the rank that listens at `RANKWIRE_ROOT` for a survey. This takes the job's secret.
pub async fn observe(variables: &Variables) -> Result<Survey> {
    let settings = Settings::new(variables)?;

    let root = settings.root.as_ref().ok_or_else(|| invalid("RANKWIRE_ROOT is not set"))?;
    let credentials = Credentials {
        secret: secret::of(&settings)?,
        job: settings.job.clone(),
        rank: OBSERVER,
        encrypts: true,
    };
    let asking = async {
        let mut conversation = reach(root, &credentials).await?;
        conversation.say(&Request::Survey).await?;
        conversation.hear().await.map_err(|_| {
            io::Error::other("it gave no answer, so the job may still be forming").into()
        })
    };
    let outcome: Result<Survey, Refusal> =
        clock::timeout(TIMEOUT, asking).await.unwrap_or_else(|elapsed| Err(Refusal::Io(elapsed)));
    outcome.map_err(|refusal| {
        let reason = match refusal {
            Refusal::Secret => "it has another secret. Set RANKWIRE_SECRET to that of its ranks".into(),
            _ if refusal.is_absence() => {
                "nothing listens there. Rank 0 does, from `init` until it ends, in a job of two or more".into()
            }
            other => other.to_string(),
        };
        error(ErrorKind::Join, format!("cannot look into the job at {root}: {reason}"))
    })
}
