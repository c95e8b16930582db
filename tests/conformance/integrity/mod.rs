//! A flipped bit on each path: an error under `RANKWIRE_VERIFY`, and wrong data without it.

mod flipping;

use rankwire::internals::Algorithm::{self, *};

use self::flipping::{Flip, MARKER};
use crate::harness::{Collective::*, *};

on_every_transport! {
    // It is enough that one rank asks, whether or not it is an end of the pair.
    a_flipped_bit_is_an_error:
        flipping().set_on(2, "RANKWIRE_VERIFY", "1").parting().rounds(PATHS.len());
    the_sender_learns_of_it_through_a_full_link: flipping().set("RANKWIRE_VERIFY", "1").parting();
    without_the_setting_a_flipped_bit_is_wrong_data: flipping();
}

/// A long message does not fit the buffer, so only its receive can fetch it.
fn flipping() -> Job {
    Job::of(3).built_by(flipping::builder).set("RANKWIRE_BUFFER", "512KiB")
}

const BLOCK: usize = 256 * KIB;
const LONG: usize = 3 * BLOCK;
/// Well inside the share that rank 0 reduces, the one that rank 1 does, and the last.
const IN_BLOCK: [usize; 3] = [200_000, BLOCK + 200_000, 2 * BLOCK + 200_000];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Private,
    Shared,
}

#[derive(Clone, Copy, Debug)]
struct Path {
    /// Without one, a message from rank 0 to rank 1.
    collective: Option<(Collective, Algorithm)>,
    memory: Memory,
    len: usize,
    /// Where rank 0's input has the marker.
    at: usize,
}

const fn message(memory: Memory, len: usize, at: usize) -> Path {
    Path { collective: None, memory, len, at }
}

const fn long(collective: Collective, algorithm: Algorithm, memory: Memory, at: usize) -> Path {
    Path { collective: Some((collective, algorithm)), memory, len: LONG, at }
}

const PATHS: [Path; 16] = {
    use Memory::*;
    [
        message(Private, 100, 50),
        message(Private, 200 * KIB, 150_000),
        message(Private, LONG, IN_BLOCK[2]),
        message(Shared, LONG, IN_BLOCK[2]),
        Path { len: 120, ..long(Allreduce, Doubling, Private, 50) },
        long(Allreduce, Pairwise, Private, IN_BLOCK[1]),
        long(Allreduce, Ring, Private, IN_BLOCK[1]),
        long(Scan, Ring, Private, IN_BLOCK[2]),
        long(Allreduce, Direct, Private, IN_BLOCK[0]),
        long(Allreduce, Direct, Shared, IN_BLOCK[0]),
        long(Allreduce, Direct, Private, IN_BLOCK[1]),
        long(Allreduce, Direct, Shared, IN_BLOCK[1]),
        long(ReduceScatter, Direct, Private, IN_BLOCK[1]),
        long(ReduceScatter, Direct, Shared, IN_BLOCK[1]),
        long(Broadcast, Direct, Private, IN_BLOCK[2]),
        long(Alltoall, Direct, Shared, IN_BLOCK[1]),
    ]
};

impl Path {
    /// Returns whether this rank's result is right.
    async fn take(self, world: &Comm) -> Result<bool> {
        let (rank, len) = (world.rank(), self.len);
        let mut inputs = vec![vec![0; len]; 3];
        inputs[0][self.at..][..MARKER.len()].copy_from_slice(&MARKER);
        let (mut private, mut shared) = (vec![0; 2 * len], world.alloc(2 * len)?);
        let memory = if self.memory == Memory::Shared { &mut shared[..] } else { &mut private[..] };
        memory[..len].copy_from_slice(&inputs[rank]);
        if let Some((collective, algorithm)) = self.collective {
            collective.call(&forced(world, algorithm, None), memory).await?;
            return Ok(collective.is_right(memory, rank, &inputs));
        }
        let (tx, rx) = world.channel::<[u8]>("flipped")?;
        match rank {
            0 => tx.send(1, &memory[..len]).await.map(|()| true),
            1 => Ok(rx.recv_from(0).await? == inputs[0]),
            _ => Ok(true),
        }
    }

    /// The first rank that the marker goes to.
    fn receiver(self) -> usize {
        if matches!(self.collective, Some((_, Doubling))) { 2 } else { 1 }
    }

    fn is_read_in_place(self) -> bool {
        let is_lent =
            self.collective.map_or(self.len == LONG, |(_, algorithm)| algorithm == Direct);
        let is_readable = self.memory == Memory::Shared
            || rankwire_base::os::read_memory(
                std::process::id() as i32,
                MARKER.as_ptr().addr() as u64,
                &mut [0],
            )
            .is_ok();
        is_lent && is_readable && transport_under_test() == "shm"
    }
}

async fn a_flipped_bit_is_an_error(world: Comm) -> Result<()> {
    let path = PATHS[round()];
    link_ring(&world).await?;
    let outcome = path.take(&world).await;
    meet(&world, "done");
    let flip = Flip::recorded();
    assert!(flip.in_a_read || !path.is_read_in_place(), "{path:?} was not read in place");
    if let Ok(is_right) = outcome {
        assert!(is_right && world.rank() != path.receiver(), "the flip went unnoticed in {path:?}");
        return Ok(());
    }
    let text = assert_fails(outcome, ErrorKind::Transport, None).to_string();
    let receiver = format!("rank {} on", path.receiver());
    let transport = format!("over {}", transport_under_test());
    assert_says(&text, &["rank 0 on", &receiver, &transport, "checksum", "offset "]);
    let offset = text.split(' ').skip_while(|&word| word != "offset").nth(1).unwrap();
    // A long read of a message is checked in chunks of its own.
    let earliest = if path.collective.is_some() { 0 } else { flip.offset.saturating_sub(BLOCK) };
    let near = flip.start.max(earliest)..=flip.offset;
    assert!(near.contains(&offset.parse().unwrap()), "the chunk began in {near:?}: {text}");
    Ok(())
}

/// Otherwise it would see only that the link has closed, and report the receiver dead.
async fn the_sender_learns_of_it_through_a_full_link(world: Comm) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<[u8]>("flipped")?);
    link_ring(&world).await?;
    flipping::jam(rank == 1);
    meet(&world, "jammed");
    if rank == 0 {
        tx.send(1, &MARKER).await?;
    }
    if rank < 2 {
        let error = assert_fails(rx.recv_from(1 - rank).await, ErrorKind::Transport, None);
        assert_says(&error, &["rank 0 on", "rank 1 on", "checksum"]);
    }
    flipping::jam(false);
    meet(&world, "told");
    Ok(())
}

async fn without_the_setting_a_flipped_bit_is_wrong_data(world: Comm) -> Result<()> {
    for path in PATHS {
        flipping::rearm();
        let is_right = path.take(&world).await?;
        assert!(!world.agree(is_right).await?, "the flip did no harm in {path:?}");
    }
    Ok(())
}
