//! What each rank runs: the steps, each in the recovery loop that `Comm::shrink` documents.

use std::sync::Arc;

use fastrand::Rng;
use rankwire::{Comm, ErrorKind, Result};
use rankwire_base::clock;

use crate::{
    cluster::Cluster,
    journal::{Decision, Event},
    scenario::{PEER_TIMEOUT, Phase},
    step::Mail,
};

/// How far the program has come.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    step: usize,
    attempt: usize,
}

pub async fn run(cluster: Arc<Cluster>, mut comm: Comm, start: Place) {
    let rank = comm.world_rank_of(comm.rank());
    if cluster.scenario.has_deadline {
        comm = comm.with_deadline(3 * PEER_TIMEOUT);
    }
    let ending = do_steps(&cluster, &mut comm, start).await;
    cluster.note(rank, ending.unwrap_or_else(|error| Event::Excluded((&error).into())));
    cluster.enter(rank, Phase::Close);
    comm.close().await.expect("closing works on any group");
}

fn members(comm: &Comm) -> Vec<usize> {
    (0..comm.size()).map(|rank| comm.world_rank_of(rank)).collect()
}

/// Leaves out those who do not come.
async fn shrink(comm: &Comm, mut late: Vec<usize>) -> Result<Comm> {
    loop {
        match comm.shrink_without(&late).await {
            Err(error) if error.kind() == ErrorKind::TimedOut => late = error.missing().to_vec(),
            outcome => return outcome,
        }
    }
}

/// Returns how the program ended.
async fn do_steps(cluster: &Cluster, comm: &mut Comm, start: Place) -> Result<Event> {
    let (rank, scenario) = (comm.world_rank_of(comm.rank()), &cluster.scenario);
    let note = |event| cluster.note(rank, event);
    let (mut attempt, mut waiting) = (start.attempt, 0);
    for (number, step) in scenario.steps.iter().enumerate().skip(start.step) {
        if waiting > 0 {
            cluster.note_growth(Place { step: number, attempt });
            cluster.enter(rank, Phase::Grow);
            match comm.grow(waiting).await {
                Ok(grown) => {
                    *comm = grown;
                    note(Event::Decided(Decision::Grown { attempt, members: members(comm) }));
                }
                Err(error) => note(Event::Failed((&error).into())),
            }
        }
        if step.dawdler == Some(rank) {
            if scenario.has_deadline {
                note(Event::Hangs);
            }
            clock::sleep(PEER_TIMEOUT * if scenario.has_deadline { 20 } else { 10 }).await;
        }
        let mut dissents = step.dissenter == Some(rank);
        loop {
            attempt += 1;
            if cluster.enter(rank, Phase::Attempt) {
                return Ok(Event::Leaves);
            }
            let mut mail = Mail::open(comm)?;
            let attempting = async {
                let is_right = step.attempt(comm, &mut mail, attempt).await?;
                if scenario.grows {
                    waiting = comm.newcomers().await?;
                }
                Ok(is_right)
            };
            let outcome: Result<bool> = attempting.await;
            // The rank that a channel waits for may only be waiting itself.
            let mut late = outcome
                .as_ref()
                .err()
                .filter(|_| !step.uses_channel())
                .map_or(Vec::new(), |it| it.missing().to_vec());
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
                outcome.is_err() && (!late.is_empty() || cluster.draw(|r| r.u8(..4) == 0));
            if outcome.is_err()
                && !skips_agree
                && (step.uses_channel() || scenario.grows || cluster.draw(Rng::bool))
            {
                note(Event::Revokes);
                comm.revoke();
            }
            if !skips_agree {
                if cluster.enter(rank, Phase::Agree) {
                    return Ok(Event::Leaves);
                }
                match comm.agree(content).await {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        note(Event::Objects(attempt));
                        late = error.missing().to_vec()
                    }
                    ok => {
                        let ok = ok?;
                        note(Event::Decided(Decision::Agreed { attempt, ok }));
                        if ok {
                            break;
                        }
                    }
                }
            }
            if cluster.enter(rank, Phase::Shrink) {
                return Ok(Event::Leaves);
            }
            note(Event::Revokes);
            *comm = shrink(comm, late).await?;
            if skips_agree {
                note(Event::Decided(Decision::Agreed { attempt, ok: false }));
            }
            note(Event::Decided(Decision::Shrunk { attempt, members: members(comm) }));
        }
    }
    Ok(Event::Finished(members(comm)))
}
