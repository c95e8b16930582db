//! The system calls that libibverbs and libfabric do not make for us.

use std::{ffi::CStr, io, os::fd::AsFd, ptr};

use memmap2::{Advice, MmapMut, MmapRaw};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities},
};

/// The locked-memory limit in bytes.
pub fn limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// The locked-memory limit in bytes, once it is as high as the process may raise it.
pub fn raise_limit() -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    if raised.is_ok() { maximum } else { current }
}

/// Whether the process has `CAP_IPC_LOCK`, to which the limit does not apply.
pub fn is_exempt() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}

pub fn set_nonblocking(file: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(file, true)?)
}

/// Zeroed pages that a forked child does not get. An older kernel would otherwise move this
/// process to a copy, which the device does not see.
///
/// They are unmapped through the C library, whose call libfabric intercepts in order to forget what it has registered.
pub fn map_pages(len: usize) -> io::Result<MmapRaw> {
    let pages = MmapMut::map_anon(len)?;
    pages.advise(Advice::DontFork)?;
    Ok(pages.into())
}

/// Loads a library for good, so that [`symbol`] finds what it has.
pub fn load(name: &CStr) -> Result<(), String> {
    // SAFETY: the name ends in NUL, and so does the loader's text. Zeroes are a valid action, and each is put back as it was.
    unsafe {
        // PSM, which many builds of libfabric link with, takes these over as it is loaded.
        let actions =
            [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT]
                .map(|signal| {
                    let mut action = std::mem::zeroed();
                    libc::sigaction(signal, ptr::null(), &mut action);
                    (signal, action)
                });
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        for (signal, action) in actions {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
        if library.is_null() {
            return Err(format!(
                "{} cannot be loaded ({})",
                name.to_string_lossy(),
                CStr::from_ptr(libc::dlerror()).to_string_lossy()
            ));
        }
    }
    Ok(())
}

/// A function as a program that was linked with its library would get it, in that `version` or else the latest.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub unsafe fn symbol<F: Copy>(name: &CStr, version: Option<&CStr>) -> Result<F, String> {
    // SAFETY: the names end in NUL, and the caller vouches for the type.
    unsafe {
        let address = match version {
            #[cfg(target_env = "gnu")]
            Some(version) => libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr()),
            #[cfg(not(target_env = "gnu"))]
            Some(_) => ptr::null_mut(),
            None => libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()),
        };
        (!address.is_null())
            .then(|| std::mem::transmute_copy(&address))
            .ok_or_else(|| format!("it lacks {}", name.to_string_lossy()))
    }
}
