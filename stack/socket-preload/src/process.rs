//! Which process and thread this is, across `fork` and `vfork`, and what signals do to it.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

static PROCESS: AtomicI32 = AtomicI32::new(0);

thread_local! {
    static THREAD: Cell<u32> = const { Cell::new(0) };
}

pub fn start() {
    PROCESS.store(rustix::process::getpid().as_raw_pid(), Relaxed);
    // SAFETY: the handler only stores to atomics and to a thread-local integer.
    unsafe { libc::pthread_atfork(None, None, Some(forked)) };
}

extern "C" fn forked() {
    PROCESS.store(rustix::process::getpid().as_raw_pid(), Relaxed);
    THREAD.set(0);
    crate::table::forget_readers();
}

/// A child of `vfork` has descriptors of its own but its parent's memory, so it must leave the
/// table alone. The program that it runs will look at its descriptors afresh.
pub fn owns_memory() -> bool {
    let owner = PROCESS.load(Relaxed);
    owner == 0 || owner == rustix::process::getpid().as_raw_pid()
}

#[inline]
pub fn thread() -> u32 {
    if THREAD.get() == 0 {
        THREAD.set(rustix::thread::gettid().as_raw_pid() as u32);
    }
    THREAD.get()
}

/// Whether a read or write that a handler has interrupted should go on. Which signal came is not
/// known, so every handler that could have run must ask for that.
pub fn restarts_after_signals() -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP};
    let self_inflicted = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP];
    (1..=libc::SIGRTMAX()).filter(|signal| !self_inflicted.contains(signal)).all(|signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: this only reads the action, and all zeroes is the default one.
        let action = unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init()
        };
        [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            || action.sa_flags & libc::SA_RESTART != 0
    })
}

pub fn raise_sigpipe() {
    // SAFETY: it has no precondition, and no lock is held for a handler to meet.
    unsafe { libc::raise(libc::SIGPIPE) };
}
