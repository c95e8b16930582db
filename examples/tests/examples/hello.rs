use crate::harness::run;

#[test]
fn every_rank_greets_with_the_sum_of_the_ranks() {
    for size in [1, 2, 5] {
        let total = size * (size - 1) / 2;
        let expected: String = (0..size)
            .map(|rank| format!("hello from rank {rank} of {size}; the ranks add up to {total}\n"))
            .collect();
        assert_eq!(run("hello", size, &[]).stdout, expected);
    }
}
