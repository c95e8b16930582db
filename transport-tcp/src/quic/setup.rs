//! Proving the UDP path between two ranks, by making the connection over it.
//!
//! | turn | end | does |
//! | --- | --- | --- |
//! | 0 | dialer | tells its port |
//! | 1 | listener | expects the dialer, and tells its port |
//! | 2 | dialer | connects, and checks the listener's key |
//! | 3 | listener | checks the dialer's |

use std::{
    future::poll_fn,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use quinn_proto::{ConnectionHandle, ConnectionId, Transmit};
use rankwire_transport_api::{
    BoxFuture, clock,
    link::{Link, Pair, Setup},
    stream::Stream,
};
use tokio::time;

use super::{Quic, config, endpoint::Endpoint, streams::Streams};
use crate::{lanes::Lanes, ports::loopback_of, task::Task};

/// Between hosts, a handshake that takes longer is taken to be blocked.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(3);
const KNOCK_EVERY: Duration = Duration::from_millis(50);

pub struct QuicSetup {
    quic: Quic,
    pair: Pair,
    ticket: ConnectionId,
    endpoint: Option<Arc<Mutex<Endpoint>>>,
    remote: SocketAddr,
    /// The dialer's, until the link has it. The listener's is kept with its reservation.
    handle: Option<ConnectionHandle>,
    knocking: Option<Task>,
}

impl QuicSetup {
    pub fn new(quic: Quic, pair: Pair) -> Self {
        let mut remote = pair.remote;
        remote.set_ip(loopback_of(&pair, pair.peer).unwrap_or(remote.ip().to_canonical()));
        let ticket = config::ticket(&pair.key);
        Self { quic, pair, ticket, endpoint: None, remote, handle: None, knocking: None }
    }

    fn endpoint(&mut self) -> io::Result<Arc<Mutex<Endpoint>>> {
        Ok(self.endpoint.insert(self.quic.endpoint(&self.pair)?).clone())
    }

    fn source(&self) -> IpAddr {
        self.pair.local.ip().to_canonical()
    }

    fn hear_port(&mut self, heard: Vec<u8>) -> io::Result<()> {
        let port = heard.try_into().map_err(|_| io::Error::other("the other end named no port"))?;
        self.remote.set_port(u16::from_le_bytes(port));
        Ok(())
    }

    /// Sends the dialer single bytes, so that a firewall here takes its packets for replies.
    fn knock(&mut self, endpoint: Arc<Mutex<Endpoint>>) {
        let (destination, source) =
            (endpoint.lock().socket.in_own_family(self.remote), self.source());
        let byte = Transmit { destination, ecn: None, size: 1, segment_size: None, src_ip: None };
        let knock = move || endpoint.lock().socket.send(&byte, &[0], source);
        knock();
        self.knocking = Some(Task::spawn(async move {
            loop {
                time::sleep(KNOCK_EVERY).await;
                knock();
            }
        }));
    }

    fn poll_handshake(&self, endpoint: &mut Endpoint, waker: &Waker) -> Poll<io::Result<()>> {
        let handle = self.handle.or_else(|| endpoint.arrival(self.ticket, waker));
        let Some(connection) = handle.and_then(|handle| endpoint.connection(handle)) else {
            return Poll::Pending;
        };
        if let Some(error) = &connection.ended {
            return Poll::Ready(Err(io::Error::other(format!("its handshake failed: {error}"))));
        }
        if connection.is_established {
            return Poll::Ready(Ok(()));
        }
        connection.armed = Some((waker.clone(), Default::default()));
        Poll::Pending
    }

    async fn await_handshake(&self, endpoint: &Mutex<Endpoint>) -> io::Result<()> {
        let remote = self.remote;
        // Within a host, it is likelier that the peer waits for a core than that packets are dropped.
        let longest =
            if remote.ip().is_loopback() { 5 * LONGEST_HANDSHAKE } else { LONGEST_HANDSHAKE };
        let limit = (self.pair.settings.peer_timeout / 2).clamp(Duration::from_secs(1), longest);
        let handshake =
            poll_fn(|context| self.poll_handshake(&mut endpoint.lock(), context.waker()));
        clock::timeout(limit, handshake).await.unwrap_or_else(|_| {
            Err(io::Error::other(format!(
                "UDP to {remote} got no answer in {limit:?}, though TCP works. If a firewall \
                 is in the way, open a range of UDP ports and name it in RANKWIRE_PORTS"
            )))
        })
    }

    /// Takes the connection out of the setup's care.
    fn release(&mut self) -> Option<(Arc<Mutex<Endpoint>>, ConnectionHandle)> {
        let endpoint = self.endpoint.take()?;
        let handle = self.handle.take().or_else(|| endpoint.lock().release(self.ticket))?;
        Some((endpoint, handle))
    }
}

impl Setup for QuicSetup {
    fn turns(&self) -> usize {
        4
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async move {
            let (endpoint, key) = (self.endpoint()?, self.pair.key);
            match turn {
                0 => {}
                1 => {
                    self.hear_port(heard)?;
                    let config = config::server(&key, self.remote)?;
                    endpoint.lock().reserve(self.ticket, config, self.source());
                    if !self.remote.ip().is_loopback() {
                        self.knock(endpoint.clone());
                    }
                }
                2 => {
                    self.hear_port(heard)?;
                    let config = config::client(&key, self.remote)?;
                    self.handle =
                        Some(endpoint.lock().connect(config, self.source(), self.remote)?);
                    self.await_handshake(&endpoint).await?;
                }
                _ => self.await_handshake(&endpoint).await?,
            }
            Ok(endpoint.lock().socket.address.port().to_le_bytes().to_vec())
        })
    }

    fn finish(mut self: Box<Self>, stream: Stream) -> io::Result<Box<dyn Link>> {
        let (endpoint, handle) = self.release().ok_or(io::ErrorKind::NotConnected)?;
        let streams = Streams::new(endpoint.clone(), handle, stream.socket().clone());
        Ok(Box::new(Lanes::new(streams.inspect_err(|_| endpoint.lock().remove(handle))?)))
    }
}

impl Drop for QuicSetup {
    fn drop(&mut self) {
        if let Some((endpoint, handle)) = self.release() {
            endpoint.lock().remove(handle);
        }
    }
}
