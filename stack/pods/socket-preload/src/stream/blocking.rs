//! The waiting of one read or write, by the socket's blocking mode and timeout.

use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, PoisonError};

use offpath_os::clock::{self, NEVER, Nanos};
use offpath_os::fork::Origin;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::sockopt::{self, Timeout};

use super::{INPUT, Stream};
use crate::hidden::Hidden;
use crate::poll;
use crate::{Result, borrow, process};

/// The calls that are waiting on a socket. In the kernel they would keep it open, were another
/// thread to close it. Here a duplicate stands in.
pub struct Blocked {
    origin: Origin,
    calls: usize,
    stand_in: Option<Hidden>,
}

impl Stream {
    /// Call it before the kernel's `close`. Returns whether calls are waiting.
    pub fn outlive(&self, fd: RawFd) -> bool {
        if let Ok(mut blocked) = self.blocked.try_lock()
            && let Some(blocked) = blocked.as_mut().filter(|it| !it.origin.is_inherited())
        {
            if blocked.stand_in.is_none() && self.is_at(fd) {
                blocked.stand_in = fcntl_dupfd_cloexec(borrow(fd), 0).and_then(Hidden::new).ok();
            }
            return true;
        }
        false
    }

    fn blocked(&self) -> MutexGuard<'_, Option<Blocked>> {
        self.blocked.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Blocking<'a> {
    stream: &'a Arc<Stream>,
    /// It may change in a wait.
    pub fd: RawFd,
    events: c_short,
    flags: c_int,
    /// Set once it counts as blocked.
    deadline: Option<Nanos>,
}

impl<'a> Blocking<'a> {
    #[inline]
    pub fn new(stream: &'a Arc<Stream>, fd: RawFd, events: c_short, flags: c_int) -> Self {
        Self { stream, fd, events, flags, deadline: None }
    }

    /// A guess that needs no system call.
    #[inline]
    pub(super) fn is_likely(&self) -> bool {
        self.flags & libc::MSG_DONTWAIT == 0
            && self.stream.endpoint.end().was_nonblocking.load(Relaxed) == 0
    }

    /// `EAGAIN` if the call may not wait at all.
    pub(super) fn deadline(&mut self) -> Result<Nanos> {
        if let Some(deadline) = self.deadline {
            return Ok(deadline);
        }
        if self.flags & libc::MSG_DONTWAIT != 0 {
            return Err(Errno::AGAIN);
        }
        let is_nonblocking = fcntl_getfl(borrow(self.fd))?.contains(OFlags::NONBLOCK);
        self.stream.endpoint.end().was_nonblocking.store(is_nonblocking.into(), Relaxed);
        if is_nonblocking {
            return Err(Errno::AGAIN);
        }
        let which = if self.events == INPUT { Timeout::Recv } else { Timeout::Send };
        let timeout = sockopt::socket_timeout(borrow(self.fd), which)?.map_or(NEVER, clock::nanos);
        let mut blocked = self.stream.blocked();
        blocked.take_if(|blocked| blocked.origin.is_inherited());
        blocked
            .get_or_insert(Blocked { origin: Origin::here(), calls: 0, stand_in: None })
            .calls += 1;
        Ok(*self.deadline.insert(clock::now().saturating_add(timeout)))
    }

    /// As in the kernel, a signal ends a call that `has_moved` bytes or that has a timeout.
    pub fn wait(&mut self, has_moved: bool) -> Result<()> {
        let deadline = self.deadline()?;
        let restarts = || !has_moved && deadline == NEVER && process::restarts_after_signals();
        let mut fds = [libc::pollfd { fd: self.fd, events: self.events, revents: 0 }];
        let sources = [(0, self.stream.clone())];
        loop {
            match poll::wait(&mut fds, &sources, deadline, None) {
                Ok(0) => return Err(Errno::AGAIN),
                Ok(_) => break,
                Err(Errno::INTR) if restarts() => {}
                Err(error) => return Err(error),
            }
        }
        if !self.stream.is_at(self.fd) {
            let blocked = self.stream.blocked();
            let stand_in = blocked.as_ref().and_then(|blocked| blocked.stand_in.as_ref());
            self.fd = stand_in.ok_or(Errno::BADF)?.as_fd().as_raw_fd();
        }
        Ok(())
    }

    #[cold]
    fn finish(&self) {
        let last = self.stream.blocked().take_if(|blocked| {
            blocked.calls -= 1;
            blocked.calls == 0
        });
        drop(last);
    }
}

impl Drop for Blocking<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.deadline.is_some() {
            self.finish();
        }
    }
}
