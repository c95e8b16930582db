//! The console's events, under the names and numbers of Linux's signals. The other signals never come.

use std::{
    io,
    os::windows::io::AsRawHandle,
    process::{self, Command, ExitStatus},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::Context,
};

use rankwire_base::os::open_process;
use tokio::signal::windows;
use windows_sys::Win32::{
    Foundation::STATUS_CONTROL_C_EXIT,
    System::{
        Console::*,
        Threading::{PROCESS_TERMINATE, TerminateProcess},
    },
};

use crate::os::Pid;

/// The console is closed.
pub const SIGHUP: i32 = 1;
/// Ctrl-C.
pub const SIGINT: i32 = 2;
/// Ctrl-Break.
pub const SIGQUIT: i32 = 3;
pub const SIGKILL: i32 = 9;
pub const SIGPIPE: i32 = 13;
pub const SIGALRM: i32 = 14;
/// The system shuts down.
pub const SIGTERM: i32 = 15;
pub const SIGCONT: i32 = 18;
pub const SIGSTOP: i32 = 19;
pub const SIGTSTP: i32 = 20;
pub const SIGTTIN: i32 = 21;
pub const SIGURG: i32 = 23;
pub const SIGXFSZ: i32 = 25;
pub const SIGWINCH: i32 = 28;

static HAS_PRESSED: AtomicBool = AtomicBool::new(false);

pub fn names() -> impl Iterator<Item = (i32, &'static str)> {
    [
        (SIGHUP, "SIGHUP"),
        (SIGINT, "SIGINT"),
        (SIGQUIT, "SIGQUIT"),
        (SIGKILL, "SIGKILL"),
        (SIGTERM, "SIGTERM"),
    ]
    .into_iter()
}

pub fn forwarded() -> impl Iterator<Item = i32> {
    std::iter::empty()
}

/// A process that is killed has only a status.
pub fn killer(_: ExitStatus) -> Option<i32> {
    None
}

pub fn block_in_this_thread(_: i32) {}

/// Only a process of the same console gets its events.
pub fn outlive(_: impl IntoIterator<Item = i32>) {}

/// Likewise.
pub fn ignore_in(_: &mut Command, _: Vec<i32>) {}

/// The parent may have had Ctrl-C ignored, which the ranks would inherit in turn.
pub fn reset_inherited() {
    // SAFETY: no handler is involved.
    unsafe { SetConsoleCtrlHandler(None, 0) };
}

/// Sends Ctrl-C to every other process of this console.
pub(super) fn press_ctrl_c() {
    HAS_PRESSED.store(true, SeqCst);
    // SAFETY: the call takes no memory.
    unsafe { GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0) };
}

/// Only killing can be aimed at one process.
pub fn send(process: Pid, signal: i32) {
    if signal == SIGKILL
        && let Ok(process) = open_process(process, PROCESS_TERMINATE)
    {
        // SAFETY: the call takes no memory.
        unsafe { TerminateProcess(process.as_raw_handle(), 128 + SIGKILL as u32) };
    }
}

/// Sends `signal` to this process.
pub fn raise(signal: i32) {
    send(process::id() as Pid, signal);
}

/// Ends this process as Ctrl-C would have.
pub fn die_by(_: i32) {
    process::exit(STATUS_CONTROL_C_EXIT)
}

/// Keeps an event from its default effect, and tells of it.
pub struct Catcher(Box<dyn FnMut(&mut Context<'_>) -> bool>);

impl Catcher {
    /// `None` for one that never comes.
    pub fn of(signal: i32) -> io::Result<Option<Self>> {
        macro_rules! catch {
            ($event:ident) => {{
                let mut events = windows::$event()?;
                Some(Self(Box::new(move |context| events.poll_recv(context).is_ready())))
            }};
        }
        Ok(match signal {
            SIGHUP => catch!(ctrl_close),
            SIGINT => catch!(ctrl_c),
            SIGQUIT => catch!(ctrl_break),
            SIGTERM => catch!(ctrl_shutdown),
            _ => None,
        })
    }

    pub fn has_caught(&mut self, context: &mut Context<'_>) -> bool {
        self.0(context) && !HAS_PRESSED.load(SeqCst)
    }
}
