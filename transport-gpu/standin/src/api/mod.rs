//! The exported functions, with the names and parameters of `cuda.h`.

use std::mem::MaybeUninit;

use crate::status::{Error, Result};

/// Exports each function. Callers keep the promises that `cuda.h` asks of them.
macro_rules! export {
    ($(fn $name:ident $parameters:tt $(also $alias:ident)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> u32 {
            $crate::status::call(stringify!($name), || { $crate::capture::admit(stringify!($name))?; $body })
        }
        $(export! { fn $alias $parameters $body })?
    )*};
}

mod capture;
mod context;
mod copy;
mod device;
mod memory;
mod module;
mod stream;

/// A pointer to a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Error::INVALID_VALUE)?.write(value);
    Ok(())
}
