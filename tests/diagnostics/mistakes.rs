// It must not compile. The compiler's error for each line has the words in the comment before it.
use rankwire::prelude::*;

struct Particle(f32);

pub async fn mistakes(world: Comm) {
    // For `bool`s, use `u8`
    world.allreduce(&mut vec![true], Max).await;
    // use a `*_values` collective
    world.broadcast(&mut String::new(), 0).await;
    // use `allreduce_value` or `std::slice::from_mut`
    world.allreduce(&mut 1.0f64, Sum).await;
    // a struct that derives `bytemuck::Pod`
    world.allgatherv(&[Particle(0.0)]).await;
    // for a `bool`, use `all` or `any`
    world.allreduce_value(true, Max).await;
    // pass `rankwire::op::from_fn(|a, b| ..)`
    world.allreduce_value(1u8, |a: u8, b: u8| a + b).await;
    // derive serde's `Serialize` and `Deserialize`
    world.channel::<Particle>("particles");
    // use an integer, `f16`, `bf16`, `f32` or `f64`
    world.min_loc([1, 2]).await;
}
