//! What a peer needs to reach memory in place.

use std::io;

use bytemuck::Pod;

/// Lets a peer reach memory. Only the transport that made it knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    len: u8,
    bytes: [u8; Self::LONGEST],
}

impl RemoteKey {
    /// The most bytes that a key has.
    pub const LONGEST: usize = 120;

    /// A key that holds `contents`.
    pub fn new<T: Pod>(contents: T) -> Self {
        const { assert!(0 < size_of::<T>() && size_of::<T>() < Self::LONGEST) };
        Self::from_bytes(bytemuck::bytes_of(&contents)).expect("the length was checked")
    }

    /// Likewise, for memory [on a device](Self::is_of_device).
    pub fn of_device<T: Pod>(contents: T) -> Self {
        const { assert!(size_of::<T>() == Self::LONGEST) };
        Self::from_bytes(bytemuck::bytes_of(&contents)).expect("the length was checked")
    }

    /// Whether it is for a NIC to [read](crate::remote::RemoteMemory::get_to_device) a device by. Such keys, and no others,
    /// are one word shorter than the longest.
    pub fn is_for_nic(&self) -> bool {
        usize::from(self.len) == Self::LONGEST - 8
    }

    /// What it holds. A key of another length is not for the caller, and is an error.
    pub fn contents<T: Pod>(&self) -> io::Result<T> {
        bytemuck::try_pod_read_unaligned(self.as_bytes()).map_err(|_| {
            io::Error::new(io::ErrorKind::Unsupported, "the key is for another kind of memory")
        })
    }

    /// Whether it is for a [workspace](crate::device::Workspace::open) to open, and not for a link.
    /// Such keys, and no others, have the greatest length.
    pub fn is_of_device(&self) -> bool {
        usize::from(self.len) == Self::LONGEST
    }

    /// The key as it travels.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// The key that has travelled. No bytes stand for no key.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut key = Self { len: bytes.len() as u8, bytes: [0; Self::LONGEST] };
        key.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        (!bytes.is_empty()).then_some(key)
    }
}
