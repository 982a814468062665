//! Which process and thread this is, across `fork` and `vfork`, what becomes of its sockets
//! when it starts a program or ends, and what signals do to it.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32};

use rustix::io::{FdFlags, fcntl_getfd};

use crate::holders::Holders;
use crate::stream::Escape;
use crate::table::{self, Entry};
use crate::{borrow, broker, tripwire};

static PROCESS: AtomicI32 = AtomicI32::new(0);
static IS_RETIRED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD: Cell<u32> = const { Cell::new(0) };
    /// It has made a child that `fork`'s handlers did not see, and may be that child.
    static MAY_BE_CHILD: Cell<bool> = const { Cell::new(false) };
}

pub fn start() {
    PROCESS.store(rustix::process::getpid().as_raw_pid(), Relaxed);
    // SAFETY: the child's handler only stores to atomics and to a thread-local integer.
    unsafe { libc::pthread_atfork(Some(before_fork), None, Some(forked)) };
}

/// Whether new sockets are worth keeping track of.
#[inline]
pub fn is_active() -> bool {
    broker::is_configured() && !IS_RETIRED.load(SeqCst)
}

/// Leaves everything to the kernel for good, and makes no more system calls of the library's own.
pub fn retire() {
    if !is_active() || !owns_memory() || IS_RETIRED.swap(true, SeqCst) {
        return;
    }
    for (_, entry) in table::all() {
        if let Entry::Epoll(epoll) = entry {
            epoll.abandon();
        }
    }
    table::escape(|| table::all().map(|(fd, entry)| (fd, entry, Escape::Sure)));
    for (fd, _) in table::all().filter(|(_, entry)| !matches!(entry, Entry::Hidden)) {
        table::set(fd, None);
    }
}

extern "C" fn before_fork() {
    let is_of_interest = |it: &Entry| !matches!(it, Entry::Socket(socket) if socket.is_barred());
    let entries = Vec::from_iter(table::all().map(|(_, entry)| entry).filter(is_of_interest));
    Holders::count_child(entries.iter().filter_map(Entry::holders).collect());
}

/// The new program gets every descriptor that is not marked, and need not have the library.
pub fn before_new_program(takes_our_place: bool) {
    let takes_our_place = takes_our_place && is_active() && owns_memory();
    let if_inherited = |(fd, entry): (_, Entry)| {
        let is_only_reader = !entry.socket()?.holders.is_shared() && takes_our_place;
        fcntl_getfd(borrow(fd)).ok().filter(|flags| !flags.contains(FdFlags::CLOEXEC))?;
        Some((fd, entry, if is_only_reader { Escape::Sure } else { Escape::Possible }))
    };
    table::escape(|| table::all().filter_map(if_inherited));
    if takes_our_place {
        before_exit();
    }
}

/// The kernel is about to close every descriptor. Should an `exec` fail, the sockets stay plain.
pub extern "C" fn before_exit() {
    let mut entries = table::all().filter(|(_, entry)| entry.holders().is_some()).peekable();
    if entries.peek().is_none() || !owns_memory() {
        return;
    }
    for (fd, entry) in entries {
        if let Entry::Stream(stream) = &entry
            && stream.is_at(fd)
        {
            if !stream.socket.holders.is_shared() {
                stream.seal(fd);
            } else if stream.identity.is_known_as(fd) {
                stream.give_back(fd);
            }
        }
        entry.holders().inspect(|holders| holders.leave());
        entry.socket().inspect(|socket| socket.bar());
    }
}

extern "C" fn forked() {
    // A filter of system calls may forbid even this one.
    let is_allowed = !IS_RETIRED.load(Relaxed);
    PROCESS.store(if is_allowed { rustix::process::getpid().as_raw_pid() } else { 0 }, Relaxed);
    THREAD.set(0);
    table::forget_readers();
    tripwire::forget();
}

/// A child of `vfork` has descriptors of its own but its parent's memory, so it must leave the
/// table alone.
#[inline]
pub fn owns_memory() -> bool {
    if MAY_BE_CHILD.get() && PROCESS.load(Relaxed) == rustix::process::getpid().as_raw_pid() {
        MAY_BE_CHILD.set(false);
    }
    !MAY_BE_CHILD.get()
}

pub fn before_vfork() {
    MAY_BE_CHILD.set(is_active());
}

/// Such a child may run beside its parent, with or without its memory, and is not counted.
pub fn before_clone() {
    if is_active() {
        table::escape(|| table::all().map(|(fd, entry)| (fd, entry, Escape::Possible)));
        MAY_BE_CHILD.set(true);
    }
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
