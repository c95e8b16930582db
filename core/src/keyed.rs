//! A map for the small-message path, where there are mostly very few keys.

use std::hash::Hash;

use derive_more::{Deref, DerefMut};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

/// Up to this many keys, comparing them all is quicker than hashing one.
const SCANNED: usize = 4;

/// Derefs to its map, and shadows the look-ups with quicker ones.
#[derive(Deref, DerefMut)]
pub(crate) struct Keyed<K, V>(IndexMap<K, V, FxBuildHasher>);

impl<K: Copy + Eq + Hash, V> Keyed<K, V> {
    #[inline(always)]
    fn index_of(&self, key: &K) -> Option<usize> {
        if self.0.len() <= SCANNED {
            self.0.keys().position(|known| known == key)
        } else {
            self.hashed_index_of(key)
        }
    }

    #[inline(never)]
    fn hashed_index_of(&self, key: &K) -> Option<usize> {
        self.0.get_index_of(key)
    }

    #[inline(always)]
    pub fn contains_key(&self, key: &K) -> bool {
        self.index_of(key).is_some()
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        Some(self.0.get_index(self.index_of(key)?)?.1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        Some(self.0.get_index_mut(self.index_of(key)?)?.1)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.swap_remove(key)
    }
}

impl<K, V> Default for Keyed<K, V> {
    fn default() -> Self {
        Self(IndexMap::default())
    }
}
