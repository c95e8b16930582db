//! Carrying on without the ranks that have died, and with their replacements.

use rankwire::{Result, prelude::*};

/// Repeats `attempt` until it has succeeded on every live rank. `world` shrinks to the survivors.
pub async fn until_done<T>(
    world: &mut Comm,
    attempt: impl AsyncFn(&Comm) -> Result<T>,
) -> Result<T> {
    loop {
        let outcome = match attempt(world).await {
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            // Others may wait for this rank.
            outcome => outcome.inspect_err(|_| world.revoke()),
        };
        // A collective can succeed on one rank and fail on another. All must make the same choice.
        if world.agree(outcome.is_ok()).await? {
            return outcome;
        }
        *world = world.shrink().await?;
        if world.rank() == 0 {
            eprintln!("ranks left to carry on: {}", world.size());
        }
    }
}

/// Grows `world` by the processes that wait to join it.
pub async fn let_newcomers_in(world: &mut Comm) -> Result<()> {
    let growing = async {
        match world.newcomers().await? {
            0 => Ok(None),
            waiting => world.grow(waiting).await.map(Some),
        }
    };
    match growing.await {
        Ok(Some(grown)) => *world = grown,
        // The group is broken then, so the next attempt recovers, and they wait for another turn.
        Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
        Ok(None) | Err(_) => {}
    }
    Ok(())
}
