//! A grid whose axes have names, and each a group.

use rankwire_base::error::{Cause, invalid};

use crate::{Comm, ErrorKind, Result};

/// The ranks of a group along named axes, such as data by tensor. Made by [`Comm::mesh`].
#[derive(Clone, Debug)]
pub struct Mesh {
    comm: Comm,
    axes: Vec<(String, Comm)>,
}

impl Comm {
    /// Arranges the ranks along `axes`, each a name and a number of ranks, which is chosen where it is 0.
    ///
    /// Ranks that are next to each other share the last axis. So put the axis with the most traffic last, where it
    /// stays within a host.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(6, |world| async move {
    /// let mesh = world.mesh([("data", 0), ("tensor", 2)]).await?;
    /// let (data, tensor) = (mesh.axis("data")?, mesh.axis("tensor")?);
    /// assert_eq!((data.size(), data.rank() * 2 + tensor.rank()), (3, world.rank()));
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if two axes have one name, or no such [grid](Self::grid) holds exactly the group's ranks.
    /// This follows the [rules for collectives](Comm#collectives), which give its other errors and cancel safety.
    #[track_caller]
    pub fn mesh<const D: usize>(
        &self,
        axes: [(&str, usize); D],
    ) -> impl Future<Output = Result<Mesh>> + Send {
        let names = Vec::from(axes.map(|(name, _)| name.to_owned()));
        let grid = self.grid(axes.map(|(_, ranks)| ranks), [false; D]);
        async move {
            let grid = grid.await?;
            check_names(grid.comm(), &names).await?;
            let mut axes = Vec::new();
            for (axis, name) in names.into_iter().enumerate() {
                axes.push((name, grid.line(axis).await?));
            }
            Ok(Mesh { comm: grid.comm, axes })
        }
    }
}

async fn check_names(comm: &Comm, names: &Vec<String>) -> Result<()> {
    let all = comm.allgather_values(names).await?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let [first, other] =
            [0, rank].map(|it| format!("{} has {:?}", comm.group.describe(it), all[it]));
        let message = format!("the ranks disagree on the mesh's axes: {first}, and {other}");
        let cause = Cause::new(ErrorKind::Mismatch, comm.world_rank_of(rank), message);
        return Err(cause.into_error(Some(rank)));
    }
    match names.iter().enumerate().find(|(axis, name)| names[..*axis].contains(name)) {
        Some((_, name)) => Err(invalid(format!("two axes are named {name:?}: rename one"))),
        None => Ok(()),
    }
}

impl Mesh {
    /// The mesh's own group of all its ranks. They have the numbers that they had in its parent.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// The group of the ranks that differ from this one only along that axis, numbered by their place there.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no such axis.
    pub fn axis(&self, name: &str) -> Result<&Comm> {
        let found = self.axes.iter().find(|axis| axis.0 == name);
        found.map(|axis| &axis.1).ok_or_else(|| {
            let names: Vec<_> = self.axes.iter().map(|axis| &axis.0).collect();
            invalid(format!("the mesh has no axis {name:?}: its axes are {names:?}"))
        })
    }
}
