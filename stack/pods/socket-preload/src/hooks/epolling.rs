//! The calls of epoll.

use std::ffi::c_int;
use std::ptr::null;
use std::slice::from_raw_parts_mut;
use std::sync::Arc;

use libc::{EPOLL_CTL_DEL, epoll_event, sigset_t, timespec};
use offpath_os::clock::Nanos;

use super::deadlines::{after, after_milliseconds};
use super::escapes::needs_kernel;
use crate::epoll::{self, Epoll, Registration};
use crate::table::{self, Entry};
use crate::{process, real};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create(size: c_int) -> c_int {
    created(real::epoll_create(size))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create1(flags: c_int) -> c_int {
    created(real::epoll_create1(flags))
}

fn created(fd: c_int) -> c_int {
    if fd >= 0 && process::is_active() {
        table::set(fd, Some(Entry::Epoll(Epoll::new())));
    }
    fd
}

fn instance(fd: c_int) -> Option<Arc<Epoll>> {
    if let Some(Entry::Epoll(epoll)) = table::get(fd) { Some(epoll) } else { None }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_ctl(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    let kernel = || real::epoll_ctl(epoll, operation, fd, event);
    let asked = match operation {
        _ if !table::has(fd) || fd == epoll => return kernel(),
        EPOLL_CTL_DEL => Registration { epoll, fd, event: epoll_event { events: 0, u64: 0 } },
        _ if event.is_null() => return kernel(),
        _ => Registration { epoll, fd, event: event.read_unaligned() },
    };
    let socket = match table::checked(fd) {
        Some(Entry::Socket(socket)) => socket,
        Some(Entry::Stream(stream)) => stream.socket.clone(),
        other => {
            if let Some(Entry::Epoll(nested)) = other {
                nested.abandon();
            }
            return kernel();
        }
    };
    // Whoever has made an instance without libc, or before `exec`, may wait on it that way too.
    let Some(instance) = instance(epoll) else {
        needs_kernel(fd);
        return kernel();
    };
    instance.prepare(false);
    real::to_c(socket.control(&instance, operation, asked)) as c_int
}

unsafe fn epoll_until(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    deadline: Option<Nanos>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let Some(deadline) = deadline.filter(|_| count > 0 && !events.is_null()) else {
        return kernel();
    };
    let Some(instance) = instance(fd) else { return kernel() };
    if !instance.prepare(true) {
        // Another thread may add the first stream meanwhile.
        let heard = kernel();
        if heard <= 0 {
            return heard;
        }
        if let ordinary @ 1.. = epoll::sort_out(from_raw_parts_mut(events, heard as usize)) {
            return ordinary as c_int;
        }
    }
    let room = from_raw_parts_mut(events, count as usize);
    real::to_c(instance.wait(fd, room, deadline, mask.as_ref())) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_wait(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
) -> c_int {
    epoll_pwait(fd, events, count, timeout, null())
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_pwait(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    let kernel = || real::epoll_pwait(fd, events, count, timeout, mask);
    epoll_until(fd, events, count, Some(after_milliseconds(timeout)), mask, kernel)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let kernel = || real::epoll_pwait2(fd, events, count, timeout, mask);
    epoll_until(fd, events, count, after(timeout.as_ref()), mask, kernel)
}
