//! Windows.

mod private;

use std::{
    io,
    net::SocketAddr,
    os::windows::io::{AsRawHandle, AsRawSocket, FromRawHandle, OwnedHandle},
    ptr,
    sync::Once,
};

use socket2::{SockRef, Socket};
use windows_sys::Win32::{
    Foundation::{HANDLE, INVALID_HANDLE_VALUE},
    Media::timeBeginPeriod,
    Networking::WinSock::{WSAEMFILE, WSAIoctl},
    System::{
        Diagnostics::Debug::ReadProcessMemory,
        SystemInformation::{ComputerNameDnsHostname, GetComputerNameExW},
        Threading::*,
    },
};

pub use self::private::{MAKE_PRIVATE, create_private, is_private};
use super::LocalStream;

pub use std::os::windows::io::AsSocket;

/// The file name of NVIDIA's driver.
pub const CUDA_DRIVER: &[&str] = &["nvcuda.dll"];

#[link(name = "ntdll")]
unsafe extern "system" {
    safe fn RtlDllShutdownInProgress() -> u8;
}

/// The result of a call that returns zero if it fails.
pub fn succeeded(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The result of a call that opens a handle.
///
/// # Safety
/// The call has just returned it, and nothing else closes it.
pub unsafe fn opened(handle: HANDLE) -> io::Result<OwnedHandle> {
    succeeded((!handle.is_null() && handle != INVALID_HANDLE_VALUE).into())?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Opens the process with this id, for what `access` names.
pub fn open_process(id: i32, access: u32) -> io::Result<OwnedHandle> {
    // SAFETY: the call takes no memory, and the handle is new.
    unsafe { opened(OpenProcess(access, 0, id as u32)) }
}

/// This host's name, for messages.
pub fn host_name() -> String {
    let (mut name, mut len) = ([0; 256], 256);
    // SAFETY: the name has room for that length.
    let status =
        unsafe { GetComputerNameExW(ComputerNameDnsHostname, name.as_mut_ptr(), &mut len) };
    String::from_utf16_lossy(&name[..if status == 0 { 0 } else { len as usize }])
}

pub(super) fn usable_cores() -> Vec<u16> {
    let (mut own, mut all) = (0, 0);
    // SAFETY: the calls write only these two.
    let count = unsafe {
        GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut all);
        GetActiveProcessorCount(ALL_PROCESSOR_GROUPS).max(1) as u16
    };
    // A mask covers only one group of 64.
    if own == 0 || own == all {
        (0..count).collect()
    } else {
        (0..64).filter(|core| own >> core & 1 == 1).collect()
    }
}

/// A process may have millions of handles.
pub fn allow_descriptors(_: u64) -> u64 {
    1 << 24
}

/// Whether `error` says that the process has no socket left.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(WSAEMFILE)
}

/// Lingering connections block no port here, and `SO_REUSEADDR` would take a port from its listener.
pub fn reuse_address(_: &Socket) -> io::Result<()> {
    Ok(())
}

/// Has a call within the host fail as soon as it is refused. Windows would repeat it for two seconds.
pub fn prepare_to_call(socket: &impl AsSocket, address: SocketAddr) {
    const SIO_TCP_INITIAL_RTO: u32 = 0x9800_0011;
    // The round-trip time is left unspecified, and the next byte asks for no retransmissions.
    let parameters = [0xff, 0xff, 0xfe, 0u8];
    if address.ip().to_canonical().is_loopback() {
        let (socket, input) =
            (socket.as_socket().as_raw_socket() as usize, parameters.as_ptr().cast());
        // SAFETY: the call reads the four bytes, and writes only the count.
        unsafe {
            WSAIoctl(
                socket,
                SIO_TCP_INITIAL_RTO,
                input,
                4,
                ptr::null_mut(),
                0,
                &mut 0,
                ptr::null_mut(),
                None,
            )
        };
    }
}

/// Has this process's timers tick every millisecond, and not every 15.
pub fn sharpen_timers() {
    static ONCE: Once = Once::new();
    // SAFETY: the call takes no memory.
    ONCE.call_once(|| _ = unsafe { timeBeginPeriod(1) });
}

/// Writes to a socket that does not block. A reader that has no room misses it.
pub fn tell(stream: &impl AsSocket, bytes: impl AsRef<[u8]>) {
    let _ = SockRef::from(stream).send(bytes.as_ref());
}

/// No launcher hands a socket down by its number here.
pub fn adopt_inherited_socket(_: i32) -> Option<LocalStream> {
    None
}

/// Ends the process at once, without the exit handlers that would wait for peers.
pub fn end_process() -> ! {
    // SAFETY: the call takes no memory.
    unsafe { TerminateProcess(GetCurrentProcess(), 1) };
    std::process::abort()
}

/// Whether an exit handler can count on the other threads.
pub fn threads_still_run() -> bool {
    RtlDllShutdownInProgress() == 0
}

/// Nothing forks.
pub fn at_fork(_: extern "C" fn(), _: extern "C" fn(), _: extern "C" fn()) {}

/// Only a fork would need this.
pub fn socket_number(_: &impl AsSocket) -> i32 {
    -1
}

/// Likewise.
pub fn socket_inode(_: i32) -> Option<u64> {
    None
}

/// Likewise.
pub fn disconnect(_: i32) {}

/// Starts a thread.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// Fills `destination` from `address` in `process`, with one copy by the kernel.
pub fn read_memory(process: i32, address: u64, destination: &mut [u8]) -> io::Result<()> {
    let (process, remote) =
        (open_process(process, PROCESS_VM_READ)?, ptr::without_provenance(address as usize));
    // SAFETY: the kernel writes only to `destination`, and checks the remote range itself.
    succeeded(unsafe {
        ReadProcessMemory(
            process.as_raw_handle(),
            remote,
            destination.as_mut_ptr().cast(),
            destination.len(),
            ptr::null_mut(),
        )
    })
}
