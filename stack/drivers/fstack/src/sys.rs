//! The part of F-Stack 1.24's interface that is used (`ff_api.h`, `ff_event.h`).
//!
//! It takes Linux's constants and addresses and sets Linux's `errno`. Only kqueue is FreeBSD's.
#![allow(unsafe_code)]

use libc::{c_char, c_int, c_ulong, c_void, iovec, sockaddr_in, socklen_t, timespec};

pub const EVFILT_READ: i16 = -1;
pub const EVFILT_WRITE: i16 = -2;
pub const EV_ADD: u16 = 0x0001;
pub const EV_CLEAR: u16 = 0x0020;
pub const EV_EOF: u16 = 0x8000;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Kevent {
    pub ident: usize,
    pub filter: i16,
    pub flags: u16,
    pub fflags: u32,
    pub data: i64,
    /// A pointer in C, which F-Stack hands back untouched. F-Stack is for 64-bit machines only.
    pub udata: u64,
    pub ext: [u64; 4],
}

unsafe extern "C" {
    pub fn ff_init(count: c_int, arguments: *const *mut c_char) -> c_int;
    pub fn ff_run(pass: extern "C" fn(*mut c_void) -> c_int, argument: *mut c_void);
    pub fn ff_stop_run();

    pub fn ff_socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub fn ff_ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn ff_setsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *const c_int,
        len: socklen_t,
    ) -> c_int;
    pub fn ff_bind(fd: c_int, address: *const sockaddr_in, len: socklen_t) -> c_int;
    pub fn ff_listen(fd: c_int, backlog: c_int) -> c_int;
    pub fn ff_accept(fd: c_int, address: *mut sockaddr_in, len: *mut socklen_t) -> c_int;
    pub fn ff_read(fd: c_int, buffer: *mut u8, len: usize) -> isize;
    /// Declared `const` in C, but it advances the vectors as it copies.
    pub fn ff_writev(fd: c_int, vectors: *mut iovec, count: c_int) -> isize;
    pub fn ff_shutdown(fd: c_int, how: c_int) -> c_int;
    pub fn ff_close(fd: c_int) -> c_int;

    pub fn ff_kqueue() -> c_int;
    pub fn ff_kevent(
        queue: c_int,
        changes: *const Kevent,
        change_count: c_int,
        events: *mut Kevent,
        event_count: c_int,
        timeout: *const timespec,
    ) -> c_int;
}
