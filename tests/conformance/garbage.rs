//! Arbitrary and mutated bytes at a rank's listener, before and after the caller has proved itself.

use std::{
    env,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    panic, process,
};

use fastrand::Rng;
use rankwire::internals::instance_of;
use rankwire_codec as codec;
use rankwire_core::protocol::PROTOCOL_VERSION;
use serde_json::json;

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

/// Says `messages`, and lets `garble` change their records.
fn as_member(rank: u32, messages: &[Vec<u8>], garble: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut member = Member::of(root(), PROTOCOL_VERSION, rank);
    let mut bytes = messages.iter().flat_map(|message| member.record(message)).collect();
    garble(&mut bytes);
    last_words(member.stream, &bytes)
}

/// One request of each kind, each with the messages that follow it.
fn requests(instance: u64) -> Vec<Vec<Vec<u8>>> {
    let ask = |question| json!({ "Control": { "instance": instance, "question": question } });
    let relay = |errand| json!({ "Relay": { "instance": instance, "errand": errand } });
    // Rank 99 is in no job here, so only a mutation makes this news of a real one.
    let cause = json!({ "kind": "PeerLost", "origin": 99, "message": "gone", "missing": [] });
    let ledger = json!({
        "left": [99],
        "lost": {},
        "ended": [],
        "breaks": [{ "group": 64, "from": 0, "cause": cause }],
        "panics": [{ "context": 64, "cause": cause }],
        "warned_of_fallback": false,
    });
    let join = json!({ "Join": {
        "size": 2,
        "process": 1,
        "host": { "name": "name", "identity": "identity", "system": "Linux", "addresses": [] },
        "listener": { "V4": [[127, 0, 0, 1], 0] },
        "shares_memory": true,
        "algorithm": null,
        "verify": false,
        "on_loopback": true,
        "cores": { "machine": "machine", "allowed": [], "quota": null },
    } });
    let link = vec![
        json!({ "Link": { "instance": instance, "is_renewal": false } }),
        json!(true),
        json!([{ "name": transport_under_test(), "cost_nanos": 0, "barred": null }]),
        json!({ "Ok": b"a transport's own bytes" }),
    ];
    let others = [
        ask(json!("Inquire")),
        ask(json!({ "HandOver": ledger })),
        ask(json!("Report")),
        ask(json!("Stalled")),
        ask(json!("FellBack")),
        ask(json!({ "WhoIsLate": { "group": 64, "number": 0, "is_round": false } })),
        ask(json!({ "HasMade": { "group": 64, "number": 0, "is_round": true } })),
        ask(json!({ "Dismiss": cause })),
        join,
        json!("Survey"),
        json!({ "Follow": { "instance": instance } }),
        relay(json!("RelayConnection")),
        relay(json!({ "PassOn": { "caller": 1, "callee": 0, "token": 7 } })),
    ];
    let all = others.into_iter().map(|request| vec![request]).chain([link]);
    all.map(|messages| messages.iter().map(codec::to_bytes).collect()).collect()
}

/// Mutates one message of a request, or the records that carry them.
fn say_garbled_requests(instance: u64, ranks: u32) {
    let requests = requests(instance);
    for (index, request) in requests.iter().enumerate() {
        assert!(!as_member(1, &request[..1], |_| ()).is_empty(), "request {index} is out of date");
    }
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut request = random.choice(&requests).unwrap().clone();
        let victim = random.usize(..=request.len());
        if let Some(message) = request.get_mut(victim) {
            *message = mutated(message, random);
        }
        eprintln!("seed {seed}");
        as_member(random.u32(..=ranks), &request, |bytes| {
            if victim == request.len() {
                *bytes = mutated(bytes, random);
            }
        });
    }
}

/// Outsiders lack the secret, or have it and belong to another job.
async fn nothing_that_an_outsider_says_harms_the_job(world: Comm) -> Result<()> {
    end_on_panic();
    if world.rank() == 1 {
        let (guess, _) = greeting("a guess");
        for seed in 0..SEEDS {
            let answer = last_words(call(root()), &mutated(&guess, &mut Rng::with_seed(seed)));
            let mut after_prologue = answer.iter().skip(b"RANKWIRE\x02".len());
            assert!(after_prologue.all(|&byte| byte == 0), "seed {seed} was admitted");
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
        assert!(!as_member(1, &requests(instance_of(&world))[0], |_| ()).is_empty());
    }
    meet(&world, "garbled");
    world.close().await
}
