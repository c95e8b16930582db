//! A place to leave rank 0's address, for launchers that offer none.
//!
//! One rank, the keeper, listens on the first free one of a few ports that follow from the job's
//! name. It greets each visitor with a hash of that name, so a visitor tells its own keeper from
//! another job's, and writes nothing to any other program. The visitor then sends a notice or an
//! empty one, and gets what the keeper has. A false notice can only make joining fail, because the
//! handshake at the root is what admits a rank.

use std::{fmt, io, net::SocketAddr, ops::RangeInclusive, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rankwire_base::{clock, settings::Root};
use rankwire_transport_api::os::connect;
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time,
};

use super::{Scope, notice::Notice, ports::Claim};

/// Below the ports that Linux picks by itself, and those of Kubernetes' node ports.
const USUAL_PORTS: RangeInclusive<u16> = 20000..=29999;
const CANDIDATES: usize = 16;
/// How long either side waits for the other. A visitor then tries again.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a visitor that got an empty answer listens for another keeper.
const SECOND_ANSWER: Duration = Duration::from_millis(50);
const MOST_VISITORS: usize = 128;

const LONGEST_NOTICE: u16 = 2048;

type Tag = [u8; 32];

pub(super) struct DiscoveryListener {
    /// The keeper's host. The port means nothing.
    place: Root,
    tag: Tag,
    ports: Vec<u16>,
}

impl DiscoveryListener {
    pub fn new(place: Root, name: &str, allowed: Option<RangeInclusive<u16>>) -> Self {
        let tag: Tag = Sha256::digest(name).into();
        let range = allowed.unwrap_or(USUAL_PORTS);
        let (first, width) = (usize::from(u16::from_le_bytes([tag[0], tag[1]])), range.len());
        // Spread out, because ranks fill a range from its low end.
        let count = CANDIDATES.min(width);
        let port = |index| range.start() + ((first + index * width / count) % width) as u16;
        Self { place, tag, ports: (0..count).map(port).collect() }
    }

    /// Listens, and has the current runtime serve the visitors.
    pub fn keep(&self, notice: Option<&Notice>) -> io::Result<()> {
        let scope = if self.place.is_loopback() { Scope::Host } else { Scope::Network };
        let listen = |&port| {
            let claim = Claim::of(scope, port)?;
            let listener = TcpListener::from_std(claim.listen()?)?;
            io::Result::Ok((claim, listener))
        };
        let mut cause = io::ErrorKind::AddrInUse.into();
        let found =
            self.ports.iter().find_map(|port| listen(port).map_err(|error| cause = error).ok());
        let (claim, listener) = found.ok_or_else(|| {
            io::Error::other(format!(
                "it cannot listen {self} ({cause}). Name more in RANKWIRE_PORTS"
            ))
        })?;
        let (tag, posted) = (self.tag, notice.map(Notice::to_string).unwrap_or_default());
        tokio::spawn(async move {
            let _claim = claim;
            serve(listener, tag, Mutex::new(posted)).await;
        });
        Ok(())
    }

    /// Leaves `notice` with the keeper, and returns the one that it has.
    pub async fn visit(&self, notice: Option<&Notice>) -> io::Result<Option<Notice>> {
        let hosts = self.place.addresses().await?;
        let addresses = hosts
            .iter()
            .flat_map(|host| self.ports.iter().map(|&port| SocketAddr::new(host.ip(), port)));
        let offered = &notice.map(Notice::to_string).unwrap_or_default();
        let attempt = async |address| {
            let mut stream = connect(address).await?;
            let mut tag = Tag::default();
            stream.read_exact(&mut tag).await?;
            if tag != self.tag {
                return Err(io::Error::other("another program answered"));
            }
            write_text(&mut stream, offered).await?;
            read_text(&mut stream).await
        };
        let mut attempts: FuturesUnordered<_> =
            addresses.map(|address| clock::timeout(PATIENCE, attempt(address))).collect();
        let mut outcome = Err(io::Error::other("its name has no address"));
        // Components of a Slurm step that share a node each have a keeper, and only one has the notice.
        let mut until = None;
        while let Some(next) = match until {
            Some(until) => time::timeout_at(until, attempts.next()).await.ok().flatten(),
            None => attempts.next().await,
        } {
            match next.flatten().map(|text| Notice::parse(&text)) {
                Ok(None) => {
                    (outcome, until) = (Ok(None), Some(time::Instant::now() + SECOND_ANSWER))
                }
                Err(error) => outcome = outcome.or(Err(error)),
                found => return found,
            }
        }
        outcome
    }
}

impl fmt::Display for DiscoveryListener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        write!(formatter, "on {}, at any of the ports {}", self.place.host, ports.join(", "))
    }
}

async fn serve(listener: TcpListener, tag: Tag, posted: Mutex<String>) {
    let attend = async |mut stream: TcpStream| {
        stream.write_all(&tag).await?;
        let offered = read_text(&mut stream).await?;
        let answer = {
            let mut posted = posted.lock();
            if posted.is_empty() && Notice::parse(&offered).is_some() {
                *posted = offered;
            }
            posted.clone()
        };
        write_text(&mut stream, &answer).await
    };
    let mut visitors = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if visitors.len() < MOST_VISITORS => match accepted {
                Ok((stream, _)) => visitors.push(clock::timeout(PATIENCE, attend(stream))),
                Err(_) => time::sleep(Duration::from_millis(10)).await,
            },
            Some(_) = visitors.next() => {}
        }
    }
}

async fn write_text(stream: &mut TcpStream, text: &str) -> io::Result<()> {
    stream.write_all(&[&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()).await
}

async fn read_text(stream: &mut TcpStream) -> io::Result<String> {
    let length = stream.read_u16().await?;
    if length > LONGEST_NOTICE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length.into()];
    stream.read_exact(&mut bytes).await?;
    String::from_utf8(bytes).map_err(io::Error::other)
}
