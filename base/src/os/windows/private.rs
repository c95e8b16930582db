//! Files that only their user can read.

use std::{
    fs::{self, File},
    io,
    os::windows::{ffi::OsStrExt, io::AsRawHandle},
    path::Path,
    ptr,
};

use windows_sys::Win32::{
    Foundation::{GENERIC_WRITE, LocalFree},
    Security::{
        Authorization::{GetSecurityInfo, SE_FILE_OBJECT},
        *,
    },
    Storage::FileSystem::{
        CREATE_NEW, CreateFileW, FILE_ALL_ACCESS, FILE_ATTRIBUTE_NORMAL, FILE_SHARE_DELETE,
        FILE_SHARE_READ,
    },
    System::Threading::{GetCurrentProcess, OpenProcessToken},
};

use super::{opened, succeeded};

/// How to mend a file that is not [private](is_private).
pub const MAKE_PRIVATE: &str = "Run icacls FILE /inheritance:r /grant:r %USERNAME%:F on it";

const ACCESS_ALLOWED: u8 = 0;

/// Calls `action` with the identifier of this process's user.
fn with_user<T>(action: impl FnOnce(PSID) -> io::Result<T>) -> io::Result<T> {
    // An identifier has at most 68 bytes, and follows its `TOKEN_USER`.
    let (mut token, mut answer) = (ptr::null_mut(), [0u64; 16]);
    // SAFETY: the token is new, and the answer has the room that the call is told of.
    unsafe {
        succeeded(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
        let token = opened(token)?;
        succeeded(GetTokenInformation(
            token.as_raw_handle(),
            TokenUser,
            answer.as_mut_ptr().cast(),
            128,
            &mut 0,
        ))?;
        action((*answer.as_ptr().cast::<TOKEN_USER>()).User.Sid)
    }
}

/// Creates a file that only this user can read, and the folders above it.
pub fn create_private(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let name = Vec::from_iter(path.as_os_str().encode_wide().chain([0]));
    let (mut list, mut descriptor) = ([0u32; 32], SECURITY_DESCRIPTOR::default());
    let (list, descriptor) = (list.as_mut_ptr().cast(), (&raw mut descriptor).cast());
    // SAFETY: the list has room for its one entry, all three outlive the calls, and the handle is new.
    with_user(|user| unsafe {
        succeeded(InitializeAcl(list, 128, ACL_REVISION))?;
        succeeded(AddAccessAllowedAce(list, ACL_REVISION, FILE_ALL_ACCESS, user))?;
        succeeded(InitializeSecurityDescriptor(descriptor, 1))?;
        succeeded(SetSecurityDescriptorDacl(descriptor, 1, list, 0))?;
        // Or it would inherit its folder's entries too.
        succeeded(SetSecurityDescriptorControl(descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED))?;
        let attributes = SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: descriptor,
            bInheritHandle: 0,
        };
        let sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
        opened(CreateFileW(
            name.as_ptr(),
            GENERIC_WRITE,
            sharing,
            &attributes,
            CREATE_NEW,
            FILE_ATTRIBUTE_NORMAL,
            ptr::null_mut(),
        ))
        .map(File::from)
    })
}

/// Whether the file is open to nobody but this user, the system and the administrators.
pub fn is_private(path: &Path) -> io::Result<bool> {
    let (file, mut list, mut descriptor, none) =
        (File::open(path)?, ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the list and its entries lie in the descriptor, which is freed last. An entry's type gives its layout.
    with_user(|user| unsafe {
        match GetSecurityInfo(
            file.as_raw_handle(),
            SE_FILE_OBJECT,
            DACL_SECURITY_INFORMATION,
            none,
            none,
            &mut list,
            ptr::null_mut(),
            &mut descriptor,
        ) {
            0 => {}
            code => return Err(io::Error::from_raw_os_error(code as i32)),
        }
        let is_harmless = |index: u16| {
            let mut entry = ptr::null_mut();
            GetAce(list, index.into(), &mut entry) != 0
                && ((*entry.cast::<ACE_HEADER>()).AceType != ACCESS_ALLOWED || {
                    let holder = (&raw mut (*entry.cast::<ACCESS_ALLOWED_ACE>()).SidStart).cast();
                    EqualSid(holder, user) != 0
                        || [WinLocalSystemSid, WinBuiltinAdministratorsSid]
                            .iter()
                            .any(|&kind| IsWellKnownSid(holder, kind) != 0)
                })
        };
        // A file without a list is open to all.
        let is_private = !list.is_null() && (0..(*list).AceCount).all(is_harmless);
        LocalFree(descriptor);
        Ok(is_private)
    })
}
