//! The task on the library's thread that serves a window, whatever the rank's program does.

use std::{collections::BTreeMap, sync::Arc};

use rankwire_core::{channel::Service, error::Cause, frame::Loan, group::Group};

use super::{
    request::{Request, SERVICE, TAG},
    storage::Storage,
};
use crate::{ErrorKind, Result, message::Raw};

struct Server {
    group: Arc<Group>,
    service: Service,
    storage: Arc<dyn Storage>,
    /// What each member was given to reach the window in place.
    loans: BTreeMap<usize, Loan>,
}

/// Serves `storage` until `group` is closed.
pub(super) fn spawn(group: &Arc<Group>, storage: Arc<dyn Storage>) -> Result<()> {
    let service = Service::serve(group, SERVICE)?;
    let mut server = Server { group: group.clone(), service, storage, loans: BTreeMap::new() };
    group.engine().runtime().spawn(async move {
        // Most requests have no reply, so one that failed has to fail all that follow it.
        if let Err(reason) = server.run().await {
            server.service.retire(&failure(&server.group, &reason));
        }
    });
    Ok(())
}

/// Says that this rank's storage failed.
pub(super) fn failure(group: &Group, reason: &str) -> Box<Cause> {
    let who = group.describe(group.rank());
    let message = format!("{who} could not serve its window: {reason}");
    Cause::new(ErrorKind::Transport, group.engine().rank(), message).into()
}

impl Server {
    async fn run(&mut self) -> Result<(), String> {
        let mut reply = Vec::new();
        loop {
            let room = Raw::default();
            let receiving = self.service.mailbox.receive(None, room, |from, bytes| (from, bytes));
            let (from, message) = match receiving.await {
                Ok(received) => received,
                Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
                Err(error) => return Err(error.to_string()),
            };
            let (tag, request, payload) = Request::decode(&message)
                .filter(|_| from < self.group.size())
                .ok_or_else(|| format!("rank {from} sent a malformed request"))?;
            reply.clear();
            reply.extend(tag.to_le_bytes());
            self.serve(from, request, payload, &mut reply).await?;
            if !matches!(request, Request::Put { .. } | Request::Accumulate { .. }) {
                // A rank that has gone needs no reply.
                let _ = self.service.replies.send(from, &reply).await;
            }
        }
    }

    async fn serve(
        &mut self,
        from: usize,
        request: Request,
        payload: &[u8],
        reply: &mut Vec<u8>,
    ) -> Result<(), String> {
        let Self { group, storage, loans, .. } = self;
        match request {
            Request::Put { offset } => storage.write(offset, payload).await?,
            Request::Accumulate { offset, fold } => {
                storage.accumulate(offset, payload, fold).await?;
            }
            Request::Get { offset, len } => {
                reply.resize(TAG + len, 0);
                storage.read(offset, &mut reply[TAG..]).await?;
            }
            Request::Expose => {
                let loan = loans.entry(from).or_insert_with(|| {
                    storage.exposed().map_or(Loan::NONE, |memory| group.expose(from, &memory))
                });
                reply.extend(bytemuck::bytes_of(loan));
            }
            Request::Withdraw => {
                group.withdraw(from, loans.insert(from, Loan::NONE).unwrap_or(Loan::NONE));
            }
            Request::Flush => {}
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.loans.iter().for_each(|(&rank, &loan)| self.group.withdraw(rank, loan));
    }
}
