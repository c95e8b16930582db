//! This host's network devices. `/sys` is not asked, since it may show another namespace's.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io, mem};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::os::Device;

const ETHTOOL_GSET: u32 = 1;

/// The kernel's `struct ethtool_cmd`.
#[derive(Default)]
#[repr(C)]
struct LinkSettings {
    command: u32,
    modes: [u32; 2],
    speed_low: u16,
    between: [u16; 7],
    speed_high: u16,
    rest: [u16; 7],
}

/// Those without an address too.
pub fn all() -> io::Result<Vec<Device>> {
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let table = fs::read("/proc/self/net/dev")?;
    let lines = table.split(|&byte| byte == b'\n').skip(2);
    let names = lines.filter_map(|line| line.trim_ascii().split(|&byte| byte == b':').next());
    Ok(names.filter(|name| !name.is_empty()).map(|name| describe(&socket, name)).collect())
}

fn describe(socket: &OwnedFd, name: &[u8]) -> Device {
    let mut link = LinkSettings { command: ETHTOOL_GSET, ..Default::default() };
    let mut ask = |question| {
        // SAFETY: zeroes are a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        for (slot, &byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name) {
            *slot = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_data = (&raw mut link).cast();
        // SAFETY: the three questions below write only to `request`, or to `link`, which fits.
        let status = unsafe { libc::ioctl(socket.as_raw_fd(), question as _, &raw mut request) };
        (status == 0).then_some(request.ifr_ifru)
    };
    // SAFETY: that is the field which this question fills.
    let flags = ask(libc::SIOCGIFFLAGS).map_or(0, |answer| unsafe { answer.ifru_flags }) as i32;
    // SAFETY: likewise.
    let mtu = ask(libc::SIOCGIFMTU).map(|answer| unsafe { answer.ifru_mtu } as u32);
    let speed = ask(libc::SIOCETHTOOL)
        .map(|_| u32::from(link.speed_high) << 16 | u32::from(link.speed_low));
    Device {
        name: String::from_utf8_lossy(name).into_owned(),
        is_enabled: flags & libc::IFF_UP != 0,
        has_carrier: flags & libc::IFF_RUNNING != 0,
        mtu,
        // Drivers have three ways to say that they do not know.
        megabits: speed.filter(|speed| ![0, 0xffff, u32::MAX].contains(speed)),
    }
}
