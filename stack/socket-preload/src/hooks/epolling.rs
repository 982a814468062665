//! The calls of epoll.

use std::ffi::c_int;
use std::ptr::null;
use std::slice::from_raw_parts_mut;
use std::sync::{Arc, PoisonError};

use libc::{EPOLL_CTL_DEL, epoll_event, sigset_t, timespec};
use offpath_os::clock::Nanos;

use super::deadlines::{after, after_milliseconds};
use crate::epoll::{self, Epoll, Registration};
use crate::poll::Source;
use crate::real;
use crate::table::{self, Entry};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create(size: c_int) -> c_int {
    created(real::epoll_create(size))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create1(flags: c_int) -> c_int {
    created(real::epoll_create1(flags))
}

fn created(fd: c_int) -> c_int {
    if fd >= 0 {
        table::set(fd, Some(Entry::Epoll(Arc::default())));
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
    let source = match table::checked(fd) {
        Some(Entry::Socket(socket)) => Source::Socket(socket),
        Some(Entry::Epoll(nested)) => Source::Epoll(nested),
        Some(Entry::Unconnected(early)) => {
            if kernel() < 0 {
                return -1;
            }
            let mut early = early.lock().unwrap_or_else(PoisonError::into_inner);
            early.retain(|it| (it.epoll, it.fd) != (epoll, fd));
            early.extend((operation != EPOLL_CTL_DEL).then_some(asked));
            return 0;
        }
        _ => return kernel(),
    };
    // One that was made without libc, or before `exec`, is known only if it takes the member.
    let known = instance(epoll).unwrap_or_default();
    let result = known.control(operation, asked, &source);
    if result.is_ok() && instance(epoll).is_none() {
        table::set(epoll, Some(Entry::Epoll(known)));
    }
    real::to_c(result) as c_int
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
    let in_use = || instance(fd).filter(|epoll| epoll.is_in_use());
    if in_use().is_none() {
        // Another thread may add the first member of ours meanwhile.
        let heard = kernel();
        if heard <= 0 {
            return heard;
        }
        if let ordinary @ 1.. = epoll::sort_out(from_raw_parts_mut(events, heard as usize)) {
            return ordinary as c_int;
        }
    }
    let room = from_raw_parts_mut(events, count as usize);
    in_use().map_or(0, |epoll| real::to_c(epoll.wait(fd, room, deadline, mask.as_ref())) as c_int)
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
unsafe extern "C-unwind" fn epoll_pwait(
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
unsafe extern "C-unwind" fn epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let kernel = || real::epoll_pwait2(fd, events, count, timeout, mask);
    epoll_until(fd, events, count, after(timeout.as_ref()), mask, kernel)
}
