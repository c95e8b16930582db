//! What each rank runs: the steps, each in the recovery loop that `Comm::shrink` documents.

use std::sync::Arc;

use rankwire::{Comm, Result};
use tokio::time;

use crate::{
    cluster::Cluster,
    journal::{Decision, Event},
    scenario::{PEER_TIMEOUT, Phase},
    step::Mail,
};

pub async fn run(cluster: Arc<Cluster>, mut comm: Comm) {
    let rank = comm.rank();
    let ending = do_steps(&cluster, &mut comm).await;
    cluster.note(rank, ending.unwrap_or_else(|error| Event::Excluded((&error).into())));
    cluster.enter(rank, Phase::Close);
    comm.close().await.expect("closing works on any group");
}

fn members(comm: &Comm) -> Vec<usize> {
    (0..comm.size()).map(|rank| comm.world_rank_of(rank)).collect()
}

/// Returns how the program ended.
async fn do_steps(cluster: &Cluster, comm: &mut Comm) -> Result<Event> {
    let rank = comm.rank();
    let note = |event| cluster.note(rank, event);
    let mut attempt = 0;
    for step in &cluster.scenario.steps {
        if step.dawdler == Some(rank) {
            time::sleep(10 * PEER_TIMEOUT).await;
        }
        let mut dissents = step.dissenter == Some(rank);
        loop {
            attempt += 1;
            if cluster.enter(rank, Phase::Attempt) {
                return Ok(Event::Leaves);
            }
            let mut mail = Mail::open(comm)?;
            let outcome = step.attempt(comm, &mut mail, attempt).await;
            match &outcome {
                Ok(true) => {}
                Ok(false) => note(Event::WrongResult),
                Err(error) => note(Event::Failed(error.into())),
            }
            let content = !std::mem::take(&mut dissents) && outcome.is_ok();
            if !content {
                note(Event::Objects(attempt));
            }
            // Going straight to `shrink` counts as a vote against.
            let skips_agree =
                outcome.is_err() && (step.strands_others() || cluster.draw(|r| r.u8(..4) == 0));
            if !skips_agree {
                if cluster.enter(rank, Phase::Agree) {
                    return Ok(Event::Leaves);
                }
                let ok = comm.agree(content).await?;
                note(Event::Decided(Decision::Agreed { attempt, ok }));
                if ok {
                    break;
                }
            }
            if cluster.enter(rank, Phase::Shrink) {
                return Ok(Event::Leaves);
            }
            note(Event::CallsShrink);
            *comm = comm.shrink().await?;
            if skips_agree {
                note(Event::Decided(Decision::Agreed { attempt, ok: false }));
            }
            note(Event::Decided(Decision::Shrunk(members(comm))));
        }
    }
    Ok(Event::Finished(members(comm)))
}
