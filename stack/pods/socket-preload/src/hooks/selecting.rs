//! `select` and `pselect`.

use std::ffi::{c_int, c_ulong};
use std::ptr::null;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd, sigset_t, timespec,
    timeval,
};
use offpath_os::clock::{self, Nanos};
use rustix::io::Errno;

use super::deadlines::after;
use crate::socket::InKernel;
use crate::table::{self, Entry};
use crate::{poll, process, real};

/// `select` as a `poll`. `None` if the kernel can answer alone, for which `plain` must be kept.
unsafe fn select_ours(
    count: c_int,
    sets: [*mut fd_set; 3],
    deadline: Option<Nanos>,
    mask: *const sigset_t,
    plain: &mut Vec<InKernel>,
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
    process::is_active().then_some(())?;
    let count = count.min(libc::FD_SETSIZE.max(open_limit(count)) as c_int);
    (0..count).find(|&fd| table::has(fd) && events(fd) != 0)?;
    let all = (0..count).map(|fd| pollfd { fd, events: events(fd), revents: 0 });
    let mut fds: Vec<_> = all.filter(|it| it.events != 0).collect();
    let mut streams;
    (streams, *plain) = poll::streams(&fds);
    streams.first()?;
    let is_ready =
        |it: &pollfd, set: usize| it.events & ASKED[set] != 0 && it.revents & ANSWERED[set] != 0;
    let mut waited = fds.clone();
    loop {
        let result = poll::wait(&mut waited, &streams, deadline?, mask.as_ref());
        fds.iter_mut().zip(&waited).for_each(|(it, waited)| it.revents = waited.revents);
        match result {
            Err(error) => return Some(real::fail(error) as c_int),
            Ok(_) if fds.iter().any(|it| it.revents & POLLNVAL != 0) => {
                return Some(real::fail(Errno::BADF) as c_int);
            }
            Ok(1..) if !fds.iter().any(|it| (0..3).any(|set| is_ready(it, set))) => {
                // `poll` tells of hang-ups that none of the sets asks about.
                waited.iter_mut().filter(|it| it.revents != 0).for_each(|it| it.fd = -1);
                streams.retain(|(index, _)| waited[*index].fd >= 0);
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
    let mut plain = Vec::new();
    let Some(ready) = select_ours(count, [read, write, except], deadline, null(), &mut plain)
    else {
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
    select_ours(count, [read, write, except], after(timeout.as_ref()), mask, &mut Vec::new())
        .unwrap_or_else(|| real::pselect(count, read, write, except, timeout, mask))
}
