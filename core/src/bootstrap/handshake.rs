//! Both ends prove that they know the job's secret, and then say who they are.
//!
//! Only the [`PROLOGUE`] is in the clear. Until the caller has proved itself, the listener reads
//! only fields of a fixed size.

use std::{io, time::Duration};

use derive_more::{Display, From};
use rankwire_base::fork;
use rankwire_codec as codec;
use rankwire_transport_api::noise::{self, Cipher, Key};
use serde::{Deserialize, Serialize};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    conversation::Conversation,
    secret::{self, key_of},
};
use crate::protocol::PROTOCOL_VERSION;

/// A caller that takes longer to prove itself is a stranger.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// The program, and the version of this handshake. The first release sent 1 in that place.
const PROLOGUE: &[u8; 9] = b"RANKWIRE\x02";
const REBUILD: &str = "Build every rank with the same release of Rankwire";
const LONGEST_HELLO: usize = 1024;
/// The rank of `rankwire status`. It needs the secret, but not the job's name or its settings.
pub(super) const OBSERVER: usize = u32::MAX as usize;

/// The rank of a newcomer. It needs the job's name only if it has one itself.
pub(super) const NEWCOMER: usize = OBSERVER - 1;

pub(super) struct Credentials {
    pub secret: String,
    pub job: String,
    pub rank: usize,
    /// Whether its data is encrypted between hosts.
    pub encrypts: bool,
}

/// The first record, behind the protocol's version.
#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    job: String,
    encrypts: bool,
    /// The listener's becomes the pair's, for further connections.
    key: Key,
}

/// Why a call came to nothing, at either end.
#[derive(Debug, Display, From)]
pub enum Refusal {
    /// Another try may work.
    #[from]
    Io(io::Error),
    /// The listener cannot accept, for this reason.
    Overloaded(String),
    /// The other end is no rank at all.
    #[display("the program there does not speak Rankwire's protocol")]
    NotRankwire,
    /// It has another handshake, so nothing shows whether it belongs to this job.
    #[display("the other end has another handshake. {REBUILD}")]
    Release,
    /// It has another secret.
    #[display("the two ends have different secrets. {}", secret::remedy())]
    Secret,
    /// Its job has the first of these names, and this rank's the second.
    #[display(
        "the other end has RANKWIRE_JOB={_0:?} and this rank has {_1:?}, \
         so one of them belongs to another job or an earlier attempt"
    )]
    Job(String, String),
    /// It has this version of the protocol.
    #[display(
        "the other end speaks protocol version {_0} and this rank {PROTOCOL_VERSION}. {REBUILD}"
    )]
    Version(u32),
    /// Of these two ranks, only the second has `RANKWIRE_ENCRYPT=0`.
    #[display("rank {_1} has RANKWIRE_ENCRYPT=0 and rank {_0} does not. Give every rank the same")]
    Encryption(usize, usize),
}

impl Refusal {
    /// Whether nothing listens there.
    pub(super) fn is_absence(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    fork::close_in_children(stream);
    stream.set_nodelay(true)
}

fn refusal(error: io::Error) -> Refusal {
    if error.kind() == io::ErrorKind::PermissionDenied { Refusal::Secret } else { error.into() }
}

/// The caller's side. Returns the other's rank too.
pub(super) async fn call(
    mut stream: TcpStream,
    credentials: &Credentials,
) -> Result<(Conversation, usize), Refusal> {
    prepare(&stream)?;
    // Dialling a port that nobody listens on can connect a socket to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(Refusal::Io(io::ErrorKind::ConnectionRefused.into()));
    }
    let pending = noise::call(&mut stream, &key_of(&credentials.secret), PROLOGUE).await?;
    hear_prologue(&mut stream).await?;
    let cipher = pending.finish(&mut stream).await.map_err(refusal)?;
    introduce(stream, cipher, credentials, true).await
}

/// The listener's side.
pub(super) async fn answer(
    mut stream: TcpStream,
    credentials: &Credentials,
) -> Result<(Conversation, usize), Refusal> {
    prepare(&stream)?;
    let heard = hear_prologue(&mut stream).await;
    if matches!(heard, Ok(()) | Err(Refusal::Release)) {
        stream.write_all(PROLOGUE).await?;
    }
    heard?;
    let cipher = noise::answer(&mut stream, &key_of(&credentials.secret), PROLOGUE).await;
    introduce(stream, cipher.map_err(refusal)?, credentials, false).await
}

async fn hear_prologue(stream: &mut TcpStream) -> Result<(), Refusal> {
    let mut bytes = [0; PROLOGUE.len()];
    stream.read_exact(&mut bytes).await?;
    match bytes {
        _ if bytes == *PROLOGUE => Ok(()),
        [program @ .., _] if PROLOGUE.starts_with(&program) => Err(Refusal::Release),
        _ => Err(Refusal::NotRankwire),
    }
}

/// Compares what two ends that share a secret may still differ in.
async fn introduce(
    mut stream: TcpStream,
    mut cipher: Cipher,
    credentials: &Credentials,
    is_caller: bool,
) -> Result<(Conversation, usize), Refusal> {
    let &Credentials { rank, encrypts, ref job, .. } = credentials;
    let ours = Hello { rank, job: job.clone(), encrypts, key: secret::random()? };
    let said = [&PROTOCOL_VERSION.to_le_bytes()[..], &codec::to_bytes(&ours)].concat();
    cipher.send(&mut stream, &said).await?;
    let heard = cipher.receive(&mut stream, LONGEST_HELLO).await?;
    let (version, hello) = heard.split_first_chunk().ok_or(Refusal::NotRankwire)?;
    if u32::from_le_bytes(*version) != PROTOCOL_VERSION {
        return Err(Refusal::Version(u32::from_le_bytes(*version)));
    }
    let theirs: Hello = codec::from_bytes(hello).map_err(|_| Refusal::NotRankwire)?;
    if ![rank, theirs.rank].contains(&OBSERVER) {
        let is_nameless = |hello: &Hello| hello.rank == NEWCOMER && hello.job.is_empty();
        if theirs.job != ours.job && !is_nameless(&theirs) && !is_nameless(&ours) {
            return Err(Refusal::Job(theirs.job, ours.job));
        }
        if theirs.encrypts != encrypts {
            let (with, without) = if encrypts { (rank, theirs.rank) } else { (theirs.rank, rank) };
            return Err(Refusal::Encryption(with, without));
        }
    }
    let key = if is_caller { theirs.key } else { ours.key };
    Ok((Conversation::new(stream, cipher, key), theirs.rank))
}
