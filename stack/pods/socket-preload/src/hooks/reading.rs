//! The calls that read.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};

use super::{check_fits, one_part, parts, transfer};
use crate::buffers::Buffers;
use crate::real;
use crate::socket::Direction::Input;
use crate::stream::Stream;

/// Urgent data and the error queue stay with the kernel.
#[inline]
fn is_ordinary(flags: c_int) -> bool {
    flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0
}

#[inline]
unsafe fn receive(stream: &Arc<Stream>, fd: c_int, to: &[iovec], flags: c_int) -> isize {
    real::to_c(Buffers::new(to).and_then(|to| {
        if to.left() > 0 {
            return stream.receive(fd, to, flags);
        }
        // With no room, `recv` still waits for input.
        let flags = flags | libc::MSG_PEEK | libc::MSG_TRUNC;
        stream.receive(fd, Buffers::new(&one_part(null_mut(), 1))?, flags).map(|_| 0)
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn read(fd: c_int, to: *mut c_void, len: usize) -> isize {
    let in_memory = |it: &_| (len > 0).then(|| receive(it, fd, &one_part(to, len), 0));
    transfer(fd, Input, in_memory, || real::read(fd, to, len))
}

/// Another name that glibc exports.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __read(fd: c_int, to: *mut c_void, len: usize) -> isize {
    read(fd, to, len)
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
    let in_memory = |stream: &_| {
        let to =
            parts(first, count as usize).filter(|it| it.iter().any(|part| part.iov_len > 0))?;
        Some(receive(stream, fd, to, 0))
    };
    transfer(fd, Input, in_memory, || real::readv(fd, first, count))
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
    let in_memory = |stream: &_| {
        let count = is_ordinary(flags).then(|| receive(stream, fd, &one_part(to, len), flags))?;
        if count >= 0 && !address.is_null() && !address_len.is_null() {
            // TCP names no sender.
            *address_len = 0;
        }
        Some(count)
    };
    transfer(fd, Input, in_memory, || real::recvfrom(fd, to, len, flags, address, address_len))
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
    let in_memory = |stream: &_| {
        let message = message.as_mut().filter(|_| is_ordinary(flags))?;
        let count = receive(stream, fd, parts(message.msg_iov, message.msg_iovlen)?, flags);
        if count >= 0 {
            (message.msg_namelen, message.msg_controllen, message.msg_flags) = (0, 0, 0);
        }
        Some(count)
    };
    transfer(fd, Input, in_memory, || real::recvmsg(fd, message, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    let in_memory = |_: &_| {
        (is_ordinary(flags) && !messages.is_null())
            .then(|| receive_each(fd, messages, count, flags) as isize)
    };
    transfer(fd, Input, in_memory, || real::recvmmsg(fd, messages, count, flags, timeout) as isize)
        as c_int
}

unsafe fn receive_each(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    mut flags: c_int,
) -> c_int {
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
