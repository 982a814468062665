//! `poll` and `ppoll`.

use std::ffi::c_int;
use std::ptr::null;
use std::slice::from_raw_parts_mut;

use libc::{nfds_t, pollfd, sigset_t, timespec};
use offpath_os::clock::Nanos;

use super::check_fits;
use super::deadlines::{after, after_milliseconds};
use crate::{poll as polling, real, table};

unsafe fn poll_until(
    fds: *mut pollfd,
    count: nfds_t,
    deadline: impl FnOnce() -> Option<Nanos>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    if fds.is_null() || count > table::LIMIT as nfds_t {
        return kernel();
    }
    let fds = from_raw_parts_mut(fds, count as usize);
    let (streams, _plain) = polling::streams(fds);
    match (!streams.is_empty()).then(deadline).flatten() {
        Some(deadline) => {
            real::to_c(polling::wait(fds, &streams, deadline, mask.as_ref())) as c_int
        }
        None => kernel(),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    let kernel = || real::poll(fds, count, timeout);
    poll_until(fds, count, || Some(after_milliseconds(timeout)), null(), kernel)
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
pub unsafe extern "C-unwind" fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let kernel = || real::ppoll(fds, count, timeout, mask);
    poll_until(fds, count, || after(timeout.as_ref()), mask, kernel)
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
