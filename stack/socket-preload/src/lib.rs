//! hetero-socket's preload library. `docs/socket.md` describes it for users.
//!
//! A program keeps its real TCP socket. The kernel connects it, answers for its options and
//! addresses, and tells of the peer's end, however that comes. Only the bytes move: once both ends
//! have joined through the broker, each writes to shared memory. The kernel's socket never carries
//! anything but the program's own data, so a peer without the library sees plain TCP.
//!
//! `hooks` replaces libc's functions, and passes on every descriptor that is not in the `table`.
//! The library's own system calls go through rustix, which does not use libc.
#![allow(unsafe_code)]

mod broker;
mod buffers;
mod epoll;
mod hidden;
mod hooks;
mod lock;
mod patience;
mod poll;
mod process;
mod real;
mod sleeper;
mod socket;
mod table;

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
    process::start();
    if broker::configure() {
        broker::adopt_inherited();
        hooks::stdio::replace_standard_streams();
    }
}
