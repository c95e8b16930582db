use crate::harness::launch;

#[test]
fn each_bucket_ends_as_the_mean_over_the_ranks_on_the_stand_in_driver() {
    let driver = rankwire_cuda_standin::library_folder();
    let outcome = launch("gpu", 3, &[], |_, command| _ = command.env("LD_LIBRARY_PATH", &driver));
    outcome.assert_success();
    let means: String = (0..4)
        .map(|bucket| format!("bucket {bucket}: mean from {0} to {0}\n", bucket + 1))
        .collect();
    assert_eq!(outcome.stdout, means + "route to rank 1: shm; device data by peer\n");
}
