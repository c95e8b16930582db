//! Loom runs a real engine through the interleavings of its tasks, its progress thread and a peer.
//!
//! Tasks park at once, and there is no clock, so a missed wake-up is a deadlock that loom reports.

use std::{collections::VecDeque, io, net::Ipv4Addr, sync::Arc, task::Waker};

use futures_util::future::try_join;
use loom::{future::block_on, sync::Mutex, thread};
use rankwire_base::settings::{Settings, Variables};
use rankwire_codec::{self as codec, Signature};
use rankwire_transport_api::{
    frame::{Header, Kind},
    link::{Arrival, Link, Sent},
    roster::{Host, Member, Roster},
    span::Span,
};

use crate::{
    attempt,
    channel::{self, Destination, ReceiveBuffer},
    chores::Chore,
    engine::{Engine, Spin},
    group::{Call, Group},
    protocol::{Control, Label},
    route::Choice,
};

const PEER: usize = 1;

/// The far end of a link, which a test fills and drains.
#[derive(Default)]
struct Wire {
    incoming: VecDeque<(Header, Vec<u8>)>,
    is_full: bool,
    /// A link tells of room only after it has refused something.
    has_refused: bool,
    has_ended: bool,
    /// And whether it wants room.
    armed: Option<(Waker, bool)>,
}

#[derive(Clone, Default)]
struct FarEnd(Arc<Mutex<Wire>>);

impl FarEnd {
    fn change(&self, change: impl FnOnce(&mut Wire)) {
        let mut wire = self.0.lock().unwrap();
        change(&mut wire);
        let (has_input, has_room) =
            (!wire.incoming.is_empty() || wire.has_ended, wire.has_refused && !wire.is_full);
        let due = wire.armed.take_if(|(_, room)| has_input || *room && has_room);
        drop(wire);
        due.into_iter().for_each(|(waker, _)| waker.wake());
    }

    fn send(&self, header: Header, payload: &[u8]) {
        self.change(|wire| wire.incoming.push_back((header, payload.to_vec())));
    }

    fn tell(&self, control: &Control) {
        self.send(control.header(), &codec::to_bytes(control));
    }
}

struct NearEnd(FarEnd, Option<(Header, Vec<u8>)>);

impl Link for NearEnd {
    fn send(&mut self, _: Header, _: &[u8], body: &[u8]) -> Sent {
        let mut wire = self.0.0.lock().unwrap();
        wire.has_refused = wire.is_full;
        if wire.is_full { Sent::Full } else { Sent::Accepted(body.len()) }
    }

    fn peek(&mut self) -> io::Result<Option<Arrival>> {
        if self.1.is_none() {
            let mut wire = self.0.0.lock().unwrap();
            self.1 = wire.incoming.pop_front();
            if self.1.is_none() && wire.has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(self.1.as_ref().map(|(header, payload)| Arrival {
            header: *header,
            consumed: 0,
            remaining: payload.len(),
        }))
    }

    fn payload(&mut self) -> io::Result<Span<'_>> {
        Ok(self.1.as_ref().map_or(&[][..], |(_, payload)| payload).into())
    }

    fn consume(&mut self, _: usize) {
        self.1 = None;
    }

    fn arm(&mut self, waker: &Waker, room: bool) {
        match self.1 {
            Some(_) => waker.wake_by_ref(),
            None => self.0.change(|wire| wire.armed = Some((waker.clone(), room))),
        }
    }

    fn disarm(&mut self) {
        self.0.0.lock().unwrap().armed = None;
    }

