//! `poll`, over descriptors of which some are ready by what is in shared memory.

use std::ffi::c_short;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, pollfd, sigset_t, timespec};
use offpath_os::clock::{self, NEVER, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::sleeper::Sleeper;
use crate::socket::{Direction, InKernel};
use crate::stream::{INPUT, OUTPUT, Stream};
use crate::table::{self, Entry};
use crate::time_limit::{Step, TimeLimit};
use crate::{Result, borrow, real};

/// Reported whether or not they were asked for.
pub const ALWAYS: c_short = POLLERR | POLLHUP | POLLNVAL;
/// How long a thread sleeps at a time if it cannot hear bells, having no descriptor left.
const DEAF_NAP: Nanos = clock::MILLISECOND;

/// The descriptors of a call that the kernel cannot answer for alone, by their index.
pub type Streams = Vec<(usize, Arc<Stream>)>;

/// Also gives the sockets that must stay with the kernel for as long as the call lasts.
pub fn streams(fds: &[pollfd]) -> (Streams, Vec<InKernel>) {
    let (mut streams, mut plain) = (Vec::new(), Vec::new());
    for (index, &pollfd { fd, events, .. }) in fds.iter().enumerate() {
        let Some(entry) = table::checked(fd) else { continue };
        entry.socket().inspect(|socket| socket.is_awaited.store(true, Relaxed));
        match entry {
            Entry::Stream(stream) => streams.push((index, stream)),
            Entry::Socket(socket) if !socket.is_barred() => {
                let directions = [(INPUT, Direction::Input), (OUTPUT, Direction::Output)];
                let asked = directions.into_iter().filter(|(kind, _)| events & kind != 0);
                match asked
                    .map(|(_, it)| socket.clone().enter(it))
                    .collect::<std::result::Result<Vec<_>, _>>()
                {
                    Ok(calls) => plain.extend(calls),
                    Err(stream) => streams.push((index, stream)),
                }
            }
            Entry::Epoll(epoll) => epoll.abandon(),
            _ => {}
        }
    }
    (streams, plain)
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
    streams: &[(usize, Arc<Stream>)],
    deadline: Nanos,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let mut time_limit = TimeLimit::new(deadline, mask);
    let mut real = Vec::with_capacity(fds.len() + 1);
    let is_ready =
        |(index, stream): &(usize, Arc<Stream>)| stream.events(0) & fds[*index].events != 0;
    let mut step = if streams.iter().any(is_ready) { Step::Look } else { time_limit.first_step() };
    while step != Step::GiveUp {
        real.clear();
        real.extend_from_slice(fds);
        for (index, stream) in streams {
            let pollfd { fd, events, .. } = fds[*index];
            if events & INPUT != 0 {
                stream.join(fd);
            }
            real[*index].events = stream.kernel_interest(events);
        }
        match step {
            Step::Sleep => sleep(fds, &mut real, streams, &time_limit)?,
            _ => ask_kernel(&mut real, Some(Duration::ZERO), &time_limit)?,
        }
        for (index, stream) in streams {
            let pollfd { fd, revents: kernel, .. } = real[*index];
            if kernel & POLLNVAL == 0 {
                stream.hear_kernel(fd, kernel);
                real[*index].revents = stream.events_since(fd, kernel);
            }
        }
        for (asked, answered) in fds.iter_mut().zip(&real) {
            asked.revents = answered.revents & (asked.events | ALWAYS);
        }
        match fds.iter().filter(|it| it.revents != 0).count() {
            0 => step = time_limit.step(),
            count => return Ok(count),
        }
    }
    Ok(0)
}

fn sleep(
    fds: &[pollfd],
    real: &mut Vec<pollfd>,
    streams: &[(usize, Arc<Stream>)],
    time_limit: &TimeLimit,
) -> Result<()> {
    let mut sleeper = Sleeper::take().ok();
    let mut alarm = NEVER;
    for (index, stream) in streams {
        let events = fds[*index].events;
        let hears = sleeper.as_mut().is_some_and(|it| it.listen_to(stream).is_ok());
        alarm = alarm.min(if hears { stream.alarm() } else { clock::now() + DEAF_NAP });
        stream.arm(events);
        // If it has changed its ways since the real socket's events were chosen, choose again.
        if stream.events(0) & (events | ALWAYS) != 0
            || stream.kernel_interest(events) != real[*index].events
        {
            alarm = 0;
        }
    }
    real.extend(sleeper.as_ref().map(|it| pollfd { fd: it.fd(), events: POLLIN, revents: 0 }));
    let result = ask_kernel(real, time_limit.left(alarm), time_limit);
    if let Some(mut sleeper) = sleeper {
        if real[fds.len()].revents != 0 {
            sleeper.clear(|id| streams.iter().any(|(_, stream)| stream.id == id));
        }
        sleeper.put_back();
    }
    result
}

fn ask_kernel(fds: &mut [pollfd], timeout: Option<Duration>, time_limit: &TimeLimit) -> Result<()> {
    let timeout =
        timeout.map(|it| timespec { tv_sec: it.as_secs() as _, tv_nsec: it.subsec_nanos().into() });
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |timeout| timeout);
    // SAFETY: the pointers are to `fds` and to values that outlive the call, or null.
    let count =
        unsafe { real::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, time_limit.mask()) };
    real::from_c(count as isize).map(drop)
}
