//! Both ends prove that they know the job's secret, without sending it.
//!
//! Each sends a greeting with a fresh nonce, then an HMAC over both greetings and its role. Until
//! the caller has proved itself, the listener reads only fixed-size fields, and reveals no proof.

use std::{fmt, io, time::Duration};

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{conversation::Conversation, secret};
use crate::frame::PROTOCOL_VERSION;

/// A caller that takes longer to prove itself is a stranger.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

const MAGIC: [u8; 8] = *b"RANKWIRE";
const ADMITTED: u8 = 1;

pub(super) struct Credentials {
    pub secret: String,
    pub job: String,
    pub rank: usize,
}

/// This layout, and the proofs, must stay the same in every protocol version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    version: [u8; 4],
    rank: [u8; 4],
    job: [u8; 32],
    nonce: [u8; 32],
}

/// Why the other end was not accepted.
#[derive(Debug)]
pub(super) enum Refusal {
    Io(io::Error),
    NotRankwire,
    Secret,
    Job { theirs: String, ours: String },
    Version { rank: usize, theirs: u32 },
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(formatter),
            Self::NotRankwire => {
                write!(formatter, "the program there does not speak Rankwire's protocol")
            }
            Self::Secret => {
                write!(formatter, "the two ends have different secrets. {}", secret::REMEDY)
            }
            Self::Job { theirs, ours } => write!(
                formatter,
                "the other end has RANKWIRE_JOB={theirs:?} and this rank has {ours:?}, \
                 so one of them belongs to another job or an earlier attempt"
            ),
            Self::Version { rank, theirs } => write!(
                formatter,
                "rank {rank} speaks protocol version {theirs} and this rank {PROTOCOL_VERSION}. \
                 Build every rank with the same release of Rankwire"
            ),
        }
    }
}

impl Greeting {
    fn new(credentials: &Credentials) -> io::Result<Self> {
        Ok(Self {
            magic: MAGIC,
            version: PROTOCOL_VERSION.to_le_bytes(),
            rank: (credentials.rank as u32).to_le_bytes(),
            job: Sha256::digest(&credentials.job).into(),
            nonce: secret::random()?,
        })
    }

    async fn read(stream: &mut TcpStream) -> Result<Self, Refusal> {
        let mut greeting = Self::zeroed();
        stream.read_exact(&mut greeting.magic).await?;
        if greeting.magic != MAGIC {
            return Err(Refusal::NotRankwire);
        }
        stream.read_exact(&mut bytemuck::bytes_of_mut(&mut greeting)[MAGIC.len()..]).await?;
        Ok(greeting)
    }
}

fn proof(
    credentials: &Credentials,
    role: &str,
    caller: &Greeting,
    listener: &Greeting,
) -> Hmac<Sha256> {
    let key = Sha256::digest(&credentials.secret);
    let mut block = hmac::digest::Key::<Hmac<Sha256>>::default();
    block[..key.len()].copy_from_slice(&key);
    <Hmac<Sha256> as Mac>::new(&block)
        .chain_update(role)
        .chain_update(bytemuck::bytes_of(caller))
        .chain_update(bytemuck::bytes_of(listener))
}

async fn is_proved(stream: &mut TcpStream, expected: Hmac<Sha256>) -> io::Result<bool> {
    let mut given = [0; 32];
    stream.read_exact(&mut given).await?;
    Ok(expected.verify_slice(&given).is_ok())
}

/// Compares what two ends that share a secret may still differ in. Returns the other's rank.
async fn compare(
    stream: TcpStream,
    credentials: &Credentials,
    ours: &Greeting,
    theirs: &Greeting,
    key: Hmac<Sha256>,
) -> Result<(Conversation, usize), Refusal> {
    let mut conversation = Conversation::new(stream, key.finalize().into_bytes().into());
    let (rank, version) =
        (u32::from_le_bytes(theirs.rank) as usize, u32::from_le_bytes(theirs.version));
    if theirs.job != ours.job {
        conversation.say(&credentials.job).await?;
        return Err(Refusal::Job {
            theirs: conversation.hear().await?,
            ours: credentials.job.clone(),
        });
    }
    if version != PROTOCOL_VERSION {
        return Err(Refusal::Version { rank, theirs: version });
    }
    Ok((conversation, rank))
}

/// The caller's side.
pub(super) async fn call(
    mut stream: TcpStream,
    credentials: &Credentials,
) -> Result<(Conversation, usize), Refusal> {
    stream.set_nodelay(true)?;
    let ours = Greeting::new(credentials)?;
    stream.write_all(bytemuck::bytes_of(&ours)).await?;
    let theirs = Greeting::read(&mut stream).await?;
    // Dialling a port that nobody listens on can connect a socket to itself.
    if theirs.nonce == ours.nonce {
        return Err(Refusal::Io(io::ErrorKind::ConnectionRefused.into()));
    }
    stream.write_all(&proof(credentials, "caller", &ours, &theirs).finalize().into_bytes()).await?;
    if stream.read_u8().await? != ADMITTED
        || !is_proved(&mut stream, proof(credentials, "listener", &ours, &theirs)).await?
    {
        return Err(Refusal::Secret);
    }
    compare(stream, credentials, &ours, &theirs, proof(credentials, "key", &ours, &theirs)).await
}

/// The listener's side.
pub(super) async fn answer(
    mut stream: TcpStream,
    credentials: &Credentials,
) -> Result<(Conversation, usize), Refusal> {
    stream.set_nodelay(true)?;
    let theirs = Greeting::read(&mut stream).await?;
    let ours = Greeting::new(credentials)?;
    stream.write_all(bytemuck::bytes_of(&ours)).await?;
    if !is_proved(&mut stream, proof(credentials, "caller", &theirs, &ours)).await? {
        stream.write_u8(!ADMITTED).await?;
        return Err(Refusal::Secret);
    }
    let mut verdict = [ADMITTED; 33];
    verdict[1..]
        .copy_from_slice(&proof(credentials, "listener", &theirs, &ours).finalize().into_bytes());
    stream.write_all(&verdict).await?;
    compare(stream, credentials, &ours, &theirs, proof(credentials, "key", &theirs, &ours)).await
}
