//! Choosing a pair's transport: the cheapest that both ends allow, and prove that they can use.

use std::{io, sync::Arc};

use super::conversation::Conversation;
use crate::link::{Link, Pair, Setup, Transport};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Dialer,
    Listener,
}

pub(super) struct Chosen {
    pub link: Box<dyn Link>,
    pub transport: &'static str,
    /// The cheaper transports that both ends allow, and why each failed.
    pub rejected: Vec<String>,
}

/// The outer error is the conversation's. The inner one says why no transport works.
pub(super) async fn negotiate(
    mut conversation: Conversation,
    pair: &Pair,
    transports: &[Arc<dyn Transport>],
) -> io::Result<Result<Chosen, String>> {
    let side = if pair.is_dialer { Side::Dialer } else { Side::Listener };
    let ours: Vec<String> = transports.iter().map(|transport| transport.name().into()).collect();
    // The dialer speaks only once it has claimed the pair, so it never abandons a link that is up.
    conversation.say(&ours).await?;
    let theirs: Vec<String> = conversation.hear().await?;
    let (order, filter) = if side == Side::Dialer { (&ours, &theirs) } else { (&theirs, &ours) };

    let mut rejected = Vec::new();
    for name in order.iter().filter(|name| filter.contains(name)) {
        let Some(transport) = transports.iter().find(|transport| transport.name() == name) else {
            continue;
        };
        let mut setup = transport.setup(pair);
        match take_turns(&mut conversation, side, &mut *setup).await? {
            Ok(()) => {
                let link = setup.finish(conversation.into_socket()?)?;
                return Ok(Ok(Chosen { link, transport: transport.name(), rejected }));
            }
            Err(reason) => {
                // A peer's death fails a setup too. Only an answer shows that the transport is at fault.
                conversation.say(&()).await?;
                conversation.hear::<()>().await?;
                rejected.push(format!("{name} failed: {reason}"));
            }
        }
    }
    rejected.push(format!("this rank allows {} and that one {}", ours.join(","), theirs.join(",")));
    Ok(Err(format!(
        "they have no transport in common ({}). Widen RANKWIRE_TRANSPORTS",
        rejected.join("; ")
    )))
}

async fn take_turns(
    conversation: &mut Conversation,
    side: Side,
    setup: &mut dyn Setup,
) -> io::Result<Result<(), String>> {
    let mut last = Ok(Vec::new());
    for turn in 0..setup.turns() {
        let Ok(heard) = last else { break };
        if (turn % 2 == 0) == (side == Side::Dialer) {
            last = setup.turn(turn, heard).await.map_err(|error| error.to_string());
            conversation.say(&last).await?;
        } else {
            last = conversation.hear().await?;
        }
    }
    Ok(last.map(drop))
}
