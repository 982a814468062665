//! hetero-socket's preload library. `docs/socket.md` describes it for users.
//!
//! A program keeps its real TCP socket, and every connection begins on it. A [`socket`] counts the
//! calls that are made on it. Once there have been enough, and the peer's library thinks so too,
//! it becomes a [`stream`], whose bytes go through shared memory. At the first sign of anything
//! that shared memory cannot serve, the stream returns to the kernel with all that is unread. The
//! kernel's socket never carries anything but the program's own data.
//!
//! `hooks` replaces libc's functions, and passes on every descriptor that is not in the `table`.
//! The library's own system calls go through rustix, which does not use libc.
#![allow(unsafe_code)]

mod broker;
mod buffers;
mod epoll;
mod hidden;
mod holders;
mod hooks;
mod poll;
mod process;
mod real;
mod sleeper;
mod socket;
mod stream;
mod table;
mod time_limit;
mod tripwire;

use std::os::fd::{BorrowedFd, RawFd};

type Result<T> = rustix::io::Result<T>;

/// A descriptor of the program's, for the length of a system call.
fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: it is not -1. If the program has closed it, the call fails or acts on its successor,
    // just as the program's own call would have.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    real::resolve_all();
    hooks::resolve_all();
    process::start();
    broker::configure();
}

#[used]
#[unsafe(link_section = ".fini_array")]
static END: extern "C" fn() = process::before_exit;

/// AddressSanitizer ends a program that has any library loaded before its own, unless told so.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
