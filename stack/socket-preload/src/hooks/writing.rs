//! The calls that write.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};

use super::{one_part, parts};
use crate::buffers::Buffers;
use crate::socket::Socket;
use crate::{real, table};

/// Urgent data stays with the kernel.
#[inline]
fn socket_for(fd: c_int, flags: c_int) -> Option<Arc<Socket>> {
    table::socket(fd).filter(|_| flags & libc::MSG_OOB == 0)
}

#[inline]
unsafe fn transmit(socket: &Arc<Socket>, fd: c_int, from: &[iovec], flags: c_int) -> isize {
    real::to_c(Buffers::new(from).and_then(|from| socket.send(fd, from, flags)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn write(fd: c_int, from: *const c_void, len: usize) -> isize {
    match table::socket(fd) {
        Some(socket) => transmit(&socket, fd, &one_part(from, len), 0),
        None => real::write(fd, from, len),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn writev(fd: c_int, first: *const iovec, count: c_int) -> isize {
    if let Some(socket) = table::socket(fd)
        && let Some(from) = parts(first, count as usize)
        && from.iter().any(|part| part.iov_len > 0)
    {
        return transmit(&socket, fd, from, 0);
    }
    real::writev(fd, first, count)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn send(
    fd: c_int,
    from: *const c_void,
    len: usize,
    flags: c_int,
) -> isize {
    sendto(fd, from, len, flags, std::ptr::null(), 0)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendto(
    fd: c_int,
    from: *const c_void,
    len: usize,
    flags: c_int,
    address: *const sockaddr,
    address_len: socklen_t,
) -> isize {
    match socket_for(fd, flags) {
        Some(socket) => transmit(&socket, fd, &one_part(from, len), flags),
        None => real::sendto(fd, from, len, flags, address, address_len),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    if let Some(socket) = socket_for(fd, flags)
        && let Some(message) = message.as_ref()
        && let Some(from) = parts(message.msg_iov, message.msg_iovlen)
    {
        return transmit(&socket, fd, from, flags);
    }
    real::sendmsg(fd, message, flags)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    if socket_for(fd, flags).is_none() || messages.is_null() {
        return real::sendmmsg(fd, messages, count, flags);
    }
    for index in 0..count as usize {
        let mmsghdr { msg_hdr, msg_len } = &mut *messages.add(index);
        let Ok(sent) = usize::try_from(sendmsg(fd, msg_hdr, flags)) else {
            return if index == 0 { -1 } else { index as c_int };
        };
        *msg_len = sent as c_uint;
        let parts = parts(msg_hdr.msg_iov, msg_hdr.msg_iovlen).unwrap_or_default();
        if sent < parts.iter().map(|part| part.iov_len).sum() {
            return index as c_int + 1;
        }
    }
    count as c_int
}
