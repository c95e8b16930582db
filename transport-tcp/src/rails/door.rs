//! Making further connections between two ranks, and proving that they lead to each other.
//!
//! The caller names the pair by a ticket. A Noise handshake on the pair's key follows, and then the
//! caller names the connection.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rankwire_transport_api::{
    clock, fork,
    link::{MOST_STRANGERS, Pair},
    noise::{self, Cipher},
    os::connect,
};
use socket2::Type;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    sync::mpsc::UnboundedSender,
    time,
};

use crate::{derive::derive, ports, task::Task};

/// An address that takes longer to connect to is taken for a dead end.
pub const CONNECT_TIME: Duration = Duration::from_millis(200);
/// Proving takes the peer's process, which may have to wait for a core.
pub const PROOF_TIME: Duration = Duration::from_secs(1);

/// Names a connection at both its ends.
pub type Nonce = [u8; 16];
pub type Proved = (Nonce, TcpStream, Cipher);

/// A pair that is being set up.
#[derive(Clone)]
pub struct Guest {
    pub key: [u8; 32],
    /// Part of the ticket, so that a rank that reaches itself is not fooled.
    pub is_dialer: bool,
    pub arrivals: UnboundedSender<Proved>,
}

impl Guest {
    fn ticket(&self, caller_is_dialer: bool) -> [u8; 32] {
        derive(&self.key, "rail ticket", &[caller_is_dialer.into()])
    }

    pub async fn call(&self, address: SocketAddr) -> io::Result<()> {
        let mut stream = clock::timeout(CONNECT_TIME, connect(address)).await??;
        fork::close_in_children(&stream);
        let mut nonce = Nonce::default();
        getrandom::fill(&mut nonce).map_err(io::Error::other)?;
        let calling = noise::call(&mut stream, &self.key, &self.ticket(self.is_dialer)).await?;
        let mut cipher = clock::timeout(PROOF_TIME, calling.finish(&mut stream)).await??;
        cipher.send(&mut stream, &nonce).await?;
        self.arrivals.send((nonce, stream, cipher)).map_err(io::Error::other)
    }
}

type Guests = Arc<Mutex<Vec<Guest>>>;

/// A rank's listener for further connections, opened when it first meets a pair that may have some.
#[derive(Default)]
pub struct Door {
    open: Mutex<Option<(u16, Task)>>,
    guests: Guests,
}

impl Door {
    /// Lets the guest's calls in until its arrivals are dropped. Returns the port.
    pub fn expect(&self, pair: &Pair, guest: Guest) -> io::Result<u16> {
        let port = match &mut *self.open.lock() {
            Some((port, _)) => *port,
            closed => {
                let (socket, address) = ports::bind(pair, Type::STREAM)?;
                let listener = TcpListener::from_std(socket.into())?;
                closed.insert((address.port(), Task::spawn(serve(listener, self.guests.clone())))).0
            }
        };
        let mut guests = self.guests.lock();
        guests.retain(|guest| !guest.arrivals.is_closed());
        guests.push(guest);
        Ok(port)
    }
}

async fn serve(listener: TcpListener, guests: Guests) {
    let mut callers = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        if guests.lock().iter().all(|guest| guest.arrivals.is_closed()) {
            continue;
        }
        if callers.len() == MOST_STRANGERS {
            callers.pop_front();
        }
        let answering = clock::timeout(PROOF_TIME, answer(stream, guests.clone()));
        callers.push_back(Task::spawn(async { drop(answering.await) }));
    }
}

async fn answer(mut stream: TcpStream, guests: Guests) -> io::Result<()> {
    fork::close_in_children(&stream);
    let mut ticket = [0; 32];
    stream.read_exact(&mut ticket).await?;
    let has_called = |guest: &&Guest| guest.ticket(!guest.is_dialer) == ticket;
    let guest = guests.lock().iter().find(has_called).cloned().ok_or(io::ErrorKind::NotFound)?;
    let mut cipher = noise::answer(&mut stream, &guest.key, &ticket).await?;
    let nonce = cipher.receive(&mut stream, size_of::<Nonce>()).await?;
    let nonce = nonce.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    guest.arrivals.send((nonce, stream, cipher)).map_err(io::Error::other)
}
