//! What the passes have learnt so far, and where the next one should go.

use std::any::TypeId;
use std::collections::HashMap;

use serde::de::Error as _;
use serde::de::value::Error;

use crate::codec::schema::{Kind, Node, NodeId, Schema};

/// Why the tracer ended a pass. It is kept here because a type may swallow or replace the error.
pub(super) enum Stop {
    Retry,
    Opaque,
    Unsupported(String),
}

/// The place of a child in its parent.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub parent: NodeId,
    pub index: usize,
}

/// What makes two nodes the same one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// `None` for a leaf, which is the same whoever reads it.
    pub visitor: Option<TypeId>,
    pub kind: Kind,
    pub names: &'static [&'static str],
    /// At most this many children.
    pub slots: usize,
}

pub(super) struct Draft {
    key: Key,
    first_seen: Option<Slot>,
    pub children: Vec<Option<NodeId>>,
    pub variants: Variants,
}

/// The search through an enum.
#[derive(Default)]
pub(super) struct Variants {
    /// Whether it accepts an index past its last name, once that has been tried.
    pub has_catch_all: Option<bool>,
    /// The first variant that yielded a value. It cannot lead back here, or it would not be first.
    pub finite: Option<usize>,
    pub attempts: usize,
    /// Whether the current pass is inside an attempt to find that variant.
    pub searching: bool,
}

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Draft>,
    ids: HashMap<Key, NodeId>,
    pub discoveries: usize,
    pub stop: Option<Stop>,
}

impl Graph {
    /// Records the node found in `slot`, or at the root.
    pub(super) fn enter(&mut self, slot: Option<Slot>, key: Key) -> Result<NodeId, Error> {
        let id = *self.ids.entry(key).or_insert_with(|| {
            let children = vec![None; key.slots];
            self.nodes.push(Draft {
                key,
                first_seen: slot,
                children,
                variants: Variants::default(),
            });
            self.nodes.len() - 1
        });
        let consistent = match slot.map(|slot| self.nodes[slot.parent].children.get_mut(slot.index))
        {
            None => id == Schema::ROOT,
            Some(None) => false,
            Some(Some(child)) => {
                self.discoveries += usize::from(child.is_none());
                *child.get_or_insert(id) == id
            }
        };
        if consistent { Ok(id) } else { Err(self.stop(Stop::Opaque)) }
    }

    /// Ends the pass. The first reason stands.
    pub(super) fn stop(&mut self, reason: Stop) -> Error {
        self.stop.get_or_insert(reason);
        Error::custom("the tracer ended this pass")
    }

    /// The child to take at each node from the root, or `None` once everything is known.
    pub(super) fn route_to_unknown(&self) -> Option<Vec<usize>> {
        if self.nodes.is_empty() {
            return Some(Vec::new());
        }
        let unknown = self.nodes.iter().enumerate().find_map(|(parent, node)| {
            Some(Slot { parent, index: node.children.iter().position(Option::is_none)? })
        })?;
        let upwards =
            std::iter::successors(Some(unknown), |slot| self.nodes[slot.parent].first_seen);
        let mut route: Vec<_> = upwards.map(|slot| slot.index).collect();
        route.reverse();
        Some(route)
    }

    pub(super) fn into_schema(self) -> Schema {
        let finish = |Draft { key, children, variants, .. }| Node {
            kind: key.kind,
            names: key.names,
            // A catch-all variant answers for the surplus indices that would reveal aliases.
            names_line_up: children.len() == key.names.len()
                && variants.has_catch_all != Some(true),
            children: children.into_iter().flatten().collect(),
        };
        Schema { nodes: self.nodes.into_iter().map(finish).collect() }
    }
}
