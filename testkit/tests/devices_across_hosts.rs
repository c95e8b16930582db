//! The bytes that device buffers put on the wire between two test hosts, on the stand-in driver.

#![cfg(target_os = "linux")]

use rankwire::cuda;
use rankwire_testkit::*;

#[test]
#[ignore = "needs root and network namespaces"]
fn an_allreduce_of_device_buffers_crosses_the_network_twice() {
    const PAYLOAD: usize = 16 * MIB;
    as_rank(async {
        let (world, stream) = (rankwire::init().await?, cuda::context(0)?.default_stream());
        let mut slice = stream.clone_htod(&vec![world.rank() as u32; PAYLOAD / 4]).unwrap();
        let before = bytes_on_the_wire();
        world.barrier().await?;
        world.allreduce(&mut slice, Sum).await?;
        world.barrier().await?;
        let crossings = (bytes_on_the_wire() - before) as f64 / PAYLOAD as f64;
        println!("crossings: {crossings:.3}");
        assert!(
            (1.999..2.2).contains(&crossings) && is_all(&stream.clone_dtoh(&slice).unwrap(), 28)
        );
        world.barrier().await
    });
    let driver = rankwire_cuda_standin::library_folder();
    Network::of(2, |network| {
        let variables =
            [("LD_LIBRARY_PATH", driver.to_str().unwrap()), ("CUDA_STANDIN_DEVICES", "1")];
        network.start(&[0, 0, 0, 0, 1, 1, 1, 1], &variables).expect_success(0..8);
    });
}
