//! Gathering, broadcasting and barriers over the links that work.
//!
//! A failed send or receive is passed over: the ranks behind it go missing, and the rest carry on.
//! Each operation has a channel of its own, so a rank that skips one closes it for those who wait.

use std::collections::BTreeMap;

use rankwire::{Comm, Receiver, Result, Sender};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// A rank that is further than this from rank 0 counts as cut off.
const MOST_HOPS: usize = 6;

/// One rank's place in a tree whose root is rank 0.
pub struct Tree {
    world: Comm,
    parent: Option<usize>,
    children: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
enum Standing {
    Adrift,
    Rooted,
    YourChild,
}

impl Tree {
    /// The tree grows by a hop in each step. The steps are counted, so ranks that are cut off end too.
    pub async fn span(world: &Comm, neighbours: Vec<usize>) -> Result<Self> {
        let (tx, rx) = world.channel::<Standing>("span")?;
        let mut tree = Self { world: world.clone(), parent: None, children: Vec::new() };
        for step in 0..=MOST_HOPS {
            for &peer in &neighbours {
                let standing = match tree.is_rooted() {
                    true if tree.parent == Some(peer) => Standing::YourChild,
                    true => Standing::Rooted,
                    false => Standing::Adrift,
                };
                let _ = tx.send(peer, &standing).await;
            }
            for &peer in &neighbours {
                match rx.recv_from(peer).await {
                    Ok(Standing::YourChild) if step == MOST_HOPS => tree.children.push(peer),
                    Ok(Standing::Rooted) if step < MOST_HOPS && !tree.is_rooted() => {
                        tree.parent = Some(peer);
                    }
                    _ => {}
                }
            }
        }
        Ok(tree)
    }

    pub fn is_rooted(&self) -> bool {
        self.world.rank() == 0 || self.parent.is_some()
    }

    /// The values of this rank and all below it.
    pub async fn gather<T>(&self, own: T) -> Result<BTreeMap<usize, T>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
    {
        let (tx, rx) = self.world.channel::<BTreeMap<usize, T>>("gather")?;
        let mut values = BTreeMap::from([(self.world.rank(), own)]);
        for &child in &self.children {
            values.extend(rx.recv_from(child).await.unwrap_or_default());
        }
        if let Some(parent) = self.parent {
            let _ = tx.send(parent, &values).await;
        }
        Ok(values)
    }

    /// Rank 0's value, if it gets here.
    pub async fn broadcast<T>(&self, mut value: Option<T>) -> Result<Option<T>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
    {
        let (tx, rx) = self.world.channel::<Option<T>>("broadcast")?;
        if let Some(parent) = self.parent {
            value = rx.recv_from(parent).await.ok().flatten();
        }
        for &child in &self.children {
            let _ = tx.send(child, &value).await;
        }
        Ok(value)
    }

    pub fn barrier(&self) -> Result<Barrier<'_>> {
        let (tx, rx) = self.world.channel("barrier")?;
        Ok(Barrier { tree: self, tx, rx })
    }
}

pub struct Barrier<'a> {
    tree: &'a Tree,
    tx: Sender<()>,
    rx: Receiver<()>,
}

impl Barrier<'_> {
    pub async fn pass(&self) {
        for &child in &self.tree.children {
            let _ = self.rx.recv_from(child).await;
        }
        if let Some(parent) = self.tree.parent {
            let _ = self.tx.send(parent, &()).await;
            let _ = self.rx.recv_from(parent).await;
        }
        for &child in &self.tree.children {
            let _ = self.tx.send(child, &()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_chain_reports_to_rank_0_and_an_island_ends_without() {
        const LINKS: [[usize; 2]; 4] = [[0, 3], [3, 1], [1, 2], [4, 5]];
        let job = rankwire::local(6, |world| async move {
            let neighbours = (0..6).filter(|&peer| {
                LINKS.contains(&[world.rank(), peer]) || LINKS.contains(&[peer, world.rank()])
            });
            let tree = Tree::span(&world, neighbours.collect()).await?;
            let gathered = tree.gather(world.rank() * 10).await?;
            tree.barrier()?.pass().await;
            let heard = tree.broadcast((world.rank() == 0).then_some(7u8)).await?;
            Ok((gathered.into_values().collect::<Vec<_>>(), heard))
        });
        let limit = std::time::Duration::from_secs(60);
        let results = tokio::time::timeout(limit, job).await.unwrap().unwrap();
        assert_eq!(results[0].0, [0, 10, 20, 30]);
        let heard: Vec<_> = results.iter().map(|result| result.1).collect();
        assert_eq!(heard, [Some(7), Some(7), Some(7), Some(7), None, None]);
    }
}
