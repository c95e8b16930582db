//! A histogram that is spread over the ranks: `rankwire run -n 4 --example histogram`.
//!
//! Each rank owns a range of the bins, in a window. The others add to them without its help.

use clap::Parser;
use rankwire::{Result, prelude::*};

/// Throws dice, and counts how often each total comes up.
#[derive(Parser)]
struct Args {
    /// The number of throws, over all ranks together
    #[arg(long, default_value_t = 100_000)]
    throws: u32,
    /// The number of dice in a throw
    #[arg(long, default_value_t = 3)]
    dice: u8,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { throws, dice } = Args::parse();
    let world = rankwire::init().await?;

    // There is a bin for each total from 0 on. The last ranks may own fewer, or none.
    let bins = 6 * usize::from(dice) + 1;
    let share = bins.div_ceil(world.size());
    let own_bins = bins.saturating_sub(world.rank() * share).min(share);
    let window: Window<u64> = world.window(own_bins).await?;

    let mut epoch = window.open().await?;
    for throw in (0..throws).skip(world.rank()).step_by(world.size()) {
        // A throw follows from its index alone, so any number of ranks counts the same ones.
        let mut random = fastrand::Rng::with_seed(throw.into());
        let total: usize = (0..dice).map(|_| usize::from(random.u8(1..=6))).sum();
        epoch.accumulate(total / share, total % share, &[1], Sum).await?;
    }
    epoch.fence().await?;

    if world.rank() == 0 {
        let mut counts = vec![0; bins];
        for (owner, part) in counts.chunks_mut(share).enumerate() {
            epoch.get(owner, 0, part).await?;
        }
        println!("throws per total: {counts:?}");
    }
    let mut window = epoch.close().await?;

    let counted = world.allreduce_value(window.local().iter().sum::<u64>(), Sum).await?;
    if world.rank() == 0 {
        println!("throws counted: {counted}");
    }
    world.close().await
}
