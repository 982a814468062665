//! `poll`, over descriptors of which some are ready by what is in shared memory.

use std::ffi::c_short;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, pollfd, sigset_t, timespec};
use offpath_os::clock::{self, NEVER, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::epoll::Epoll;
use crate::patience::{Patience, Step};
use crate::sleeper::Sleeper;
use crate::socket::Socket;
use crate::table::{self, Entry};
use crate::{Result, borrow, real};

/// Reported whether or not they were asked for.
pub const ALWAYS: c_short = POLLERR | POLLHUP | POLLNVAL;
/// How long a thread sleeps at a time if it cannot hear bells, having no descriptor left.
const DEAF_NAP: Nanos = clock::MILLISECOND;

pub enum Source {
    Socket(Arc<Socket>),
    Epoll(Arc<Epoll>),
}

/// The descriptors that the kernel cannot answer for alone, by their index.
pub fn sources(fds: &[pollfd]) -> Vec<(usize, Source)> {
    let source = |fd| match table::checked(fd)? {
        Entry::Socket(socket) if !socket.is_plain() => Some(Source::Socket(socket)),
        Entry::Epoll(epoll) if epoll.is_in_use() => Some(Source::Epoll(epoll)),
        _ => None,
    };
    fds.iter().enumerate().filter_map(|(index, it)| Some((index, source(it.fd)?))).collect()
}

/// The kernel's events for one descriptor, without waiting.
pub fn now(fd: RawFd, events: c_short) -> c_short {
    let mut fds =
        [PollFd::from_borrowed_fd(borrow(fd), PollFlags::from_bits_retain(events as u16))];
    let look = || rustix::event::poll(&mut fds, Some(&Timespec::default()));
    let _ = rustix::io::retry_on_intr(look);
    fds[0].revents().bits() as c_short
}

pub fn wait(
    fds: &mut [pollfd],
    sources: &[(usize, Source)],
    deadline: Nanos,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let mut patience = Patience::new(deadline, mask);
    let mut real = Vec::with_capacity(fds.len() + 1);
    let mut step = Step::Look;
    while step != Step::GiveUp {
        real.clear();
        real.extend_from_slice(fds);
        for (index, source) in sources {
            if let Source::Socket(socket) = source {
                real[*index].events = socket.kernel_interest(fds[*index].events);
            }
        }
        match step {
            Step::Sleep => sleep(fds, &mut real, sources, &patience)?,
            _ => ask_kernel(&mut real, Some(Duration::ZERO), &patience)?,
        }
        for (index, source) in sources {
            let pollfd { fd, revents: kernel, .. } = real[*index];
            real[*index].revents = match source {
                _ if kernel & POLLNVAL != 0 => kernel,
                Source::Socket(socket) => {
                    socket.hear_kernel(fd, kernel);
                    socket.events(kernel)
                }
                Source::Epoll(epoll) => epoll.events(fd),
            };
        }
        for (asked, answered) in fds.iter_mut().zip(&real) {
            asked.revents = answered.revents & (asked.events | ALWAYS);
        }
        match fds.iter().filter(|it| it.revents != 0).count() {
            0 => step = patience.step(),
            count => return Ok(count),
        }
    }
    Ok(0)
}

fn sleep(
    fds: &[pollfd],
    real: &mut Vec<pollfd>,
    sources: &[(usize, Source)],
    patience: &Patience,
) -> Result<()> {
    let mut sleeper = Sleeper::take().ok();
    let (mut alarm, mut naps) = (NEVER, Vec::new());
    for (index, source) in sources {
        let events = fds[*index].events;
        alarm = alarm.min(match source {
            Source::Socket(socket) => {
                let hears = sleeper.as_mut().is_some_and(|it| it.listen_to(socket).is_ok());
                let alarm = if hears { socket.alarm(events) } else { clock::now() + DEAF_NAP };
                socket.arm(events);
                // If its hold has ended since the real socket's events were chosen, choose again.
                let is_ready = socket.events(0) & (events | ALWAYS) != 0
                    || socket.kernel_interest(events) != real[*index].events;
                if is_ready { 0 } else { alarm }
            }
            Source::Epoll(_) if events & POLLIN == 0 => NEVER,
            Source::Epoll(epoll) => epoll.nap().map_or(0, |nap| naps.push_mut(nap).alarm),
        });
    }
    real.extend(sleeper.as_ref().map(|it| pollfd { fd: it.fd(), events: POLLIN, revents: 0 }));
    let result = ask_kernel(real, patience.left(alarm), patience);
    if let Some(mut sleeper) = sleeper {
        if real[fds.len()].revents != 0 {
            let is = |source: &Source, id| matches!(source, Source::Socket(it) if it.id == id);
            sleeper.clear(|id| sources.iter().any(|(_, source)| is(source, id)));
        }
        sleeper.put_back();
    }
    result
}

fn ask_kernel(fds: &mut [pollfd], timeout: Option<Duration>, patience: &Patience) -> Result<()> {
    let timeout =
        timeout.map(|it| timespec { tv_sec: it.as_secs() as _, tv_nsec: it.subsec_nanos().into() });
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |timeout| timeout);
    // SAFETY: the pointers are to `fds` and to values that outlive the call, or null.
    let count = unsafe { real::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, patience.mask()) };
    real::from_c(count as isize).map(drop)
}
