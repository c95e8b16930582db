//! Averages gradients that lie on GPUs, one bucket at a time, while the program goes on.
//!
//! `cargo run --release -- run -n 2 --example gpu`

use rankwire::{cuda, prelude::*};

const BUCKETS: usize = 4;
const BUCKET_LEN: usize = 1 << 16;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = rankwire::init().await?;
    let device = rankwire::local_rank() % cuda::device_count()?;
    let stream = cuda::context(device)?.default_stream();

    let mut pending = Vec::new();
    for bucket in 0..BUCKETS {
        // This stands for a backward pass. The allreduce starts once the stream has got this far.
        let gradient = stream.clone_htod(&vec![(bucket + world.rank()) as f32; BUCKET_LEN])?;
        pending.push(world.start_allreduce(gradient, Avg));
    }
    for (bucket, pending) in pending.into_iter().enumerate() {
        let mean = stream.clone_dtoh(&pending.await?)?;
        if world.rank() == 0 {
            println!("bucket {bucket}: mean from {} to {}", mean[0], mean[BUCKET_LEN - 1]);
        }
    }
    if world.rank() == 0 && world.size() > 1 {
        println!("route to rank 1: {}", world.route(1).await?);
    }
    world.barrier().await?;
    Ok(world.close().await?)
}
