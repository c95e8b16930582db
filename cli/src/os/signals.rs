//! Signal dispositions and masks. A signal is its number here, since real-time ones have no name.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{mem, ptr};

use libc::{
    SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGIO, SIGPROF, SIGPWR, SIGRTMAX, SIGRTMIN, SIGSEGV,
    SIGSTKFLT, SIGSYS, SIGTRAP, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU,
};
use rustix::process::Pid;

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
    let others = (1..=SIGRTMAX()).filter(|signal| !kept.contains(signal));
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
    unsafe { libc::kill(process.as_raw_pid(), signal) };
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
        SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGABRT, SIGPWR, SIGIO, SIGURG,
        SIGSTKFLT, SIGWINCH, SIGCONT,
    ];
    named.into_iter().chain(SIGRTMIN()..=SIGRTMAX())
}

macro_rules! with_names {
    ($($signal:ident)*) => { &[$(($signal, stringify!($signal))),*] };
}

const NAMES: &[(i32, &str)] = with_names!(
    SIGABRT SIGALRM SIGBUS SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGKILL SIGPIPE SIGPROF SIGPWR SIGQUIT SIGSEGV
    SIGSTKFLT SIGSYS SIGTERM SIGTRAP SIGUSR1 SIGUSR2 SIGVTALRM SIGXCPU SIGXFSZ
);

/// For example `signal 9 (SIGKILL)`.
pub fn describe(number: i32) -> String {
    match NAMES.iter().find(|(signal, _)| *signal == number) {
        Some((_, name)) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    }
}

/// Sends `signal` to this process.
pub fn raise(signal: i32) {
    send(rustix::process::getpid(), signal);
}
