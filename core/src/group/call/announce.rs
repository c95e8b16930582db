//! Telling a few members that they have something to receive, when they do not know of whom.

use super::Call;
use crate::{attempt::Step, group::Outcome, protocol::Control};

impl Call {
    /// Tells each of these members a length, and ends once their engines have it. They need not have made the call.
    pub async fn announce(&mut self, lens: impl Iterator<Item = (usize, usize)>) -> Outcome {
        let (group, pipes) = (&*self.group, &mut self.pipes);
        let tell = |(member, len)| {
            let index = pipes.index_of(member);
            let mut peer = group.engine.peers.lock(pipes.contact(group, index));
            peer.matching.out.tell(&Control::Announce {
                group: group.id(),
                sequence: pipes.sequence,
                len,
            });
            (member, peer.sync())
        };
        for (member, sync) in Vec::from_iter(lens.map(tell)) {
            let index = pipes.index_of(member);
            let waiting = group.engine.wait(|attempt| {
                let mut peer = group.engine.peers.lock(group.members[member]);
                if peer.connection.gone().is_none() && peer.is_synced(sync, attempt) {
                    Step::Done(Ok(()))
                } else if group.engine.poll_and_dispatch(&mut peer, attempt) {
                    Step::Moved
                } else {
                    pipes.stall(group, index, peer, attempt, |_| false)
                }
            });
            waiting.await?;
        }
        Ok(())
    }

    /// The members that have announced a length. All have, once a later barrier has ended.
    pub fn announced(&self) -> Outcome<Vec<(usize, usize)>> {
        let heard = self.group.communicator.announced(self.pipes.sequence)?.into_iter();
        Ok(heard.filter_map(|(peer, len)| Some((self.group.rank_of(peer)?, len))).collect())
    }
}
