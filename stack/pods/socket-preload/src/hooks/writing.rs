//! The calls that write.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};

use super::{escape, one_part, parts, passed_with, transfer};
use crate::buffers::Buffers;
use crate::real;
use crate::socket::Direction::Output;
use crate::stream::{Escape, Stream};

/// `None` for urgent data, and for the like that only the kernel can send. All before it goes first.
#[inline]
unsafe fn transmit(stream: &Arc<Stream>, fd: c_int, from: &[iovec], flags: c_int) -> Option<isize> {
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 {
        escape(fd, Escape::OutputOnly);
        return None;
    }
    Some(real::to_c(Buffers::new(from).and_then(|from| stream.send(fd, from, flags))))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, from: *const c_void, len: usize) -> isize {
    transfer(
        fd,
        Output,
        |it| transmit(it, fd, &one_part(from, len), 0),
        || real::write(fd, from, len),
    )
}

/// Other names that glibc exports.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __write(fd: c_int, from: *const c_void, len: usize) -> isize {
    write(fd, from, len)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __send(
    fd: c_int,
    from: *const c_void,
    len: usize,
    flags: c_int,
) -> isize {
    send(fd, from, len, flags)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn writev(fd: c_int, first: *const iovec, count: c_int) -> isize {
    let in_memory = |stream: &_| {
        let from =
            parts(first, count as usize).filter(|it| it.iter().any(|part| part.iov_len > 0))?;
        transmit(stream, fd, from, 0)
    };
    transfer(fd, Output, in_memory, || real::writev(fd, first, count))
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
    let in_memory = |stream: &_| transmit(stream, fd, &one_part(from, len), flags);
    transfer(fd, Output, in_memory, || real::sendto(fd, from, len, flags, address, address_len))
}

/// A connection that is sent to another process is out of the library's sight. Control data on a
/// connection itself, as for timestamps, is the kernel's to act on.
unsafe fn note_control_data(fd: c_int, message: &msghdr) {
    if message.msg_controllen > 0 && !message.msg_control.is_null() {
        escape(fd, Escape::OutputOnly);
        passed_with(message).for_each(|passed| escape(passed, Escape::Sure));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    message.as_ref().inspect(|message| note_control_data(fd, message));
    let in_memory = |stream: &_| {
        let message = message.as_ref().filter(|it| it.msg_controllen == 0)?;
        transmit(stream, fd, parts(message.msg_iov, message.msg_iovlen)?, flags)
    };
    transfer(fd, Output, in_memory, || real::sendmsg(fd, message, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    if messages.is_null() {
        return real::sendmmsg(fd, messages, count, flags);
    }
    let most = count.min(libc::UIO_MAXIOV as c_uint) as usize;
    (0..most).for_each(|index| note_control_data(fd, &(*messages.add(index)).msg_hdr));
    let in_memory = |_: &_| Some(send_each(fd, messages, count, flags) as isize);
    transfer(fd, Output, in_memory, || real::sendmmsg(fd, messages, count, flags) as isize) as c_int
}

unsafe fn send_each(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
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
