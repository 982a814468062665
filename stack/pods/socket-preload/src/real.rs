//! The functions of libc that the hooks hide. Each has the contract of its manual page.

use std::ffi::{c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pollfd, sigset_t, sockaddr,
    socklen_t, timespec, timeval,
};
use rustix::io::Errno;

use crate::Result;

pub struct Original {
    name: &'static str,
    found: AtomicPtr<c_void>,
}

impl Original {
    /// The name ends in a zero.
    pub const fn named(name: &'static str) -> Self {
        Self { name, found: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Another library's constructor may call a hook before ours has run.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        if self.found.load(Relaxed).is_null() {
            // SAFETY: the name ends in a zero.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
            self.found.store(found, Relaxed);
        }
        self.found.load(Relaxed)
    }
}

macro_rules! originals {
    ($($name:ident($($argument:ident: $type:ty),*) -> $returned:ty;)*) => {
        $(
            mod $name {
                use super::*;

                pub static ORIGINAL: Original = Original::named(concat!(stringify!($name), "\0"));
            }

            pub unsafe fn $name($($argument: $type),*) -> $returned {
                // Thread cancellation unwinds through those that block.
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $returned;
                // SAFETY: this is the function's C signature, and the caller keeps its contract.
                unsafe {
                    match std::mem::transmute::<*mut c_void, Option<Function>>($name::ORIGINAL.address()) {
                        Some(original) => original($($argument),*),
                        None => fail(Errno::NOSYS) as $returned,
                    }
                }
            }
        )*

        /// `dlsym` is not safe in a signal handler or after `vfork`, and these functions are.
        pub fn resolve_all() {
            $($name::ORIGINAL.address();)*
        }
    };
}

// Both architectures pass a variadic integer as they do a named one.
originals! {
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    listen(fd: c_int, backlog: c_int) -> c_int;
    accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    shutdown(fd: c_int, how: c_int) -> c_int;
    getsockopt(fd: c_int, level: c_int, name: c_int, to: *mut c_void, len: *mut socklen_t) -> c_int;
    ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;

    close(fd: c_int) -> c_int;
    dup(fd: c_int) -> c_int;
    dup2(fd: c_int, new: c_int) -> c_int;
    dup3(fd: c_int, new: c_int, flags: c_int) -> c_int;
    fcntl(fd: c_int, command: c_int, argument: c_long) -> c_int;

    read(fd: c_int, to: *mut c_void, len: usize) -> isize;
    readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    recvfrom(
        fd: c_int, to: *mut c_void, len: usize, flags: c_int,
        address: *mut sockaddr, address_len: *mut socklen_t
    ) -> isize;
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    recvmmsg(
        fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec
    ) -> c_int;
    write(fd: c_int, from: *const c_void, len: usize) -> isize;
    writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    sendto(
        fd: c_int, from: *const c_void, len: usize, flags: c_int,
        address: *const sockaddr, address_len: socklen_t
    ) -> isize;
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    sendfile(to: c_int, from: c_int, offset: *mut off_t, len: usize) -> isize;
    splice(
        from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t,
        len: usize, flags: c_uint
    ) -> isize;

    poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    select(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
        timeout: *mut timeval
    ) -> c_int;
    pselect(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
        timeout: *const timespec, mask: *const sigset_t
    ) -> c_int;
    epoll_create(size: c_int) -> c_int;
    epoll_create1(flags: c_int) -> c_int;
    epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    epoll_pwait(
        epoll: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t
    ) -> c_int;
    epoll_pwait2(
        epoll: c_int, events: *mut epoll_event, count: c_int,
        timeout: *const timespec, mask: *const sigset_t
    ) -> c_int;
}

/// A system call as libc's `syscall` makes it. Allocators call that before `dlsym` can work.
pub unsafe fn syscall(number: c_long, arguments: [c_long; 6]) -> c_long {
    let [a, b, c, d, e, f] = arguments;
    let returned: c_long;
    // SAFETY: these are the kernel's registers, and the caller keeps the call's contract.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "syscall", inlateout("rax") number => returned, lateout("rcx") _, lateout("r11") _,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "svc 0", in("x8") number, inlateout("x0") a => returned,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
        );
    }
    match returned {
        -4095..0 => fail(Errno::from_raw_os_error(-returned as i32)) as c_long,
        _ => returned,
    }
}

pub fn errno() -> Errno {
    // SAFETY: every thread has an errno.
    Errno::from_raw_os_error(unsafe { *libc::__errno_location() }.max(1))
}

/// For work of the library's own, of which the program is not to see a trace.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: every thread has an errno.
    let (place, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let outcome = work();
    // SAFETY: likewise.
    unsafe { *place = before };
    outcome
}

/// Sets errno and gives -1.
pub fn fail(error: Errno) -> isize {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

pub fn from_c(returned: isize) -> Result<usize> {
    usize::try_from(returned).map_err(|_| errno())
}

pub fn to_c(result: Result<usize>) -> isize {
    result.map_or_else(fail, |count| count as isize)
}
