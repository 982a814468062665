//! libc's `syscall`, by which some programs make the calls that the other hooks replace.

use std::ffi::{c_int, c_long, c_uint};

use rustix::io::Errno;

use super::{connection, descriptors, epolling, escape, escapes, passed_with, polling};
use crate::stream::Escape;
use crate::{process, real, table};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    // Allocators call this before `dlsym` can work, and so before the library has started.
    let served = (number != libc::SYS_futex && process::is_active())
        .then(|| serve(number, [a, b, c, d, e, f]));
    served.flatten().map_or_else(|| real::syscall(number, [a, b, c, d, e, f]), c_long::from)
}

/// `None` if the kernel is to get the call as it is.
unsafe fn serve(number: c_long, [a, b, c, d, e, _]: [c_long; 6]) -> Option<c_int> {
    let (fd, is_ours) = (a as c_int, table::has(a as c_int));
    match number {
        // libuv, and so Node.js, closes sockets this way.
        libc::SYS_close if is_ours => return Some(descriptors::close(fd)),
        libc::SYS_close_range => {
            return Some(descriptors::close_range(a as c_uint, b as c_uint, c as _));
        }
        libc::SYS_dup => return Some(descriptors::dup(fd)),
        libc::SYS_dup3 => return Some(descriptors::dup3(fd, b as _, c as _)),
        libc::SYS_fcntl if is_ours => return Some(descriptors::fcntl(fd, b as _, c)),
        libc::SYS_ioctl if is_ours => return Some(connection::ioctl(fd, b as _, c as _)),
        libc::SYS_accept4 => return Some(connection::accept4(fd, b as _, c as _, d as _)),
        libc::SYS_shutdown if is_ours => return Some(connection::shutdown(fd, b as _)),
        libc::SYS_epoll_ctl => return Some(epolling::epoll_ctl(fd, b as _, c as _, d as _)),
        libc::SYS_epoll_pwait if is_ours => {
            return Some(epolling::epoll_pwait(fd, b as _, c as _, d as _, e as _));
        }
        libc::SYS_epoll_pwait2 if is_ours => {
            return Some(epolling::epoll_pwait2(fd, b as _, c as _, d as _, e as _));
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait if is_ours => {
            return Some(epolling::epoll_pwait(fd, b as _, c as _, d as _, std::ptr::null()));
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_dup2 => return Some(descriptors::dup2(fd, b as _)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => return Some(polling::poll(a as _, b as _, c as _)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select | libc::SYS_fork => process::retire(),
        libc::SYS_ppoll => return Some(polling::ppoll(a as _, b as _, c as _, d as _)),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_preadv2
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg => {
            escape(fd, Escape::Sure);
        }
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_pwritev2
        | libc::SYS_sendto
        | libc::SYS_sendmmsg => {
            escape(fd, Escape::OutputOnly);
        }
        libc::SYS_sendmsg => {
            escape(fd, Escape::OutputOnly);
            let message = (b as *const libc::msghdr).as_ref();
            message
                .into_iter()
                .flat_map(|it| passed_with(it))
                .for_each(|it| escape(it, Escape::Sure));
        }
        libc::SYS_splice => [(fd, Escape::Sure), (c as c_int, Escape::OutputOnly)]
            .into_iter()
            .for_each(|(fd, how)| escape(fd, how)),
        libc::SYS_setsockopt => escapes::sets_option([a, b, c]),
        libc::SYS_prctl => escapes::controls_process([a, b, c]),
        // libseccomp asks what the kernel has by calls that install nothing.
        libc::SYS_seccomp if a as c_uint == libc::SECCOMP_SET_MODE_FILTER && c != 0 => {
            escapes::filters_calls()
        }
        libc::SYS_seccomp if a as c_uint == libc::SECCOMP_SET_MODE_STRICT && b == 0 => {
            escapes::filters_calls()
        }
        libc::SYS_execve | libc::SYS_execveat => process::before_new_program(true),
        libc::SYS_exit_group => process::before_exit(),
        // libuv would pass its changes to epoll that way, and does as well without.
        libc::SYS_io_uring_setup
            if !libc::dlsym(libc::RTLD_DEFAULT, c"uv_run".as_ptr()).is_null() =>
        {
            return Some(real::fail(Errno::NOSYS) as c_int);
        }
        libc::SYS_io_uring_setup | libc::SYS_pselect6 | libc::SYS_clone | libc::SYS_clone3 => {
            process::retire()
        }
        _ => {}
    }
    None
}
