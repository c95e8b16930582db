//! `RANKWIRE_ALGORITHM`: an algorithm for collectives, and paths for copies, in place of the usual choice.

use serde::{Deserialize, Serialize};
use strum::{EnumString, VariantArray, VariantNames};

/// A way to run a collective.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "lowercase")]
pub enum Algorithm {
    /// The payload piggybacks on the preflight's recursive doubling.
    Doubling,
    /// An allreduce that repeats that for each segment.
    Segmented,
    /// Each rank reads its parts from the others' memory. It gives the same bits as `Pairwise`,
    /// which takes over if the memory cannot be read.
    Direct,
    /// Each rank sends each other its part, in chunks.
    Pairwise,
    /// Chunks flow round a ring.
    Ring,
    /// An allreduce in logarithmically many rounds, each with half as much as the last, and back.
    Halving,
    /// Chunks flow down a binary tree, or a chain.
    Tree,
    /// Each block of an all-to-all takes logarithmically many hops.
    Bruck,
    /// Each host's ranks reduce and spread among themselves, and only that crosses the network.
    Hierarchical,
    /// Device buffers pass through host memory, where one of the others runs.
    Staged,
}

impl Algorithm {
    /// Every one.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// Its name in the setting.
    pub fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }
}

/// What the setting forces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forced {
    /// Taken by every collective that has it.
    pub algorithm: Option<Algorithm>,
    /// Whether bulk copies use the processor's string instruction, or else its vectors.
    pub string_copy: Option<bool>,
    /// Whether a long message on one host is copied twice, or else read in place.
    pub two_copies: Option<bool>,
}

pub(super) fn parse(text: &str) -> Result<Forced, String> {
    let mut forced = Forced::default();
    for word in
        text.to_ascii_lowercase().replace('_', "-").split([',', ' ']).filter(|it| !it.is_empty())
    {
        let is_first = match (word, word.parse()) {
            (_, Ok(algorithm)) => forced.algorithm.replace(algorithm).is_none(),
            ("string-copy" | "vector-copy", _) => {
                forced.string_copy.replace(word == "string-copy").is_none()
            }
            ("one-copy" | "two-copies", _) => {
                forced.two_copies.replace(word == "two-copies").is_none()
            }
            ("auto", _) => true,
            _ => false,
        };
        if !is_first {
            let names = <Algorithm as VariantNames>::VARIANTS.join(", ");
            return Err(format!(
                "name at most one of {names}; one of string-copy and vector-copy; and one of one-copy and two-copies"
            ));
        }
    }
    Ok(forced)
}
