//! Divides a host's cores among its ranks.

/// The CPUs of each rank, or nothing if they outnumber the CPUs unevenly. `cores` lists each core's
/// hardware threads, which are parted only when there are more ranks than cores.
pub fn share(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let threads: Vec<Vec<usize>> = cores.iter().flatten().map(|&cpu| vec![cpu]).collect();
    let Some(units) = [cores, &threads].into_iter().find(|units| units.len() >= ranks) else {
        // The kernel does not balance ranks that yield to each other, and an even split is plain.
        let each = ranks / threads.len().max(1);
        let is_even = each * threads.len() == ranks;
        return (0..ranks).filter(|_| is_even).map(|rank| threads[rank / each].clone()).collect();
    };
    // A job runs at the pace of its slowest rank, so the remainder would be of no use to the others.
    let each = units.len() / ranks;
    (0..ranks).map(|rank| units[rank * units.len() / ranks..][..each].concat()).collect()
}

#[cfg(test)]
mod tests {
    use super::share;

    fn four_cores_of_two_threads() -> Vec<Vec<usize>> {
        (0..4).map(|core| vec![core, core + 4]).collect()
    }

    #[test]
    fn siblings_stay_together() {
        assert_eq!(share(&four_cores_of_two_threads(), 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(share(&four_cores_of_two_threads(), 3), [[0, 4], [1, 5], [2, 6]]);
    }

    #[test]
    fn threads_are_shared_out_when_cores_are_too_few() {
        assert_eq!(share(&four_cores_of_two_threads(), 5), [[0], [4], [5], [2], [3]]);
    }

    #[test]
    fn more_ranks_than_threads_are_bound_only_if_that_is_even() {
        assert_eq!(share(&[vec![0], vec![1]], 4), [[0], [0], [1], [1]]);
        assert!(share(&four_cores_of_two_threads(), 9).is_empty());
    }
}
