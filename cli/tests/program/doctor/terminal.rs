//! Running the program on a terminal.

use std::{
    fs::File,
    io::Read,
    os::fd::{AsFd, OwnedFd},
};

use rustix::pty::{self, OpenptFlags};

use crate::harness::Launch;

/// What `launch` prints if its stdout and stderr are a terminal. It must fit in the terminal's buffer.
pub fn on_a_terminal(launch: Launch) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = || -> OwnedFd { pty::ioctl_tiocgptpeer(screen.as_fd(), flags).unwrap() };
    launch.with(|command| command.stdout(terminal()).stderr(terminal()).env("TERM", "xterm")).run();
    let mut shown = Vec::new();
    // A terminal's end is an error.
    let _ = File::from(screen).read_to_end(&mut shown);
    String::from_utf8(shown).unwrap()
}
