//! Making connections, and the calls that ask after their state.

use std::ffi::{c_int, c_ulong, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError};

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::SocketAddrAny;

use crate::epoll::Early;
use crate::table::{self, Entry};
use crate::{broker, real};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let fd = real::socket(domain, kind, protocol);
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    if fd >= 0 {
        table::set(fd, is_tcp.then(|| Entry::Unconnected(Arc::default())));
    }
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    let result = real::from_c(real::connect(fd, address, len) as isize);
    // Only the first call counts: by a second, which some use to learn the outcome, bytes may have
    // gone uncounted.
    if let (Ok(_) | Err(Errno::INPROGRESS | Errno::INTR), Some(Entry::Unconnected(early))) =
        (result, table::get(fd))
    {
        let server = SocketAddr::try_from(SocketAddrAny::read(address.cast(), len)).ok();
        let joined = server.and_then(|server| broker::connected(fd, server));
        replace(fd, &early, joined.map(Entry::Socket));
    }
    real::to_c(result) as c_int
}

/// Puts `entry` in the place of an unconnected socket: in the table, and in the epoll instances
/// that it has entered already, as nginx's do.
unsafe fn replace(fd: c_int, early: &Arc<Early>, entry: Option<Entry>) {
    table::set(fd, entry.clone());
    if Arc::strong_count(early) > 1 {
        let is_duplicate =
            |it: &Entry| matches!(it, Entry::Unconnected(it) if Arc::ptr_eq(it, early));
        for (duplicate, _) in table::within(0..=table::LIMIT).filter(|(_, it)| is_duplicate(it)) {
            table::set(duplicate, entry.clone());
        }
    }
    let early = std::mem::take(&mut *early.lock().unwrap_or_else(PoisonError::into_inner));
    for mut it in early.into_iter().filter(|_| entry.is_some()) {
        if it.with_kernel(libc::EPOLL_CTL_DEL).is_ok() {
            super::epolling::epoll_ctl(it.epoll, libc::EPOLL_CTL_ADD, it.fd, &mut it.event);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn listen(fd: c_int, backlog: c_int) -> c_int {
    let result = real::listen(fd, backlog);
    if result == 0 && matches!(table::get(fd), Some(Entry::Unconnected(_))) {
        table::set(fd, None);
        broker::listening(fd);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    accepted(real::accept(fd, address, len))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    accepted(real::accept4(fd, address, len, flags))
}

fn accepted(fd: c_int) -> c_int {
    if fd >= 0 {
        table::set(fd, broker::accepted(fd).map(Entry::Socket));
    }
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn shutdown(fd: c_int, how: c_int) -> c_int {
    match table::socket(fd) {
        Some(socket) if (libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how) => {
            real::to_c(socket.shut_down(fd, how)) as c_int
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
        && let Some(error) = table::socket(fd).and_then(|socket| socket.pending_error(fd))
    {
        value.cast::<c_int>().write_unaligned(error.raw_os_error());
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let result = real::ioctl(fd, request, argument);
    if (result, request) == (0, libc::FIONREAD)
        && let Some(socket) = table::socket(fd)
    {
        let count = argument.cast::<c_int>();
        count.write_unaligned(count.read_unaligned().saturating_add(socket.unread() as c_int));
    }
    result
}
