//! The callers of a listener that have yet to prove themselves.
//!
//! Anyone can connect, so only a few are held at once. The rest wait in the kernel's backlog, where
//! they cost this process no descriptor. Silent ones make way, so that they cannot lock ranks out.

use std::{collections::VecDeque, future::poll_fn, io, task::Poll, time::Duration};

use rankwire_base::clock;
use rankwire_transport_api::{BoxFuture, link::MOST_STRANGERS};
use tokio::{
    net::TcpListener,
    time::{self, Instant},
};

use super::{
    conversation::Conversation,
    handshake::{self, Credentials, Refusal},
};

/// After this long, a caller has to make way if the lobby is full. A rank then simply calls again.
const FAIR_TIME: Duration = Duration::from_millis(250);

/// A caller that has proved itself, with its rank.
pub(super) type Admission = Result<(Conversation, usize), Refusal>;

pub(super) struct Lobby<'a> {
    listener: &'a TcpListener,
    credentials: &'a Credentials,
    /// The oldest first.
    handshakes: VecDeque<(Instant, BoxFuture<'a, Admission>)>,
}

impl<'a> Lobby<'a> {
    pub fn new(listener: &'a TcpListener, credentials: &'a Credentials) -> Self {
        Self { listener, credentials, handshakes: VecDeque::new() }
    }

    /// The next handshake to end, or why the listener cannot accept. Dropping this loses no caller.
    pub async fn next(&mut self) -> io::Result<Admission> {
        let Self { listener, credentials, .. } = *self;
        loop {
            let is_full = self.handshakes.len() == MOST_STRANGERS;
            let room_at = is_full.then(|| self.handshakes[0].0 + FAIR_TIME);
            let accepting = async {
                if let Some(room_at) = room_at {
                    time::sleep_until(room_at).await;
                }
                listener.accept().await
            };
            let (stream, _) = tokio::select! {
                biased;
                admission = self.first_to_end() => return Ok(admission),
                accepted = accepting => accepted?,
            };
            if is_full {
                self.handshakes.pop_front();
            }
            let answering = async move {
                let in_time =
                    clock::timeout(handshake::TIMEOUT, handshake::answer(stream, credentials));
                in_time.await?
            };
            self.handshakes.push_back((Instant::now(), Box::pin(answering)));
        }
    }

    fn first_to_end(&mut self) -> impl Future<Output = Admission> {
        poll_fn(|context| {
            for index in 0..self.handshakes.len() {
                if let ended @ Poll::Ready(_) = self.handshakes[index].1.as_mut().poll(context) {
                    self.handshakes.remove(index);
                    return ended;
                }
            }
            Poll::Pending
        })
    }
}
