//! `poll`, `select` and `epoll`.

use std::ffi::{c_int, c_ulong};
use std::ptr::null;
use std::slice::from_raw_parts_mut;
use std::sync::{Arc, PoisonError};

use libc::{
    EPOLL_CTL_DEL, POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, epoll_event, fd_set,
    nfds_t, pollfd, sigset_t, timespec, timeval,
};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos, SECOND};
use rustix::io::Errno;

use super::check_fits;
use crate::epoll::{self, Epoll, Registration};
use crate::poll::{self as polling, Source};
use crate::real;
use crate::table::{self, Entry};

fn after_milliseconds(timeout: c_int) -> Nanos {
    Nanos::try_from(timeout).map_or(NEVER, |timeout| clock::now() + timeout * MILLISECOND)
}

/// `None` for a timeout that the kernel refuses, which is then left to say so.
fn after(timeout: Option<&timespec>) -> Option<Nanos> {
    let Some(timeout) = timeout else { return Some(NEVER) };
    let nanos = Nanos::try_from(timeout.tv_nsec).ok().filter(|&nanos| nanos < SECOND)?;
    let seconds = Nanos::try_from(timeout.tv_sec).ok()?;
    Some(seconds.saturating_mul(SECOND).saturating_add(clock::now() + nanos))
}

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

/// `select` as a `poll`. `None` if the kernel can answer alone.
unsafe fn select_ours(
    count: c_int,
    sets: [*mut fd_set; 3],
    deadline: Option<Nanos>,
    mask: *const sigset_t,
) -> Option<c_int> {
    const ASKED: [i16; 3] = [POLLIN, POLLOUT, POLLPRI];
    const ANSWERED: [i16; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];
    // Some programs pass sets larger than an `fd_set`.
    let bit = |set: usize, fd: c_int| {
        let words = Some(sets[set].cast::<c_ulong>()).filter(|words| !words.is_null())?;
        Some((words.add(fd as usize / 64), 1 << (fd % 64)))
    };
    let is_in = |set, fd| bit(set, fd).is_some_and(|(word, bit)| *word & bit != 0);
    let events = |fd| (0..3).filter(|&set| is_in(set, fd)).fold(0, |all, set| all | ASKED[set]);
    let count = count.min(libc::FD_SETSIZE.max(open_limit(count)) as c_int);
    (0..count).find(|&fd| table::has(fd) && events(fd) != 0)?;
    let all = (0..count).map(|fd| pollfd { fd, events: events(fd), revents: 0 });
    let mut fds: Vec<_> = all.filter(|it| it.events != 0).collect();
    let mut sources = Some(polling::sources(&fds)).filter(|sources| !sources.is_empty())?;
    let is_ready =
        |it: &pollfd, set: usize| it.events & ASKED[set] != 0 && it.revents & ANSWERED[set] != 0;
    let mut waited = fds.clone();
    loop {
        let result = polling::wait(&mut waited, &sources, deadline?, mask.as_ref());
        fds.iter_mut().zip(&waited).for_each(|(it, waited)| it.revents = waited.revents);
        match result {
            Err(error) => return Some(real::fail(error) as c_int),
            Ok(_) if fds.iter().any(|it| it.revents & POLLNVAL != 0) => {
                return Some(real::fail(Errno::BADF) as c_int);
            }
            Ok(1..) if !fds.iter().any(|it| (0..3).any(|set| is_ready(it, set))) => {
                // `poll` tells of hang-ups that none of the sets asks about.
                waited.iter_mut().filter(|it| it.revents != 0).for_each(|it| it.fd = -1);
                sources.retain(|(index, _)| waited[*index].fd >= 0);
            }
            Ok(_) => break,
        }
    }
    let mut ready = 0;
    for (it, set) in fds.iter().flat_map(|it| (0..3).map(move |set| (it, set))) {
        match bit(set, it.fd) {
            Some(_) if is_ready(it, set) => ready += 1,
            Some((word, bit)) => *word &= !bit,
            None => {}
        }
    }
    Some(ready)
}

/// The kernel reads sets only as far as descriptors exist, so `select(getdtablesize(), …)` works
/// with sets of the usual size. This finds how far that is.
fn open_limit(count: c_int) -> usize {
    if count as usize <= libc::FD_SETSIZE {
        return 0;
    }
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open = open.filter_map(|it| it.file_name().to_str()?.parse::<c_int>().ok());
    let visible = open.filter(|&fd| !matches!(table::get(fd), Some(Entry::Hidden)));
    visible.max().map_or(count as usize, |highest| highest as usize + 1)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    let precise = timeout.as_ref().map(|it| timespec {
        tv_sec: it.tv_sec.saturating_add(it.tv_usec / 1_000_000),
        tv_nsec: it.tv_usec % 1_000_000 * 1000,
    });
    let deadline = after(precise.as_ref());
    let Some(ready) = select_ours(count, [read, write, except], deadline, null()) else {
        return real::select(count, read, write, except, timeout);
    };
    if let Some(timeout) = timeout.as_mut()
        && let Some(left) = deadline.and_then(|deadline| clock::until(deadline, clock::now()))
    {
        *timeout = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
    }
    ready
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    select_ours(count, [read, write, except], after(timeout.as_ref()), mask)
        .unwrap_or_else(|| real::pselect(count, read, write, except, timeout, mask))
}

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
