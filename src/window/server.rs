//! The task on the progress thread that serves a window, whatever the rank's program does.

use std::{collections::BTreeMap, mem, sync::Arc};

use rankwire_base::error::Cause;
use rankwire_core::{
    channel::{Replying, Service},
    group::Group,
};
use rankwire_transport_api::remote::{Exposed, RemoteKey};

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
    keys: BTreeMap<usize, Option<RemoteKey>>,
}

/// Serves `storage` until `group` is closed.
pub(super) fn spawn(group: &Arc<Group>, storage: Arc<dyn Storage>) -> Result<()> {
    let service = Service::serve(group, SERVICE, None)?;
    let mut server = Server { group: group.clone(), service, storage, keys: BTreeMap::new() };
    group.engine().spawn(async move {
        // Most requests have no reply, so one that failed has to fail all that follow it.
        if let Err(reason) = server.run().await {
            server.service.retire(&failure(&server.group, &reason));
        }
        for (&rank, key) in server.keys.iter().filter_map(|(rank, key)| Some((rank, key.as_ref()?)))
        {
            server.group.revoke_key(rank, key).await;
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
        let mut replying = Replying::default();
        loop {
            let receiving = self.service.mailbox.receive_any(Raw::default());
            let (from, message) = match mem::take(&mut replying).until(receiving).await {
                Ok(received) => received,
                Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
                Err(error) => return Err(error.to_string()),
            };
            let (tag, request, payload) = Request::decode(&message)
                .filter(|_| from < self.group.size())
                .ok_or_else(|| format!("rank {from} sent a malformed request"))?;
            let mut reply = tag.to_le_bytes().to_vec();
            self.serve(from, request, payload, &mut reply).await?;
            if !matches!(request, Request::Write { .. }) {
                replying = self.service.reply(from, reply);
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
        let Self { group, storage, keys, .. } = self;
        match request {
            Request::Write { offset, fold } => storage.write(offset, payload, fold).await?,
            Request::Update { offset, update } => {
                reply.resize(TAG + update.element_size(payload), 0);
                storage.update(offset, payload, update, &mut reply[TAG..]).await?;
            }
            Request::Get { offset, len } => {
                reply.resize(TAG + len, 0);
                storage.read(offset, &mut reply[TAG..]).await?;
            }
            Request::Expose => {
                if !keys.contains_key(&from)
                    && let Some(memory) = storage.exposed()
                {
                    keys.insert(from, group.expose(from, Exposed::Window(&memory)).await);
                }
                reply.extend(keys.get(&from).into_iter().flatten().flat_map(RemoteKey::as_bytes));
            }
            Request::Revoke => {
                if let Some(Some(key)) = keys.insert(from, None) {
                    group.revoke_key(from, &key).await;
                }
            }
            Request::Flush => {}
        }
        Ok(())
    }
}
