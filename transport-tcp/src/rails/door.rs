//! Making further connections between two ranks, and proving that they lead to each other.
//!
//! The caller sends a nonce with a code made from the pair's key, and gets another code back.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use hmac::Mac;
use parking_lot::Mutex;
use rankwire_core::{join::MOST_STRANGERS, link::Pair};
use socket2::Type;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc::UnboundedSender,
    time,
};

use crate::{
    derive::{derive, mac},
    ports,
    task::Task,
};

/// An address that takes longer to connect to is taken for a dead end.
pub const CONNECT_TIME: Duration = Duration::from_millis(200);
/// Proving takes the peer's process, which may have to wait for a core.
pub const PROOF_TIME: Duration = Duration::from_secs(1);

/// Names a connection at both its ends.
pub type Nonce = [u8; 16];
pub type Proved = (Nonce, TcpStream);

/// A pair that is being set up.
#[derive(Clone)]
pub struct Guest {
    pub key: [u8; 32],
    /// Part of the codes, so that a rank that reaches itself is not fooled.
    pub is_dialer: bool,
    pub arrivals: UnboundedSender<Proved>,
}

fn detail(nonce: &Nonce, caller_is_dialer: bool) -> Vec<u8> {
    [&nonce[..], &[caller_is_dialer.into()]].concat()
}

impl Guest {
    pub async fn call(&self, address: SocketAddr) -> io::Result<()> {
        let mut stream = time::timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
        let (mut nonce, mut answer) = (Nonce::default(), [0; 32]);
        getrandom::fill(&mut nonce).map_err(io::Error::other)?;
        let detail = detail(&nonce, self.is_dialer);
        stream.write_all(&[&nonce[..], &derive(&self.key, "rail call", &detail)].concat()).await?;
        time::timeout(PROOF_TIME, stream.read_exact(&mut answer)).await??;
        mac(&self.key, "rail answer", &detail).verify_slice(&answer).map_err(io::Error::other)?;
        self.arrivals.send((nonce, stream)).map_err(io::Error::other)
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
        let answering = time::timeout(PROOF_TIME, answer(stream, guests.clone()));
        callers.push_back(Task::spawn(async { drop(answering.await) }));
    }
}

async fn answer(mut stream: TcpStream, guests: Guests) -> io::Result<()> {
    let (mut nonce, mut code) = (Nonce::default(), [0; 32]);
    stream.read_exact(&mut nonce).await?;
    stream.read_exact(&mut code).await?;
    let detail = |guest: &Guest| detail(&nonce, !guest.is_dialer);
    let has_called =
        |guest: &&Guest| mac(&guest.key, "rail call", &detail(guest)).verify_slice(&code).is_ok();
    let guest = guests.lock().iter().find(has_called).cloned().ok_or(io::ErrorKind::NotFound)?;
    stream.write_all(&derive(&guest.key, "rail answer", &detail(&guest))).await?;
    guest.arrivals.send((nonce, stream)).map_err(io::Error::other)
}
