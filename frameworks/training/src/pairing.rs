//! Checking that the ranks have the same model.

use rankwire::{Comm, ErrorKind, Result, block_on};
use rankwire_base::error::Cause;

/// `Mismatch` on every rank, if any has other `parameters` than rank 0. `what` they describe is a plural.
pub fn compare(comm: &Comm, what: &str, parameters: &[String]) -> Result<()> {
    let first = block_on(comm.broadcast_value((comm.rank() == 0).then(|| parameters.to_vec()), 0))?;
    let len = parameters.len().max(first.len());
    let difference =
        (0..len).find(|&index| parameters.get(index) != first.get(index)).map(|index| {
            let [own, first] =
                [parameters, &first].map(|all| all.get(index).map_or("no more", |it| it));
            format!("has {own} where rank {} has {first}", comm.world_rank_of(0))
        });
    let found = block_on(comm.allgather_values(&difference))?;
    let Some((rank, difference)) =
        found.into_iter().enumerate().find_map(|(rank, it)| Some((rank, it?)))
    else {
        return Ok(());
    };
    let origin = comm.world_rank_of(rank);
    let message =
        format!("the ranks' {what} differ: rank {origin} {difference}. Give each the same");
    Err(Cause::new(ErrorKind::Mismatch, origin, message).into_error(Some(rank)))
}
