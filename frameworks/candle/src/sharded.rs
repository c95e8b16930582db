//! An optimizer whose state is divided among the ranks.

use std::cmp::Reverse;

use candle_core::{Var, backprop::GradStore};
use candle_nn::Optimizer;
use rankwire::Comm;

use crate::{Result, packing};

/// Each rank updates its share of the parameters and sends them to the others, as in ZeRO's first stage.
/// Made by [`DataParallel::sharded_optimizer`](crate::DataParallel::sharded_optimizer).
///
/// Parameters are shared out whole, so `O` may be any optimizer that treats each apart from the others.
pub struct ShardedOptimizer<O> {
    comm: Comm,
    parameters: Vec<Var>,
    /// Each rank's parameters.
    shares: Vec<Vec<usize>>,
    local: O,
}

impl<O: Optimizer> ShardedOptimizer<O> {
    pub(crate) fn new(comm: Comm, parameters: Vec<Var>, config: O::Config) -> Result<Self> {
        let mut largest_first = Vec::from_iter(0..parameters.len());
        largest_first.sort_by_key(|&index| Reverse(packing::bytes(&parameters[index])));
        let mut shares = vec![(0, Vec::new()); comm.size()];
        for index in largest_first {
            let (bytes, share) =
                shares.iter_mut().min_by_key(|it| it.0).expect("a group has a rank");
            *bytes += packing::bytes(&parameters[index]);
            share.push(index);
        }
        let shares = Vec::from_iter(shares.into_iter().map(|it| it.1));
        let own = shares[comm.rank()].iter().map(|&index| parameters[index].clone());
        Ok(Self { local: O::new(own.collect(), config)?, comm, parameters, shares })
    }

    /// Updates the parameters on every rank, by the `gradients` from [`backward`](crate::DataParallel::backward).
    pub fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let mut run = || {
            self.local.step(gradients)?;
            self.shares.iter().enumerate().try_for_each(|(owner, share)| {
                let changed = share
                    .iter()
                    .copied()
                    .filter(|&index| gradients.get(&self.parameters[index]).is_some());
                packing::broadcast(&self.comm, &self.parameters, changed, owner)
            })
        };
        run().inspect_err(|_| self.comm.revoke())
    }

    /// The optimizer of this rank's share, as to set its learning rate.
    pub fn local(&mut self) -> &mut O {
        &mut self.local
    }
}
