//! What two ends tell each other beside their rings.

use bytemuck::{Pod, Zeroable};

/// One packet. It may carry files.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    pub id: u64,
    /// Where the memory lies in the file.
    pub offset: u64,
    pub len: u64,
}

impl Note {
    /// Look at the rings.
    pub const BELL: u64 = 0;
    /// A segment or a pool. The id is the token of this attempt to link.
    pub const SETUP: u64 = 1;
    /// A buffer to map.
    pub const SHARE: u64 = 2;
    /// That buffer has been dropped.
    pub const FORGET: u64 = 3;
    /// A window to map for writing.
    pub const EXPOSE: u64 = 4;
    /// That window will not be attached any more.
    pub const WITHDRAW: u64 = 5;

    pub fn new(kind: u64, id: u64) -> Self {
        Self { kind, id, offset: 0, len: 0 }
    }
}
