//! Owning what libibverbs has made.

use std::{ffi::c_int, io};

use super::failed;

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// One of the library's objects, until it is dropped.
pub struct Handle<T>(*mut T, Destroy<T>);

// SAFETY: libibverbs is thread safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The result of a call that gives null and sets `errno`.
    ///
    /// # Safety
    /// `destroy` is the call that ends `object`. The result is dropped before what it was made on.
    pub unsafe fn new(call: &str, object: *mut T, destroy: Destroy<T>) -> io::Result<Self> {
        if object.is_null() {
            return Err(failed(call, io::Error::last_os_error()));
        }
        Ok(Self(object, destroy))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is valid, and all that was made on it is gone.
        unsafe { (self.1)(self.0) };
    }
}
