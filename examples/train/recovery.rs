//! Carrying on without the ranks that have died.

use rankwire::{Result, prelude::*};

/// Repeats `attempt` until it has succeeded on every live rank. `world` shrinks to the survivors.
pub async fn until_done<T>(
    world: &mut Comm,
    attempt: impl AsyncFn(&Comm) -> Result<T>,
) -> Result<T> {
    loop {
        let outcome = match attempt(world).await {
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            outcome => outcome,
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
