//! What a message costs, and which ports carry it. `docs/fabrics.md` gives these figures.

use std::{fs, task::Waker, time::Duration};

use rankwire_transport_api::{
    link::{Sent, Transport},
    registry::Listed,
};
use rankwire_transport_rdma::{Count, Rdma};

use crate::{ends::*, guest::Guest};

/// Per message: the sender's and the receiver's together.
#[derive(Debug)]
struct Cost {
    copies: f64,
    posts: f64,
    inline: f64,
    doorbells: f64,
    send_completions: f64,
    receive_completions: f64,
}

/// Sends `message` so many `rounds` of so many at once.
async fn cost_of(message: &[u8], rounds: usize, at_once: usize) -> Cost {
    let ranks = [&Rdma::verbs(), &Rdma::verbs()];
    let mut links = link(ranks, 2, ONE_RAIL).await.unwrap();
    let read = || {
        use Count::*;
        [BytesCopied, Posts, InlinePosts, Doorbells, SendCompletions, ReceiveCompletions]
            .map(|count| ranks[0].count(count) + ranks[1].count(count))
    };
    let before = read();
    for _ in 0..rounds {
        exchange(&mut links, [&vec![message; at_once], &[]], |_| {}).await;
    }
    let after = read();
    let [bytes, posts, inline, doorbells, send_completions, receive_completions] =
        std::array::from_fn(|index| {
            (after[index] - before[index]) as f64 / (rounds * at_once) as f64
        });
    let copies = bytes / message.len() as f64;
    let cost = Cost { copies, posts, inline, doorbells, send_completions, receive_completions };
    println!("{} bytes, {at_once} at once: {cost:.2?}", message.len());
    cost
}

pub fn buffer(len: usize) -> Listed<Vec<u8>> {
    // SAFETY: a vector's elements do not move with it.
    unsafe { Listed::new(noise(len, 3)) }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_small_message_is_one_post_and_one_completion() {
    let _guest = Guest::enter();
    run(async {
        for (len, inline) in [(8, 1.0), (4 * KIB, 0.0)] {
            let cost = cost_of(&noise(len, 1), 256, 1).await;
            assert_eq!((cost.copies, cost.inline.round()), (1.0, inline));
            assert!(
                (1.0..1.15).contains(&cost.posts)
                    && (1.0..1.15).contains(&cost.receive_completions)
            );
            assert!(cost.send_completions < 0.08);
        }
        assert!(cost_of(&[7; 8], 1, 4096).await.posts < 0.1, "a burst is not batched");
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn borrowed_memory_is_copied_once_and_a_buffer_never() {
    let _guest = Guest::enter();
    run(async {
        let borrowed = cost_of(&noise(MIB, 1), 8, 1).await;
        assert_eq!(borrowed.copies, 1.0);
        assert!(borrowed.posts <= 20.0 && borrowed.doorbells < borrowed.posts);
        assert!(borrowed.send_completions <= 9.0);
        let in_place = cost_of(&buffer(MIB), 8, 1).await;
        assert!(in_place.copies < 0.001 && in_place.posts <= 22.0);
    });
}

fn pinned_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_buffer_is_registered_once_for_all_links_and_freed_with_it() {
    let _guest = Guest::enter();
    run(async {
        let (ranks, buffer) = ([&Rdma::verbs(), &Rdma::verbs()], buffer(2 * MIB));
        let mut links =
            [link(ranks, 2, ONE_RAIL).await.unwrap(), link(ranks, 2, ONE_RAIL).await.unwrap()];
        let before = pinned_bytes();
        for links in &mut links {
            exchange(links, [&[&buffer[..MIB], &buffer[MIB + 1..]], &[]], |_| {}).await;
        }
        assert_eq!(ranks[0].count(Count::Registrations), 1);
        assert_eq!((pinned_bytes() - before) / MIB, 2);
        drop(buffer);
        assert_eq!(pinned_bytes(), before);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_end_of_a_buffer_is_taken_only_once_the_rest_is_read() {
    let _guest = Guest::enter();
    run(async {
        let ([mut sender, mut receiver], buffer) = (fresh_link(ONE_RAIL).await, buffer(MIB));
        let (expected, mut sent) = (buffer.to_vec(), 0);
        for _ in 0..100 {
            if let Sent::Accepted(len) | Sent::Held(len) =
                sender.send(header(0, sent), &[], &buffer[sent..])
            {
                sent += len;
            }
        }
        assert!((MIB - KIB..MIB).contains(&sent), "{sent} bytes were taken");
        // The link keeps the memory, as it must when a send is dropped.
        drop(buffer);
        let mut seen = Vec::new();
        while seen.len() < sent {
            tokio::time::sleep(Duration::from_millis(1)).await;
            sender.arm(Waker::noop(), false);
            if let Some(arrival) = receiver.peek().unwrap() {
                receiver.payload().unwrap().append_to(&mut seen);
                receiver.consume(arrival.remaining);
            }
        }
        assert!(seen == expected[..sent]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_link_pins_less_in_a_larger_job() {
    let _guest = Guest::enter();
    run(async {
        let bytes = noise(300 * KIB, 1);
        let messages = assortment(&bytes, MIB, 1);
        for (size, most) in [(2, 296 * KIB), (4096, 56 * KIB)] {
            let (ranks, bare) = ([&Rdma::verbs(), &Rdma::verbs()], pinned_bytes());
            let _first = link(ranks, size, ONE_RAIL).await.unwrap();
            let before = pinned_bytes();
            assert_eq!((before - bare) / 2, 8 * MIB + most);
            let mut links = link(ranks, size, ONE_RAIL).await.unwrap();
            exchange(&mut links, [&messages, &messages], |_| {}).await;
            assert_eq!((pinned_bytes() - before) / 2, most);
        }
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn two_ports_each_carry_half() {
    let guest = Guest::enter();
    run(async {
        let mut links = fresh_link(TWO_RAILS).await;
        assert_eq!(
            [links[0].rails(), links[1].rails()],
            [["rxe0:1", "rxe2:1"], ["rxe1:1", "rxe3:1"]]
        );
        for message in [&noise(8 * MIB, 1)[..], &buffer(8 * MIB)] {
            let before = [0, 2].map(|port| (port, guest.bytes_sent(port)));
            exchange(&mut links, [&[message], &[]], |_| {}).await;
            let shares = before
                .map(|(port, before)| (guest.bytes_sent(port) - before) as f64 / (8 * MIB) as f64);
            println!("shares of the payload: {shares:.3?}");
            assert!(shares.iter().all(|share| (0.45..0.6).contains(share)));
        }
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_doctor_reports_ports_rates_and_limits() {
    let mut guest = Guest::enter();
    guest.unplug(2);
    let findings = Rdma::verbs().inspect(&settings(0, 2, "rxe0:1,rxe2,rxe1:2,mlx5_0"));
    for (subject, phrase, is_problem) in [
        ("rxe0:1", "active, RoCE v2 at 192.0.2.1, 10 Gb/s, MTU 4096", false),
        ("rxe1:1", "left out", false),
        ("rxe1:2", "no such port", true),
        ("rxe2:1", "down", true),
        ("mlx5_0", "no such port", true),
        ("locked memory", "unlimited; a rank needs 8584 KiB", false),
    ] {
        let found = findings.iter().find(|finding| finding.subject == subject);
        let is_right =
            found.is_some_and(|it| it.detail.contains(phrase) && it.remedy.is_some() == is_problem);
        assert!(is_right, "{subject} in {findings:#?}");
    }
}
