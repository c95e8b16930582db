//! The limits that ranks started from this process would inherit.

use rankwire_base::os;
use rankwire_transport_api::finding::Finding;

use super::amount;
use crate::os::{Limit, limits};

/// Enough for a few hundred ranks that all talk to each other.
const AMPLE_DESCRIPTORS: u64 = 1024;

pub fn findings() -> Vec<Finding> {
    let cores = os::cores();
    let locked = limits::locked_memory().map_or("unlimited".into(), amount);
    vec![
        descriptors(limits::descriptors()),
        Finding::fact("locked memory", format!("{locked}; only RDMA needs it")),
        processors(cores.allowed.len(), cores.quota.map(|(_, cores)| cores)),
    ]
}

fn descriptors(Limit { current, maximum }: Limit) -> Finding {
    let shown = |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
    let detail = format!("{}, which a rank can raise to {}", shown(current), shown(maximum));
    if maximum.is_none_or(|hard| hard >= AMPLE_DESCRIPTORS) {
        return Finding::fact("descriptors", detail);
    }
    Finding::problem(
        "descriptors",
        format!("{detail}; it needs 32, and one or more for each rank that it talks to"),
        "Raise the hard limit: ulimit -Hn, LimitNOFILE= or docker run --ulimit nofile=",
    )
}

/// `quota` is in whole cores, rounded down.
fn processors(allowed: usize, quota: Option<usize>) -> Finding {
    let worth = |cores| if cores == 0 { "less than one".into() } else { format!("{cores}") };
    match quota {
        None => Finding::fact("cores", format!("{allowed} allowed, no CPU quota")),
        Some(cores) if cores >= allowed => {
            Finding::fact("cores", format!("{allowed} allowed, and a CPU quota of {cores}"))
        }
        Some(cores) => Finding::problem(
            "cores",
            format!("{allowed} allowed, but a CPU quota of {} throttles them", worth(cores)),
            format!("Start no more ranks here than {}, or raise the quota", cores.max(1)),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_a_problem_only_below_the_cores() {
        assert_eq!(processors(8, None).remedy, None);
        assert_eq!(processors(8, Some(8)).remedy, None);
        assert!(processors(8, Some(2)).remedy.unwrap().contains("than 2,"));
        assert!(processors(8, Some(0)).remedy.unwrap().contains("than 1,"));
    }
}
