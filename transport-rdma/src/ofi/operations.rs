//! What an endpoint has under way, and the context of each operation.

use std::{io, sync::Arc};

use slab::Slab;

use super::{domain::COMPLETIONS, slots::Slot};
use crate::{bell::Bell, nic::Hold, pages::Pages};

/// The size of `fi_context2`, which is the provider's until the operation completes.
const CONTEXT: usize = 64;

/// Those of a stream have its tag.
pub enum Operation {
    Receive(Slot),
    Send {
        tag: u64,
        slot: Slot,
    },
    /// A part of the work with that `number`.
    Transfer {
        tag: u64,
        number: u64,
        _hold: Option<Arc<dyn Hold>>,
        bell: Arc<Bell>,
    },
}

pub struct Operations {
    contexts: Pages,
    table: Slab<Operation>,
}

impl Operations {
    pub fn new() -> io::Result<Self> {
        Ok(Self { contexts: Pages::new(COMPLETIONS * CONTEXT)?, table: Slab::new() })
    }

    /// Has `post` try an operation with a context of its own, and keeps it if it was taken.
    #[inline]
    pub fn start(
        &mut self,
        operation: Operation,
        post: impl FnOnce(usize) -> io::Result<bool>,
    ) -> io::Result<bool> {
        let index = self.table.vacant_key();
        let is_taken =
            index < COMPLETIONS && post(self.contexts.address(index * CONTEXT, CONTEXT) as usize)?;
        if is_taken {
            self.table.insert(operation);
        }
        Ok(is_taken)
    }

    /// The operation that has completed. The failure of an injected message has no context of ours.
    #[inline]
    pub fn end(&mut self, context: usize) -> Option<Operation> {
        let index = context.checked_sub(self.contexts.address(0, 0) as usize)? / CONTEXT;
        self.table.try_remove(index)
    }
}
