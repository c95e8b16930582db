//! Copies and fills. They block only where "API synchronization behavior" in CUDA's manual says so.

use crate::{
    driver::{Driver, Handle, LEGACY_STREAM, driver, wait},
    status::{Result, violation},
    work::{Location, Work},
};

/// An address, and what the call says that it is.
#[derive(Clone, Copy)]
enum End {
    Host(u64),
    Device(u64),
    Either(u64),
    InContext(u64, Handle),
}
use End::{Device, Either, Host, InContext};

impl End {
    fn address(self) -> u64 {
        let (Host(address) | Device(address) | Either(address) | InContext(address, _)) = self;
        address
    }

    fn resolve(self, driver: &Driver, length: usize) -> Location {
        let place = Location::resolve(&driver.memory, self.address(), length);
        match (self, &place) {
            (Host(address), _) if !place.is_host_accessible() => {
                violation!("{address:#x} is given as host memory, but is on a device")
            }
            (Device(address) | InContext(address, _), Location::Pageable(_)) => {
                violation!("{address:#x} is given as device memory, but is in no live allocation")
            }
            (InContext(_, context), _) => _ = driver.context(context),
            _ => {}
        }
        place
    }
}

/// Without a stream, this is the synchronous form.
fn copy(to: End, from: End, length: usize, stream: Option<Handle>) -> Result {
    let mut driver = driver()?;
    let handle = stream.unwrap_or(LEGACY_STREAM);
    // cudarc queues a peer copy on the target's stream while the source's context is current.
    let current = driver.current();
    let is_peer_copy = matches!(to, InContext(..));
    let queue =
        if is_peer_copy { driver.stream_in(current, handle) } else { driver.stream(handle) };
    if length == 0 {
        return Ok(());
    }
    let (target, mut source) = (to.resolve(&driver, length), from.resolve(&driver, length));
    if to.address().abs_diff(from.address()) < length as u64 {
        violation!("the two ends of a copy of {length} bytes to {:#x} overlap", to.address());
    }
    let blocks = match (&target, &source) {
        _ if !target.is_on_device() && !source.is_on_device() => true,
        (Location::Pageable(_), _) => true,
        (_, Location::Pageable(_)) => stream.is_none() && target.is_host_accessible(),
        _ => stream.is_none() && (target.is_host_accessible() || source.is_host_accessible()),
    };
    if let (Location::Pageable(address), false) = (&source, blocks) {
        // SAFETY: the caller's memory has this length.
        let bytes = unsafe { std::slice::from_raw_parts(*address as *const u8, length) };
        source = Location::Staged(bytes.to_vec());
    }
    let mark = driver.queues.push(queue, Work::Copy { to: target, from: source, length }, None);
    if blocks { wait(driver, mark) } else { Ok(()) }
}

fn fill(address: u64, byte: u8, length: usize, stream: Option<Handle>) -> Result {
    let mut driver = driver()?;
    let queue = driver.stream(stream.unwrap_or(LEGACY_STREAM));
    if length == 0 {
        return Ok(());
    }
    let to = Device(address).resolve(&driver, length);
    let blocks = stream.is_none() && to.is_host_accessible();
    let mark = driver.queues.push(queue, Work::Fill { to, byte, length }, None);
    if blocks { wait(driver, mark) } else { Ok(()) }
}

export! {
    fn cuMemcpy(to: u64, from: u64, length: usize) {
        copy(Either(to), Either(from), length, None)
    }

    fn cuMemcpyAsync(to: u64, from: u64, length: usize, stream: Handle) {
        copy(Either(to), Either(from), length, Some(stream))
    }

    fn cuMemcpyHtoD_v2(to: u64, from: u64, length: usize) {
        copy(Device(to), Host(from), length, None)
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, length: usize, stream: Handle) {
        copy(Device(to), Host(from), length, Some(stream))
    }

    fn cuMemcpyDtoH_v2(to: u64, from: u64, length: usize) {
        copy(Host(to), Device(from), length, None)
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, length: usize, stream: Handle) {
        copy(Host(to), Device(from), length, Some(stream))
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, length: usize) {
        copy(Device(to), Device(from), length, None)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, length: usize, stream: Handle) {
        copy(Device(to), Device(from), length, Some(stream))
    }

    fn cuMemcpyPeer(to: u64, to_context: Handle, from: u64, from_context: Handle, length: usize) {
        copy(InContext(to, to_context), InContext(from, from_context), length, None)
    }

    fn cuMemcpyPeerAsync(
        to: u64, to_context: Handle, from: u64, from_context: Handle, length: usize, stream: Handle
    ) {
        copy(InContext(to, to_context), InContext(from, from_context), length, Some(stream))
    }

    fn cuMemsetD8_v2(address: u64, byte: u8, length: usize) {
        fill(address, byte, length, None)
    }

    fn cuMemsetD8Async(address: u64, byte: u8, length: usize, stream: Handle) {
        fill(address, byte, length, Some(stream))
    }
}
