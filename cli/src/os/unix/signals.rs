//! Signal dispositions and masks. A signal is its number here, since real-time ones have no name.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::task::Context;
use std::{io, mem, ptr};

use libc::{
    SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGIO, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP, SIGUSR1, SIGUSR2,
    SIGVTALRM, SIGXCPU,
};
use tokio::signal::unix::{self, SignalKind};

use crate::os::{self, Pid};

pub use libc::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP,
    SIGTTIN, SIGURG, SIGWINCH, SIGXFSZ,
};

/// Whether `signal` is ignored, as `nohup` arranges for SIGHUP.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn change_mask(how: i32, signal: Option<i32>) {
    // SAFETY: the set is initialised before it is read, and outlives the calls.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut set);
        signal.map(|signal| libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}

/// Blocks `signal` for the calling thread.
pub fn block_in_this_thread(signal: i32) {
    change_mask(libc::SIG_BLOCK, Some(signal));
}

fn restore_default(signal: i32) {
    // SAFETY: no handler is involved.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Undoes what this process's parent has blocked or ignored, which the ranks would inherit in turn.
///
/// SIGHUP and SIGTSTP stay ignored: that is how `nohup`, and a shell with no job control, ask for it.
/// So do SIGINT and SIGQUIT under `nohup`, where a script's `&` has shut out the keyboard.
pub fn reset_inherited() {
    let mut kept = vec![SIGHUP, SIGTSTP, SIGPIPE];
    if is_ignored(SIGHUP) {
        kept.extend([SIGINT, SIGQUIT]);
    }
    let others = (1..os::real_time_signals().end).filter(|signal| !kept.contains(signal));
    others.filter(|&signal| is_ignored(signal)).for_each(restore_default);
    change_mask(libc::SIG_SETMASK, None);
}

/// Has `signals` do nothing to this process. Unlike ignoring them, that does not pass to children.
pub fn outlive(signals: impl IntoIterator<Item = i32>) {
    extern "C" fn do_nothing(_: i32) {}
    for signal in signals.into_iter().filter(|&signal| !is_ignored(signal)) {
        // SAFETY: the handler touches nothing.
        unsafe { libc::signal(signal, do_nothing as *const () as libc::sighandler_t) };
    }
}

/// Starts the child with `signals` ignored.
pub fn ignore_in(command: &mut Command, signals: Vec<i32>) {
    // SAFETY: the hook makes only system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            signals.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_IGN));
            Ok(())
        })
    };
}

/// Sends `signal` to a process, which may have ended.
pub fn send(process: Pid, signal: i32) {
    // SAFETY: the call takes no memory.
    unsafe { libc::kill(process, signal) };
}

/// Ends this process by `signal`. It returns in the first process of a container, which cannot be.
pub fn die_by(signal: i32) {
    restore_default(signal);
    raise(signal);
}

/// The ranks get these, and what becomes of the job is up to them.
///
/// That leaves those which cannot be caught, or tell of the launcher's own faults, children and files.
pub fn forwarded() -> impl Iterator<Item = i32> {
    let named = [
        SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGABRT, SIGIO, SIGURG, SIGWINCH,
        SIGCONT,
    ];
    named
        .into_iter()
        .chain(os::OWN_SIGNALS.iter().map(|(signal, _)| *signal))
        .chain(os::real_time_signals())
}

macro_rules! with_names {
    ($($signal:ident)*) => { &[$(($signal, stringify!($signal))),*] };
}

const NAMES: &[(i32, &str)] = with_names!(
    SIGABRT SIGALRM SIGBUS SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGKILL SIGPIPE SIGPROF SIGQUIT SIGSEGV SIGSYS SIGTERM SIGTRAP SIGUSR1 SIGUSR2 SIGVTALRM SIGXCPU SIGXFSZ SIGCONT SIGURG SIGWINCH
);

/// Sends `signal` to this process.
pub fn raise(signal: i32) {
    send(std::process::id() as Pid, signal);
}

/// The signals that have a name.
pub fn names() -> impl Iterator<Item = (i32, &'static str)> {
    NAMES.iter().chain(os::OWN_SIGNALS).copied()
}

/// The signal that has killed a process.
pub fn killer(status: ExitStatus) -> Option<i32> {
    status.signal()
}

/// Keeps a signal from its default effect, and tells of it.
pub struct Catcher(unix::Signal);

impl Catcher {
    /// `None` for one that is ignored.
    pub fn of(signal: i32) -> io::Result<Option<Self>> {
        (!is_ignored(signal))
            .then(|| unix::signal(SignalKind::from_raw(signal)).map(Self))
            .transpose()
    }

    pub fn has_caught(&mut self, context: &mut Context<'_>) -> bool {
        self.0.poll_recv(context).is_ready()
    }
}