    /// As a socket's, so that every use checks the link out.
    fn peek_nanos(&self) -> u32 {
        100
    }
}

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Destination for Bytes {
    type Output = Vec<u8>;

    fn room(&mut self) -> &mut impl ReceiveBuffer {
        &mut self.0
    }

    fn finish(&mut self, _: usize) -> Result<Vec<u8>, String> {
        Ok(self.0.clone())
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> thread::JoinHandle<()> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Checks that `task` ends, while `peer` acts and the progress thread serves. That never ticks.
fn check(peer: fn(&FarEnd, u64), task: fn(&Arc<Group>)) {
    check_from(false, peer, task);
}

fn check_from(is_full: bool, peer: fn(&FarEnd, u64), task: fn(&Arc<Group>)) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _inside = runtime.enter();
    let mut model = loom::model::Builder::new();
    // `tests/slow` raises it, with LOOM_MAX_PREEMPTIONS.
    (model.preemption_bound, model.max_branches) = (model.preemption_bound.or(Some(1)), 100_000);
    model.check(move || {
        spawn(move || {
            attempt::note_yield();
            let (engine, far_end) = (two_ranks(), FarEnd::default());
            engine.install(
                engine.claim(PEER).unwrap(),
                Box::new(NearEnd(far_end.clone(), None)),
                Choice::of("test"),
            );
            let (world, label) =
                (Group::world(engine.clone()), Label { group: 0, name: String::new(), opening: 0 });
            far_end.tell(&Control::Open {
                label: label.clone(),
                signature: Signature::of_slice::<u8>(),
            });
            far_end.send(Header::new(Kind::Credit, 0, 0, 1 << 20), &[]);
            engine.serve(PEER);
            far_end.change(|wire| wire.is_full = is_full);
            let (serving, acting) = (engine.clone(), far_end.clone());
            let threads =
                [spawn(move || serve(&serving)), spawn(move || peer(&acting, label.context()))];
            task(&world);
            engine.peers.chores.push(Chore::Leave);
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        })
        .join()
        .unwrap();
    });
}

fn serve(engine: &Engine) {
    loop {
        for chore in block_on(engine.peers.chores.next()) {
            match chore {
                Chore::Serve(peer) => engine.serve(peer),
                Chore::Leave => return,
                _ => {}
            }
        }
    }
}

fn two_ranks() -> Arc<Engine> {
    let listener = (Ipv4Addr::LOCALHOST, 1).into();
    let member = Member { host: 0, listener, shares_memory: false, ranks_per_core: 1 };
    let host = Host {
        name: "here".into(),
        identity: String::new(),
        addresses: Vec::new(),
        system: rankwire_base::os::System::OWN,
    };
    let roster = Roster {
        instance: 0,
        verify: false,
        algorithm: None,
        hosts: vec![host].into(),
        members: vec![member; 2].into(),
        first_size: 2,
    };
    let settings = Settings::new(&Variables::default()).unwrap();
    Engine::new(&settings, Arc::new(roster), Spin::Never, Default::default(), None).0
}

fn receive(world: &Arc<Group>, from: Option<usize>) -> rankwire_base::error::Result<Vec<u8>> {
    let (_sender, receiver) =
        channel::open(world, "", Signature::of_slice::<u8>(), Default::default())?;
    block_on(receiver.receive(from, Bytes::default(), None, |_, bytes| bytes))
}

fn send_message(far_end: &FarEnd, context: u64) {
    far_end.send(Header::new(Kind::Eager, context, 1, 1), &[7]);
}

fn receive_from_pipe(world: &Arc<Group>) -> Option<u8> {
    let (mut call, mut byte) = (
        Call::begin(world, &"test", std::panic::Location::caller(), Default::default()).ok()?,
        [0],
    );
    let outcome = block_on(call.receive(PEER, &mut byte));
    call.end(outcome).ok().map(|()| byte[0])
}

#[test]
fn a_message_wakes_its_receive() {
    check(send_message, |world| assert_eq!(receive(world, Some(PEER)).unwrap(), [7]));
}

#[test]
fn a_message_wakes_a_wildcard() {
    check(send_message, |world| assert_eq!(receive(world, None).unwrap(), [7]));
}

#[test]
fn a_frame_wakes_its_collective() {
    check(
        |far_end, _| far_end.send(Header::new(Kind::Pipe, 0, 0, 0), &[7]),
        |world| assert_eq!(receive_from_pipe(world), Some(7)),
    );
}

#[test]
fn the_end_of_a_link_wakes_a_receive_and_a_collective() {
    let hang_up = |far_end: &FarEnd, _| far_end.change(|wire| wire.has_ended = true);
    check(hang_up, |world| assert!(receive(world, Some(PEER)).is_err()));
    check(hang_up, |world| assert_eq!(receive_from_pipe(world), None));
}

#[test]
fn room_wakes_two_sends_in_turn() {
    check_from(
        true,
        |far_end, _| far_end.change(|wire| wire.is_full = false),
        |world| {
            let senders = ["", "other"].map(|name| {
                channel::open(world, name, Signature::of_slice::<u8>(), Default::default())
                    .unwrap()
                    .0
            });
            block_on(try_join(senders[0].send(PEER, [1]), senders[1].send(PEER, [2]))).unwrap();
        },
    );
}

#[test]
fn a_link_that_was_checked_out_wakes_a_send() {
    check(
        |far_end, _| far_end.tell(&Control::Pong),
        |world| {
            let (sender, _) =
                channel::open(world, "other", Signature::of_slice::<u8>(), Default::default())
                    .unwrap();
            block_on(sender.send(PEER, [1])).unwrap();
        },
    );
}
