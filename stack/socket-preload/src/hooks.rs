//! The functions that replace libc's.
//!
//! Each is called by C under the contract of its manual page, and does nothing with its pointers
//! that the original would not. That is the reason for every unsafe operation here.
#![allow(unsafe_op_in_unsafe_fn)]

mod connection;
mod deadlines;
mod descriptors;
mod epolling;
mod polling;
mod reading;
mod selecting;
mod splicing;
pub mod stdio;
mod writing;

use std::ffi::c_void;

use libc::iovec;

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
