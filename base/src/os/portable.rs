//! What stands in for Linux's own calls, on any other system.

use std::{
    env,
    fs::{File, TryLockError},
    io,
    net::{Ipv4Addr, TcpListener},
};

use socket2::Socket;

use super::{Cores, LocalStream, System, host_name, usable_cores};

/// Callers add the host's addresses, which tell apart two of one name.
pub fn host_identity() -> String {
    format!("{:?}/{}", System::OWN, host_name())
}

/// The cores that this process may use.
pub fn cores() -> Cores {
    Cores { machine: host_identity(), allowed: usable_cores(), quota: None }
}

/// Listens for ranks on loopback, which no firewall asks about. Returns the name by which they find it.
pub fn listen_for_ranks(secret: &str) -> io::Result<(Socket, String)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let name = format!("{}-{secret}", listener.local_addr()?.port());
    Ok((listener.into(), name))
}

/// The system does not tell who has called, so the caller must show that it knows the name.
pub fn vouch_for<S>(_: &S) -> Option<(bool, i32)> {
    None
}

/// Connects to `rankwire run`.
pub fn connect_to_launcher(name: &str) -> io::Result<LocalStream> {
    let port =
        name.split('-').next().unwrap_or_default().parse::<u16>().map_err(io::Error::other)?;
    let stream = LocalStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true).map(|()| stream)
}

/// There is nothing to allow.
pub fn let_launched_processes_read() -> bool {
    false
}

/// Holds `name` until the result is dropped. Fails with `AddrInUse` if a job of this user holds it.
pub fn lock_name(name: &str) -> io::Result<Box<dyn Send + Sync>> {
    // macOS and Windows give each user a temporary directory.
    let path = env::temp_dir().join(name);
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Box::new(file)),
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::AddrInUse.into()),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// POSIX has no way to read another process's memory, and macOS allows it only to debuggers.
#[cfg(unix)]
pub fn read_memory(_: i32, _: u64, _: &mut [u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
