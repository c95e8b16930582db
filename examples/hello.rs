//! The smallest Rankwire program: `rankwire run -n 4 --example hello`.
use rankwire::prelude::*;

#[tokio::main]
async fn main() -> rankwire::Result<()> {
    let world = rankwire::init().await?;
    let total = world.allreduce_value(world.rank(), Sum).await?;
    println!("hello from rank {} of {}; the ranks add up to {total}", world.rank(), world.size());
    world.close().await
}
