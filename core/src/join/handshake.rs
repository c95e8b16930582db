//! Both ends prove that they know the job's secret, without sending it.
//!
//! Each sends a greeting with a fresh nonce, then an HMAC over both greetings and its role. Until
//! the caller has proved itself, the listener reads only fixed-size fields, and reveals no proof.
//!
//! If either end asks for encryption, all that follows the proofs is encrypted. The proofs cover
//! that wish, so nobody in between can take it out.

use std::{fmt, io, time::Duration};

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    conversation::{Conversation, Seals},
    seal::Seal,
    secret,
};
use crate::frame::PROTOCOL_VERSION;

/// A caller that takes longer to prove itself is a stranger.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

const MAGIC: [u8; 8] = *b"RANKWIRE";
const ADMITTED: u8 = 1;
/// Set in a greeting's version.
const ENCRYPTS: u32 = 1 << 31;

/// The rank of `rankwire status`. It needs the secret, but not the job's name or its settings.
pub(super) const OBSERVER: usize = u32::MAX as usize;

pub(super) struct Credentials {
    pub secret: String,
    pub job: String,
    pub rank: usize,
    pub encrypt: bool,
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
    Job {
        theirs: String,
        ours: String,
    },
    Version {
        rank: usize,
        theirs: u32,
    },
    /// Of these two ranks, only one has `RANKWIRE_ENCRYPT`.
    Encryption {
        with: usize,
        without: usize,
    },
    /// The other end asks for encryption, which this build lacks.
    Unsealed,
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
            Self::Encryption { with, without } => write!(
                formatter,
                "rank {with} has RANKWIRE_ENCRYPT=1 and rank {without} does not. \
                 Give every rank the same"
            ),
            Self::Unsealed => write!(
                formatter,
                "the other end has RANKWIRE_ENCRYPT=1, and this program cannot encrypt. \
                 Build it with Rankwire's `quic` feature"
            ),
        }
    }
}

impl Greeting {
    fn new(credentials: &Credentials) -> io::Result<Self> {
        let flags = if credentials.encrypt { ENCRYPTS } else { 0 };
        let plain = Self {
            magic: MAGIC,
            version: (PROTOCOL_VERSION | flags).to_le_bytes(),
            rank: (credentials.rank as u32).to_le_bytes(),
            job: Sha256::digest(&credentials.job).into(),
            nonce: secret::random()?,
        };
        Ok(plain.toggle_veil(credentials))
    }

    fn version(&self) -> u32 {
        u32::from_le_bytes(self.version) & !ENCRYPTS
    }

    fn encrypts(&self) -> bool {
        u32::from_le_bytes(self.version) & ENCRYPTS != 0
    }

    /// Hides the rank and the job of an end that encrypts, or shows them again. A name's bare hash
    /// would give it away to anyone who can guess it.
    fn toggle_veil(mut self, credentials: &Credentials) -> Self {
        if self.encrypts() {
            for (role, field) in [("rank veil", &mut self.rank[..]), ("job veil", &mut self.job)] {
                let pad = keyed(credentials, role).chain_update(self.nonce).finalize().into_bytes();
                field.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
            }
        }
        self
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

fn keyed(credentials: &Credentials, role: &str) -> Hmac<Sha256> {
    let key = Sha256::digest(&credentials.secret);
    let mut block = hmac::digest::Key::<Hmac<Sha256>>::default();
    block[..key.len()].copy_from_slice(&key);
    <Hmac<Sha256> as Mac>::new(&block).chain_update(role)
}

fn proof(
    credentials: &Credentials,
    role: &str,
    caller: &Greeting,
    listener: &Greeting,
) -> Hmac<Sha256> {
    keyed(credentials, role)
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
    [caller, listener]: [&Greeting; 2],
    is_caller: bool,
) -> Result<(Conversation, usize), Refusal> {
    let key = |role| proof(credentials, role, caller, listener).finalize().into_bytes().into();
    let (ours, theirs) = if is_caller { (caller, listener) } else { (listener, caller) };
    let [ours, theirs] = [ours, theirs].map(|greeting| greeting.toggle_veil(credentials));
    let (rank, version) = (u32::from_le_bytes(theirs.rank) as usize, theirs.version());
    let seals = if ours.encrypts() || theirs.encrypts() {
        let seal =
            |by_caller| Seal::new(key(if by_caller { "calling seal" } else { "answering seal" }));
        let (saying, hearing) = seal(is_caller).zip(seal(!is_caller)).ok_or(Refusal::Unsealed)?;
        Some(Seals { saying, hearing })
    } else {
        None
    };
    let mut conversation = Conversation::new(stream, key("key"), seals);
    let is_observed = rank == OBSERVER || credentials.rank == OBSERVER;
    if theirs.job != ours.job && !is_observed {
        conversation.say(&credentials.job).await?;
        return Err(Refusal::Job {
            theirs: conversation.hear().await?,
            ours: credentials.job.clone(),
        });
    }
    if version != PROTOCOL_VERSION {
        return Err(Refusal::Version { rank, theirs: version });
    }
    if theirs.encrypts() != ours.encrypts() && !is_observed {
        let (with, without) = (credentials.rank, rank);
        let (with, without) = if ours.encrypts() { (with, without) } else { (without, with) };
        return Err(Refusal::Encryption { with, without });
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
    compare(stream, credentials, [&ours, &theirs], true).await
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
    compare(stream, credentials, [&theirs, &ours], false).await
}
