//! A hash of a type's structure that is the same in every build.

use std::collections::HashMap;
use std::hash::Hash;

use super::schema::Schema;

/// 64-bit FNV-1a. The standard library's hashers may change between releases.
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    /// Fingerprints of different domains are unrelated.
    pub(super) fn new(domain: &str) -> Self {
        Self(0xcbf2_9ce4_8422_2325).text(domain)
    }

    pub(super) fn number(self, number: usize) -> Self {
        self.bytes(&(number as u64).to_le_bytes())
    }

    pub(super) fn text(self, text: &str) -> Self {
        self.number(text.len()).bytes(text.as_bytes())
    }

    pub(super) fn finish(self) -> u64 {
        self.0
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(bytes.iter().fold(self.0, mix))
    }
}

/// Hashes each class of alike nodes once, in breadth-first order, so that it makes no difference
/// whether a program uses one type twice or two types of the same structure.
pub(super) fn of_schema(schema: &Schema) -> u64 {
    let classes = classes(schema);
    let mut order = vec![Schema::ROOT];
    let mut positions = HashMap::from([(classes[Schema::ROOT], 0)]);
    let mut hash = Fingerprint::new("structure");
    let mut next = 0;
    while let Some(&id) = order.get(next) {
        next += 1;
        let node = &schema.nodes[id];
        hash = hash.text(node.kind.name()).number(node.names.len()).number(node.children.len());
        hash = node.names.iter().fold(hash, |hash, name| hash.text(name));
        for &child in &node.children {
            hash = hash.number(*positions.entry(classes[child]).or_insert_with(|| {
                order.push(child);
                order.len() - 1
            }));
        }
    }
    hash.finish()
}

/// Gives two nodes the same number if they are alike at every depth, by refining a partition.
fn classes(schema: &Schema) -> Vec<usize> {
    let mut classes = number(schema.nodes.iter().map(|node| (node.kind, node.names)));
    loop {
        let refined = number(schema.nodes.iter().zip(&classes).map(|(node, class)| {
            (class, node.children.iter().map(|&child| classes[child]).collect::<Vec<_>>())
        }));
        if refined == classes {
            return classes;
        }
        classes = refined;
    }
}

/// Numbers the distinct keys in order of first appearance.
fn number<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    keys.map(|key| {
        let fresh = numbers.len();
        *numbers.entry(key).or_insert(fresh)
    })
    .collect()
}
