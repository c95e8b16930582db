//! Standard input.

use std::io::{self, Read};

use windows_sys::Win32::System::Console::{
    GetConsoleMode, GetStdHandle, STD_INPUT_HANDLE, SetConsoleMode,
};

/// The ranks have a console of their own, so they can never be handed the user's.
pub fn is_in_foreground() -> bool {
    false
}

/// A console's modes, such as echo.
pub struct Modes(u32);

impl Modes {
    pub fn save() -> Option<Self> {
        let mut modes = 0;
        // SAFETY: the call writes only the modes.
        (unsafe { GetConsoleMode(GetStdHandle(STD_INPUT_HANDLE), &mut modes) } != 0)
            .then_some(Self(modes))
    }

    pub fn restore(self) {
        // SAFETY: the calls take no memory.
        unsafe { SetConsoleMode(GetStdHandle(STD_INPUT_HANDLE), self.0) };
    }
}

/// It takes what it looks at.
pub struct Peeker;

impl Peeker {
    pub fn new() -> io::Result<Self> {
        Ok(Self)
    }

    /// `None` at the end of input.
    pub fn peek(&self, buffer: &mut [u8]) -> Option<usize> {
        io::stdin().read(buffer).ok().filter(|&length| length > 0)
    }

    pub fn consume(&self, _: usize) {}
}
