//! Which ranks have to share a core.

use rustc_hash::FxHashMap;

use crate::os::Cores;

/// For each rank, whether more ranks want its cores, or its CPU quota, than those can carry.
///
/// A rank spreads evenly over the cores it may use, so one pinned to a core of its own is not
/// crowded, however few it has.
pub(super) fn crowded(ranks: &[&Cores]) -> Vec<bool> {
    let mut load = FxHashMap::<(&str, u16), f64>::default();
    let mut under_quota = FxHashMap::<(&str, &str), usize>::default();
    for Cores { machine, allowed, quota } in ranks {
        for &core in allowed {
            *load.entry((machine, core)).or_default() += 1.0 / allowed.len() as f64;
        }
        if let Some((group, _)) = quota {
            *under_quota.entry((machine, group)).or_default() += 1;
        }
    }
    let is_crowded = |Cores { machine, allowed, quota }: &Cores| {
        let wanted: f64 = allowed.iter().map(|&core| load[&(machine.as_str(), core)]).sum();
        wanted > allowed.len() as f64 + 0.01
            || quota.as_ref().is_some_and(|(group, cores)| {
                under_quota[&(machine.as_str(), group.as_str())] > *cores
            })
    };
    ranks.iter().map(|cores| is_crowded(cores)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(ranks: &[(&str, &[u16], Option<usize>)], expected: &[bool]) {
        let cores = ranks.iter().map(|&(machine, allowed, quota)| Cores {
            machine: machine.into(),
            allowed: allowed.into(),
            quota: quota.map(|cores| ("group".into(), cores)),
        });
        assert_eq!(crowded(&cores.collect::<Vec<_>>().iter().collect::<Vec<_>>()), expected);
    }

    #[test]
    fn only_ranks_that_outnumber_their_cores_are_crowded() {
        check(&[("a", &[0], None), ("a", &[1], None)], &[false, false]);
        check(&[("a", &[0, 1, 2][..], None); 3], &[false; 3]);
        check(&[("a", &[0, 1][..], None); 3], &[true; 3]);
        check(&[("a", &[0], None), ("a", &[0], None), ("b", &[0], None)], &[true, true, false]);
        check(&[("a", &[0, 1, 2, 3][..], Some(1)); 2], &[true; 2]);
        check(&[("a", &[0, 1, 2, 3][..], Some(2)); 2], &[false; 2]);
    }
}
