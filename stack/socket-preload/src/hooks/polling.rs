//! `poll` and `ppoll`.

use std::ffi::c_int;
use std::ptr::null;
use std::slice::from_raw_parts_mut;

use libc::{nfds_t, pollfd, sigset_t, timespec};
use offpath_os::clock::Nanos;

use super::check_fits;
use super::deadlines::{after, after_milliseconds};
use crate::{poll as polling, real};

/// `None` if the kernel can answer alone.
unsafe fn poll_ours(
    fds: *mut pollfd,
    count: nfds_t,
    deadline: impl FnOnce() -> Option<Nanos>,
    mask: *const sigset_t,
) -> Option<c_int> {
    let fds = from_raw_parts_mut(fds.as_mut().map(|_| fds)?, count as usize);
    let sources = Some(polling::sources(fds)).filter(|sources| !sources.is_empty())?;
    Some(real::to_c(polling::wait(fds, &sources, deadline()?, mask.as_ref())) as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    poll_ours(fds, count, || Some(after_milliseconds(timeout)), null())
        .unwrap_or_else(|| real::poll(fds, count, timeout))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __poll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    check_fits(count as usize, room / size_of::<pollfd>());
    poll(fds, count, timeout)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    poll_ours(fds, count, || after(timeout.as_ref()), mask)
        .unwrap_or_else(|| real::ppoll(fds, count, timeout, mask))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __ppoll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    check_fits(count as usize, room / size_of::<pollfd>());
    ppoll(fds, count, timeout, mask)
}
