//! Which ranks have to share a core.

use rankwire_base::os::Cores;
use rustc_hash::FxHashMap;

/// For each rank, how many ranks want each of its cores, or each core's worth of its CPU quota.
///
/// A rank spreads evenly over the cores it may use, so one pinned to a core of its own is not
/// crowded, however few it has.
pub(super) fn ranks_per_core(ranks: &[&Cores]) -> Vec<u16> {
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
    let per_core = |Cores { machine, allowed, quota }: &Cores| {
        let wanted: f64 = allowed.iter().map(|&core| load[&(machine.as_str(), core)]).sum();
        let by_affinity = ((wanted - 0.01) / allowed.len() as f64).ceil() as usize;
        let by_quota = quota.as_ref().map_or(0, |(group, cores)| {
            under_quota[&(machine.as_str(), group.as_str())].div_ceil(1.max(*cores))
        });
        by_affinity.max(by_quota).clamp(1, u16::MAX.into()) as u16
    };
    ranks.iter().map(|cores| per_core(cores)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(ranks: &[(&str, &[u16], Option<usize>)], expected: &[u16]) {
        let cores = ranks.iter().map(|&(machine, allowed, quota)| Cores {
            machine: machine.into(),
            allowed: allowed.into(),
            quota: quota.map(|cores| ("group".into(), cores)),
        });
        assert_eq!(ranks_per_core(&cores.collect::<Vec<_>>().iter().collect::<Vec<_>>()), expected);
    }

    #[test]
    fn only_ranks_that_outnumber_their_cores_are_crowded() {
        check(&[("a", &[0], None), ("a", &[1], None)], &[1, 1]);
        check(&[("a", &[0, 1, 2][..], None); 3], &[1; 3]);
        check(&[("a", &[0, 1][..], None); 3], &[2; 3]);
        check(&[("a", &[0], None), ("a", &[0], None), ("b", &[0], None)], &[2, 2, 1]);
        check(&[("a", &[0, 1, 2, 3][..], Some(1)); 2], &[2; 2]);
        check(&[("a", &[0, 1][..], None); 8], &[4; 8]);
        check(&[("a", &[0, 1, 2, 3][..], Some(2)); 2], &[1; 2]);
    }
}
