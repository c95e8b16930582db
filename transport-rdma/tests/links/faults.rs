//! Ports that fail, before and after a link is made.

use std::{future::poll_fn, io, net::TcpStream, task::Poll, time::Duration};

use rankwire_transport_api::link::{Link, Sent};
use rankwire_transport_rdma::{Count, Rdma};

use crate::{costs::buffer, ends::*, guest::Guest};

/// Traffic both ways, from borrowed memory and a buffer. A port is unplugged after each further MiB.
fn survive(devices: [&str; 2], sockets: [TcpStream; 2], ports: &[usize], left: &str) {
    let mut guest = Guest::enter();
    run(async {
        let ranks = [&Rdma::verbs(), &Rdma::verbs()];
        let mut links = link_beside(ranks, 2, devices, sockets).await.unwrap();
        let (bytes, buffer) = (noise(MIB, 1), buffer(MIB));
        let messages = [assortment(&bytes, 5 * MIB, 1), assortment(&buffer, 5 * MIB, 2)];
        let mut plan = ports.iter().zip(0..).peekable();
        exchange(&mut links, [&messages[0], &messages[1]], |arrived| {
            if let Some((&port, _)) = plan.next_if(|(_, index)| arrived > (1 + 5 * index) * MIB) {
                guest.unplug(port);
            }
        })
        .await;
        assert_eq!(links[0].rails(), [left]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_port_that_carries_the_records_fails() {
    survive(TWO_RAILS, sockets(), &[0], "rxe2:1");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_socket_goes_through_the_port_that_fails() {
    let ([first, _mute], [second, _deaf]) = (sockets(), sockets());
    survive(TWO_RAILS, [first, second], &[0], "rxe2:1");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_other_port_fails() {
    survive(TWO_RAILS, sockets(), &[2], "rxe0:1");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn one_port_fails_after_the_other() {
    survive(TWO_RAILS, sockets(), &[0, 2], "tcp");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_only_port_fails() {
    survive(ONE_RAIL, sockets(), &[1], "tcp");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_port_that_reaches_nobody_is_left_out() {
    let mut guest = Guest::enter();
    guest.lose(0, 100);
    run(async {
        let ranks = [&Rdma::verbs(), &Rdma::verbs()];
        let error = link(ranks, 2, ONE_RAIL).await.err().unwrap();
        assert!(error.to_string().contains("does not reach"), "{error}");
        assert_ne!(error.kind(), io::ErrorKind::Unsupported);

        let mut links = fresh_link(TWO_RAILS).await;
        assert_eq!([links[0].rails(), links[1].rails()], [["rxe2:1"], ["rxe3:1"]]);
        exchange(&mut links, [&[&noise(MIB, 1)], &[&[1]]], |_| {}).await;
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_lost_address_query_costs_no_rail() {
    let mut guest = Guest::enter();
    run(async {
        let ranks = [&Rdma::verbs(), &Rdma::verbs()];
        // Opening the devices takes an emulator longer than the outage lasts.
        drop(link(ranks, 2, ONE_RAIL).await.unwrap());
        let outage = guest.lose_address_queries(0, Duration::from_millis(1800));
        let links = link(ranks, 2, ONE_RAIL).await;
        outage.join().unwrap();
        assert_eq!(links.unwrap()[0].rails(), ["rxe0:1"]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn lost_packets_cost_no_rail() {
    let mut guest = Guest::enter();
    run(async {
        let (mut links, bytes) = (fresh_link(ONE_RAIL).await, noise(600 * KIB, 1));
        (0..2).for_each(|port| guest.lose(port, 2));
        for seed in 0..6 {
            let messages = assortment(&bytes, MIB, seed);
            exchange(&mut links, [&messages, &messages], |_| {}).await;
        }
        assert_eq!(links[0].rails(), ["rxe0:1"]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_smaller_mtu_is_used() {
    let mut guest = Guest::enter();
    guest.set_mtu(1, 1500);
    run(async {
        let (mut links, before) = (fresh_link(ONE_RAIL).await, guest.count("sent_pkts"));
        exchange(&mut links, [&[&noise(MIB, 1)], &[]], |_| {}).await;
        assert!(guest.count("sent_pkts") - before >= (MIB / 1024) as u64);
        assert_eq!(links[0].rails(), ["rxe0:1"]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn credit_leaves_the_receiver_always_ready() {
    let guest = Guest::enter();
    run(async {
        let (mut links, before) = (fresh_link(ONE_RAIL).await, guest.count("send_rnr_err"));
        let flood = vec![&[1u8][..]; 20_000];
        exchange(&mut links, [&flood, &flood], |_| {}).await;
        assert_eq!(guest.count("send_rnr_err"), before);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn frames_before_a_drop_arrive_and_then_the_end() {
    let mut guest = Guest::enter();
    run(async {
        let [mut sender, mut receiver] = fresh_link(ONE_RAIL).await;
        for index in 0..100 {
            if index == 30 {
                guest.lose(0, 100);
            }
            assert_ne!(sender.send(header(index, 0), &[1], &[2]), Sent::Full);
        }
        drop(sender);
        let mut count = 0;
        let end = poll_fn(|context| {
            while let Some(arrival) = receiver.peek()? {
                assert_eq!(
                    (arrival.header, receiver.payload()?.to_vec()),
                    (header(count, 0), vec![1, 2])
                );
                receiver.consume(2);
                count += 1;
            }
            receiver.arm(context.waker(), false);
            Poll::<io::Result<()>>::Pending
        });
        assert_eq!((end.await.unwrap_err().kind(), count), (io::ErrorKind::UnexpectedEof, 100));
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_port_that_returns_is_used_again() {
    for (devices, left) in [(ONE_RAIL, "tcp"), (TWO_RAILS, "rxe2:1")] {
        let mut guest = Guest::enter();
        run(async {
            let (mut links, bytes) = (fresh_link(devices).await, noise(400 * KIB, 1));
            let all = links[0].rails();
            for _ in 0..2 {
                guest.unplug(0);
                traffic_until(&mut links, &bytes, &[left.to_owned()]).await;
                guest.plug(0);
                traffic_until(&mut links, &bytes, &all).await;
                let before = guest.count("rcvd_pkts");
                exchange(&mut links, [&[&bytes], &[]], |_| {}).await;
                assert!(guest.count("rcvd_pkts") - before >= 100);
            }
        });
    }
}

async fn traffic_until(links: &mut [Box<dyn Link>; 2], bytes: &[u8], rails: &[String]) {
    for seed in 0.. {
        if links[0].rails() == rails {
            return;
        }
        let messages = assortment(bytes, 300 * KIB, seed);
        exchange(links, [&messages, &messages], |_| {}).await;
        tokio::task::yield_now().await;
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_short_flap_costs_no_rail() {
    let mut guest = Guest::enter();
    run(async {
        let (mut links, bytes) = (fresh_link(ONE_RAIL).await, noise(MIB, 1));
        let outage = guest.lose_address_queries(0, Duration::from_secs(4));
        exchange(&mut links, [&[&bytes], &[&bytes]], |_| {}).await;
        assert_eq!(links[0].rails(), ["rxe0:1"]);
        outage.join().unwrap();
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_port_that_drops_everything_is_tried_once_for_the_host() {
    let mut guest = Guest::enter();
    let ranks = [&Rdma::verbs(), &Rdma::verbs()];
    run(async {
        // The neighbours' addresses are known from here on, so only the probe can fail.
        drop(link(ranks, 2, TWO_RAILS).await.unwrap());
        guest.lose(0, 100);
        let probes = || ranks.map(|rank| rank.count(Count::Posts)).iter().sum::<u64>();
        for expected in [3, 2, 2] {
            let before = probes();
            assert_eq!(link(ranks, 2, TWO_RAILS).await.unwrap()[0].rails(), ["rxe2:1"]);
            assert_eq!(probes() - before, expected);
        }
    });
}
