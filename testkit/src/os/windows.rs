//! Windows.

use std::{
    os::windows::io::{AsRawHandle, RawHandle},
    process::ExitStatus,
    time::Duration,
};

use rankwire_base::os::open_process;
use windows_sys::Win32::{
    Foundation::FILETIME,
    System::{ProcessStatus::*, Threading::*},
};

pub const SIGKILL: i32 = 9;
pub const SIGCONT: i32 = 18;
pub const SIGSTOP: i32 = 19;

#[link(name = "ntdll")]
unsafe extern "system" {
    fn NtSuspendProcess(process: RawHandle) -> i32;
    fn NtResumeProcess(process: RawHandle) -> i32;
}

/// Does what that signal does elsewhere.
pub fn signal(process: u32, signal: i32) {
    let process = open_process(process as i32, PROCESS_TERMINATE | PROCESS_SUSPEND_RESUME).unwrap();
    // SAFETY: the calls take no memory.
    assert!(unsafe {
        match signal {
            SIGSTOP => NtSuspendProcess(process.as_raw_handle()) == 0,
            SIGCONT => NtResumeProcess(process.as_raw_handle()) == 0,
            _ => TerminateProcess(process.as_raw_handle(), 128 + signal as u32) != 0,
        }
    });
}

pub(crate) fn killer(status: ExitStatus) -> Option<i32> {
    (status.code() == Some(128 + SIGKILL)).then_some(SIGKILL)
}

/// What Linux calls `VmRSS:` or `VmHWM:`, in bytes.
pub fn memory_status(field: &str) -> usize {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the call keeps within the size that it is told.
    let status = unsafe {
        K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size_of_val(&counters) as u32)
    };
    assert_ne!(status, 0);
    if field == "VmHWM:" { counters.PeakWorkingSetSize } else { counters.WorkingSetSize }
}

pub fn processor_time() -> Duration {
    let [mut start, mut end, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the call writes only these four.
    let status = unsafe {
        GetProcessTimes(GetCurrentProcess(), &mut start, &mut end, &mut kernel, &mut user)
    };
    assert_ne!(status, 0);
    [kernel, user]
        .iter()
        .map(|time| {
            Duration::from_nanos(
                100 * (u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)),
            )
        })
        .sum()
}

/// Lets every user read a file.
pub fn open_to_all(file: &std::path::Path) {
    use windows_sys::Win32::Security::{
        Authorization::ConvertStringSecurityDescriptorToSecurityDescriptorW,
        DACL_SECURITY_INFORMATION, SetFileSecurityW,
    };
    let (name, mut descriptor) =
        (Vec::from_iter(file.to_str().unwrap().encode_utf16().chain([0])), std::ptr::null_mut());
    // SAFETY: both texts end in NUL, and the descriptor is never freed.
    unsafe {
        assert_ne!(
            ConvertStringSecurityDescriptorToSecurityDescriptorW(
                windows_sys::w!("D:(A;;FA;;;WD)"),
                1,
                &mut descriptor,
                std::ptr::null_mut()
            ),
            0
        );
        assert_ne!(SetFileSecurityW(name.as_ptr(), DACL_SECURITY_INFORMATION, descriptor), 0);
    }
}

/// Keeps this process to the first `count` cores that it may use.
pub fn keep_to_cores(count: usize) {
    let mask = rankwire_base::os::cores()
        .allowed
        .iter()
        .take(count)
        .fold(0, |mask, core| mask | 1 << core);
    // SAFETY: the call takes no memory.
    assert_ne!(unsafe { SetProcessAffinityMask(GetCurrentProcess(), mask) }, 0);
}
