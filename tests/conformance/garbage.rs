//! Arbitrary and mutated bytes at a rank's listener, before and after the caller has proved itself.

use std::{
    env,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    panic, process,
};

use fastrand::Rng;
use rankwire::internals::instance_of;
use rankwire_core::frame::PROTOCOL_VERSION;

use crate::harness::*;

on_every_transport! {
    nothing_that_an_outsider_says_harms_the_job: Job::of(2);
    // A link that carried garbage is held open for the peer timeout.
    nothing_that_a_member_says_stops_the_listener:
        Job::of(6).parting().set("RANKWIRE_PEER_TIMEOUT", "500ms");
}

const SEEDS: u64 = 400;

fn root() -> SocketAddr {
    env::var("RANKWIRE_ROOT").unwrap().parse().unwrap()
}

/// The library's tasks catch their panics, which must fail the test all the same.
fn end_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

fn mutated(valid: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=bytes.len());
        let noise: Vec<_> = (0..random.usize(1..100)).map(|_| random.u8(..)).collect();
        match random.u8(..8) {
            0 => bytes = noise,
            1 => bytes.truncate(at),
            2 => drop(bytes.splice(at..at, noise)),
            3 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xFF),
            _ => bytes[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
        }
    }
    bytes
}

/// Returns what the listener says before it hangs up, which it must.
fn last_words(mut stream: TcpStream, bytes: &[u8]) -> Vec<u8> {
    // It may well hang up first.
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "after {bytes:?}");
    }
    answer
}

fn as_member(rank: u32, bytes: &[u8]) -> Vec<u8> {
    let mut stream = call(root());
    prove(&mut stream, &greeting(PROTOCOL_VERSION, rank));
    last_words(stream, bytes)
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_le_bytes()[..], message].concat()
}

/// One request of each kind, each with the messages that follow it.
fn requests(instance: u64) -> Vec<Vec<Vec<u8>>> {
    let variant = |index: u32| index.to_le_bytes().to_vec();
    let number = |value: u64| value.to_le_bytes().to_vec();
    let text = |text: &str| [number(text.len() as u64), text.into()].concat();
    let consult = |question| [variant(2), number(instance), variant(question)].concat();
    // Rank 99 is in no job here, so only a mutation makes this news of a real one.
    let cause = [variant(0), vec![1], number(99), text("gone")].concat();
    let left = [number(1), number(99)].concat();
    let lost = [number(1), number(99), cause.clone()].concat();
    let breaks = [number(1), number(64), number(0), cause].concat();
    let host = [text("name"), text("identity"), number(0)].concat();
    let listener = [variant(0), vec![127, 0, 0, 1, 0, 0]].concat();
    let cores = [text("machine"), number(0), vec![0]].concat();
    let join =
        [variant(0), number(2), vec![1; 4], host, listener, vec![1, 1, 0, 1], cores].concat();
    let transports = [number(1), text(&transport_under_test()), vec![0; 5]].concat();
    let turn = [variant(0), text("a transport's own bytes")].concat();
    vec![
        vec![join],
        vec![[variant(1), number(instance)].concat(), transports, turn],
        vec![[consult(0), left, lost, breaks, vec![0]].concat()],
        vec![consult(1)],
        vec![consult(2)],
        vec![consult(3)],
        vec![consult(4)],
        vec![variant(3)],
        vec![[variant(4), number(instance)].concat()],
        vec![[variant(5), number(instance), variant(0)].concat()],
        vec![[variant(5), number(instance), variant(1), number(1), number(0), number(7)].concat()],
    ]
}

/// Mutates one message of a request, or the whole with its lengths.
fn say_garbled_requests(instance: u64, ranks: u32) {
    let requests = requests(instance);
    for request in &requests {
        assert!(!as_member(1, &framed(&request[0])).is_empty(), "{request:?} is out of date");
    }
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut request = random.choice(&requests).unwrap().clone();
        let victim = random.usize(..=request.len());
        if let Some(message) = request.get_mut(victim) {
            *message = mutated(message, random);
        }
        let mut bytes: Vec<_> = request.iter().flat_map(|message| framed(message)).collect();
        if victim == request.len() {
            bytes = mutated(&bytes, random);
        }
        eprintln!("seed {seed}");
        as_member(random.u32(..=ranks), &bytes);
    }
}

/// Outsiders lack the secret, or have it and belong to another job.
async fn nothing_that_an_outsider_says_harms_the_job(world: Comm) -> Result<()> {
    end_on_panic();
    if world.rank() == 1 {
        let greeting = greeting(PROTOCOL_VERSION, 1);
        let with_a_guess = [&greeting[..], &[0; 32], &framed(&[3, 0, 0, 0])].concat();
        for seed in 0..SEEDS {
            let answer =
                last_words(call(root()), &mutated(&with_a_guess, &mut Rng::with_seed(seed)));
            // A greeting and a refusal, and never the listener's own proof.
            assert!(answer.len() <= greeting.len() + 1, "seed {seed} was admitted");
        }
        say_garbled_requests(!instance_of(&world), 2);
    }
    assert_eq!(world.allreduce_value(1, Sum).await?, 2);
    Ok(())
}

/// A member is believed, so it can end links and break groups. It must not crash or hang a rank.
async fn nothing_that_a_member_says_stops_the_listener(world: Comm) -> Result<()> {
    end_on_panic();
    link_ring(&world).await?;
    if world.rank() == 1 {
        say_garbled_requests(instance_of(&world), 6);
        assert!(!as_member(1, &framed(&requests(instance_of(&world))[3][0])).is_empty());
    }
    meet(&world, "garbled");
    world.close().await
}
