//! The functions that replace libc's.
//!
//! Each is called by C under the contract of its manual page, and does nothing with its pointers
//! that the original would not. That is the reason for every unsafe operation here.
#![allow(unsafe_op_in_unsafe_fn)]

mod connection;
mod deadlines;
mod descriptors;
mod epolling;
mod escapes;
mod numbered;
mod polling;
mod reading;
mod selecting;
mod splicing;
mod writing;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

pub use escapes::resolve_all;
use libc::{iovec, msghdr};

use crate::socket::Direction;
use crate::stream::{Escape, Stream};
use crate::table::{self, Entry};

/// A read or a write. The kernel also gets the calls on a stream for which `in_memory` gives
/// `None`.
#[inline]
fn transfer(
    fd: c_int,
    direction: Direction,
    in_memory: impl FnOnce(&Arc<Stream>) -> Option<isize>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    let stream = match table::checked(fd) {
        Some(Entry::Stream(stream)) => stream,
        Some(Entry::Socket(socket)) if !socket.is_barred() => match socket.enter(direction) {
            Ok(call) => {
                let returned = kernel();
                call.socket().count(fd, returned);
                return returned;
            }
            Err(stream) => stream,
        },
        _ => return kernel(),
    };
    in_memory(&stream).unwrap_or_else(kernel)
}

fn escape(fd: c_int, escape: Escape) {
    table::get(fd).inspect(|entry| entry.escape(fd, escape));
}

/// The descriptors that a message carries.
unsafe fn passed_with(message: &msghdr) -> impl Iterator<Item = c_int> {
    let first = libc::CMSG_FIRSTHDR(message).as_ref();
    let headers = std::iter::successors(first, |&it| libc::CMSG_NXTHDR(message, it).as_ref());
    let rights =
        headers.filter(|it| (it.cmsg_level, it.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS));
    rights.flat_map(|header| {
        let len =
            header.cmsg_len.min(message.msg_controllen).saturating_sub(libc::CMSG_LEN(0) as usize);
        let fds = libc::CMSG_DATA(header).cast::<c_int>();
        (0..len / size_of::<c_int>()).map(move |index| fds.add(index).read_unaligned())
    })
}

unsafe extern "C" {
    /// Ends a program whose `_FORTIFY_SOURCE` check has failed.
    safe fn __chk_fail() -> !;
}

fn check_fits(len: usize, room: usize) {
    if len > room {
        __chk_fail();
    }
}

fn one_part(base: *const c_void, len: usize) -> [iovec; 1] {
    [iovec { iov_base: base.cast_mut(), iov_len: len }]
}

/// `None` for what the kernel refuses, which is then left to say why.
unsafe fn parts<'a>(first: *const iovec, count: usize) -> Option<&'a [iovec]> {
    match count {
        0 => Some(&[]),
        _ if first.is_null() || count > libc::UIO_MAXIOV as usize => None,
        _ => Some(std::slice::from_raw_parts(first, count)),
    }
}
