//! Joining a running job: a newcomer waits at one member, its *sponsor*, until the job grows.

use std::{io, time::Duration};

use rankwire_base::{
    clock,
    error::{ErrorKind, Result, error},
    settings::{Settings, parse},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{net::TcpListener, time};

use super::{
    addresses::{self, Listener},
    conversation::{Conversation, Line},
    handshake::{Credentials, Refusal},
    rendezvous::reach,
    request::Request,
};
use crate::engine::{Engine, Newcomer, Welcome};

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// How often a sponsor shows that it is still there.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// A sponsor's first answer.
#[derive(Serialize, Deserialize)]
struct Receipt {
    job: String,
    /// Where to apply if this one dies.
    alternatives: Vec<String>,
}

/// The sponsor's side. It ends when the newcomer has been welcomed, or hangs up.
pub(super) async fn sponsor(
    engine: &Engine,
    job: &str,
    mut conversation: Conversation,
    mut newcomer: Newcomer,
    on_loopback: bool,
) -> io::Result<()> {
    let host = engine.roster().host_of(engine.rank());
    if on_loopback || host.addresses.is_empty() {
        newcomer.host = host.clone();
    }
    let mut welcome = engine.sponsor(newcomer);
    conversation.say(&Receipt { job: job.into(), alternatives: engine.alternatives() }).await?;
    loop {
        tokio::select! {
        biased;
        hung_up = conversation.hear::<()>() => return hung_up,
        welcome = &mut welcome => return conversation.say(&Some(welcome.map_err(io::Error::other)?)).await,
        () = time::sleep(HEARTBEAT) => conversation.say(&None::<Welcome>).await?,
        }
    }
}

/// The newcomer's side. It returns the job's name too.
pub(super) async fn apply(
    settings: &Settings,
    credentials: &Credentials,
    shares_memory: bool,
) -> Result<(Welcome, String, TcpListener)> {
    let mut members = settings.members.clone().unwrap_or_default();
    let (mut state, mut has_met) = ("no member has answered".to_owned(), false);
    let failure = |reason: &str| {
        error(ErrorKind::Join, format!("this newcomer cannot join the job: {reason}"))
    };
    let applying = async {
        let mut absent = 0;
        while absent < members.len() {
            let root = members[0].clone();
            // A new listener each time, so that members who were told of the last find it gone.
            let listener = Listener::open(settings, &root)?;
            let host = addresses::own_host(settings, Some(&root))?;
            let newcomer = Newcomer { host, listener: listener.address()?, shares_memory };
            let waiting = async {
                let mut conversation = reach(&root, credentials).await?;
                conversation.say(&Request::Grow(newcomer, root.is_loopback())).await?;
                let Receipt { job, alternatives } = hear(&mut conversation, settings).await?;
                members.truncate(1);
                members.extend(alternatives.iter().filter_map(|address| parse::root(address).ok()));
                state = format!("it has waited at {root}, and the members have not called `grow`");
                has_met = true;
                loop {
                    if let Some(welcome) = hear(&mut conversation, settings).await? {
                        return Ok((welcome, job));
                    }
                }
            };
            match waiting.await {
                Ok((welcome, job)) => return Ok((welcome, job, listener.into_tokio()?)),
                Err(Refusal::Io(cause)) => {
                    let is_gone = has_met && cause.kind() == io::ErrorKind::ConnectionRefused;
                    absent = if is_gone { absent + 1 } else { 0 };
                    state = format!("the member at {root} has not answered ({cause})");
                }
                // The port of a member that has died may be another program's by now.
                Err(_) if has_met || members.len() > 1 => absent += 1,
                Err(refusal) => return Err(failure(&format!("at {root}, {refusal}"))),
            }
            members.rotate_left(1);
            time::sleep(RETRY_AFTER).await;
        }
        Err(failure("none of the members that it knows of is there any more"))
    };
    let timeout = settings.join_timeout;
    clock::timeout(timeout, applying).await.unwrap_or_else(|_| {
        Err(failure(&format!(
            "after {timeout:?}, {state}. Check RANKWIRE_ROOT, or raise RANKWIRE_JOIN_TIMEOUT"
        )))
    })
}

async fn hear<T: DeserializeOwned>(
    sponsor: &mut Conversation,
    settings: &Settings,
) -> io::Result<T> {
    clock::timeout(settings.peer_timeout + HEARTBEAT, sponsor.hear()).await?
}
