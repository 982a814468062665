//! The calls that read.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};

use super::{check_fits, one_part, parts};
use crate::buffers::Buffers;
use crate::socket::Socket;
use crate::{broker, real, table};

/// Urgent data and the error queue stay with the kernel.
#[inline]
fn socket_for(fd: c_int, flags: c_int) -> Option<Arc<Socket>> {
    table::socket(fd).filter(|_| flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0)
}

#[inline]
unsafe fn receive(socket: &Arc<Socket>, fd: c_int, to: &[iovec], flags: c_int) -> isize {
    real::to_c(Buffers::new(to).and_then(|to| {
        if to.left() > 0 {
            return socket.receive(fd, to, flags);
        }
        // With no room, `recv` still waits for input.
        let flags = flags | libc::MSG_PEEK | libc::MSG_TRUNC;
        socket.receive(fd, Buffers::new(&one_part(null_mut(), 1))?, flags).map(|_| 0)
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn read(fd: c_int, to: *mut c_void, len: usize) -> isize {
    match table::socket(fd) {
        Some(socket) if len > 0 => receive(&socket, fd, &one_part(to, len), 0),
        _ => real::read(fd, to, len),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __read_chk(
    fd: c_int,
    to: *mut c_void,
    len: usize,
    room: usize,
) -> isize {
    check_fits(len, room);
    read(fd, to, len)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn readv(fd: c_int, first: *const iovec, count: c_int) -> isize {
    if let Some(socket) = table::socket(fd)
        && let Some(to) = parts(first, count as usize)
        && to.iter().any(|part| part.iov_len > 0)
    {
        return receive(&socket, fd, to, 0);
    }
    real::readv(fd, first, count)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn recv(fd: c_int, to: *mut c_void, len: usize, flags: c_int) -> isize {
    recvfrom(fd, to, len, flags, null_mut(), null_mut())
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __recv_chk(
    fd: c_int,
    to: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
) -> isize {
    check_fits(len, room);
    recv(fd, to, len, flags)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn recvfrom(
    fd: c_int,
    to: *mut c_void,
    len: usize,
    flags: c_int,
    address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> isize {
    let Some(socket) = socket_for(fd, flags) else {
        return real::recvfrom(fd, to, len, flags, address, address_len);
    };
    let count = receive(&socket, fd, &one_part(to, len), flags);
    if count >= 0 && !address.is_null() && !address_len.is_null() {
        // TCP names no sender.
        *address_len = 0;
    }
    count
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __recvfrom_chk(
    fd: c_int,
    to: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
    address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> isize {
    check_fits(len, room);
    recvfrom(fd, to, len, flags, address, address_len)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    if let Some(socket) = socket_for(fd, flags)
        && let Some(message) = message.as_mut()
        && let Some(to) = parts(message.msg_iov, message.msg_iovlen)
    {
        let count = receive(&socket, fd, to, flags);
        if count >= 0 {
            (message.msg_namelen, message.msg_controllen, message.msg_flags) = (0, 0, 0);
        }
        return count;
    }
    let count = real::recvmsg(fd, message, flags);
    if count >= 0 {
        adopt_passed(&*message);
    }
    count
}

/// A server may hand its connections to other processes.
unsafe fn adopt_passed(message: &msghdr) {
    let mut next = libc::CMSG_FIRSTHDR(message);
    while let Some(header) = next.as_ref() {
        if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            let count = (header.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<c_int>();
            let fds = libc::CMSG_DATA(next).cast::<c_int>();
            (0..count).for_each(|index| broker::adopt(fds.add(index).read_unaligned()));
        }
        next = libc::CMSG_NXTHDR(message, next);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    mut flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    if socket_for(fd, flags).is_none() || messages.is_null() {
        return real::recvmmsg(fd, messages, count, flags, timeout);
    }
    for index in 0..count as usize {
        let message = &mut *messages.add(index);
        match recvmsg(fd, &mut message.msg_hdr, flags & !libc::MSG_WAITFORONE) {
            ..0 => return if index == 0 { -1 } else { index as c_int },
            len => message.msg_len = len as c_uint,
        }
        if flags & libc::MSG_WAITFORONE != 0 {
            flags |= libc::MSG_DONTWAIT;
        }
    }
    count as c_int
}
