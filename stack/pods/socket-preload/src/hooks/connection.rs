//! Making connections, and the calls that ask after their state.

use std::ffi::{c_int, c_ulong, c_void};

use libc::{sockaddr, socklen_t};
use offpath_socket_memory::Role;

use super::escapes::needs_kernel;
use crate::socket::Socket;
use crate::table::{self, Entry};
use crate::{borrow, broker, process, real};

/// Gives a new descriptor its entry. glibc's streams may use the standard three.
fn track(fd: c_int, role: Option<Role>) -> c_int {
    let role = role.filter(|_| fd > libc::STDERR_FILENO && process::is_active());
    if fd >= 0 {
        table::set(fd, role.map(|role| Entry::Socket(Socket::new(role))))
            .inspect(Entry::lose_descriptor);
    }
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    track(real::socket(domain, kind, protocol), is_tcp.then_some(Role::Client))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn listen(fd: c_int, backlog: c_int) -> c_int {
    let result = real::listen(fd, backlog);
    if result == 0 && matches!(table::get(fd), Some(Entry::Socket(_))) {
        table::set(fd, Some(Entry::Listener { is_barred: is_barred(fd) }));
        real::keeping_errno(|| broker::listening(fd));
    }
    result
}

fn is_barred(fd: c_int) -> bool {
    match table::get(fd) {
        Some(Entry::Listener { is_barred }) => is_barred,
        entry => entry.is_some_and(|it| it.socket().is_some_and(|socket| socket.is_barred())),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    track(real::accept(fd, address, len), (!is_barred(fd)).then_some(Role::Server))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    track(real::accept4(fd, address, len, flags), (!is_barred(fd)).then_some(Role::Server))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn shutdown(fd: c_int, how: c_int) -> c_int {
    match table::stream(fd) {
        Some(stream) if (libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how) => {
            real::to_c(stream.shut_down(fd, how)) as c_int
        }
        _ => real::shutdown(fd, how),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    let result = real::getsockopt(fd, level, name, value, len);
    if (result, level, name) == (0, libc::SOL_SOCKET, libc::SO_ERROR)
        && *len as usize == size_of::<c_int>()
        && let Some(error) = table::stream(fd).and_then(|stream| stream.pending_error())
    {
        value.cast::<c_int>().write_unaligned(error.raw_os_error());
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if request == libc::FIOASYNC {
        needs_kernel(fd);
    }
    // A stream that is found to be over has left its input with the kernel, so that is asked last.
    let stream = (request == libc::FIONREAD).then(|| table::stream(fd)).flatten();
    let result = real::ioctl(fd, request, argument);
    if let (0, Some(stream)) = (result, stream) {
        let count = stream.unread(|| rustix::io::ioctl_fionread(borrow(fd)).unwrap_or(0) as usize);
        argument.cast::<c_int>().write_unaligned(count.min(c_int::MAX as usize) as c_int);
    }
    result
}
