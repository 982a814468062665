//! Reading from a stream.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLERR, POLLHUP, POLLRDHUP, iovec};
use offpath_os::clock;
use offpath_os::tcp::Counters;
use rustix::io::{Errno, ioctl_fionread};

use super::{Blocking, INPUT, Stream, hold};
use crate::buffers::Buffers;
use crate::socket::Direction;
use crate::{Result, borrow, poll, real, time_limit};

impl Stream {
    /// `recvmsg`, into buffers that are not empty.
    #[inline]
    pub fn receive(self: &Arc<Self>, fd: RawFd, to: Buffers, flags: c_int) -> Result<usize> {
        if to.has_null() && flags & MSG_TRUNC == 0 {
            return Err(Errno::FAULT);
        }
        if flags & (MSG_PEEK | MSG_WAITALL) == MSG_PEEK | MSG_WAITALL {
            return self.peek_all(fd, to, flags & !MSG_WAITALL);
        }
        self.receive_some(fd, to, flags)
    }

    #[inline]
    fn receive_some(self: &Arc<Self>, fd: RawFd, mut to: Buffers, flags: c_int) -> Result<usize> {
        let mut blocking = Blocking::new(self, fd, INPUT, flags);
        let mut received = 0;
        loop {
            if self.endpoint.unread() == 0
                && self.is_live()
                && self.reads_memory()
                && blocking.is_likely()
            {
                time_limit::spin(|| self.endpoint.unread() > 0);
            }
            let stop = match self.try_receive(blocking.fd, &mut to, flags) {
                Ok(count) => {
                    received += count;
                    if count == 0 || to.left() == 0 || flags & MSG_WAITALL == 0 {
                        return Ok(received);
                    }
                    continue;
                }
                Err(Errno::AGAIN) => blocking.wait(received > 0),
                Err(error) if received > 0 => {
                    self.keep_error(error);
                    Err(error)
                }
                Err(error) => Err(error),
            };
            if let Err(error) = stop {
                return if received > 0 { Ok(received) } else { Err(error) };
            }
        }
    }

    /// No event says that more has come while some is unread, so this rare call looks each
    /// millisecond.
    #[cold]
    fn peek_all(self: &Arc<Self>, fd: RawFd, to: Buffers, flags: c_int) -> Result<usize> {
        let deadline = Blocking::new(self, fd, INPUT, flags).deadline().unwrap_or(0);
        loop {
            let has_ended = self.events(self.ask_kernel(fd)) & (POLLRDHUP | POLLERR) != 0;
            let count = self.receive_some(fd, to.clone(), flags)?;
            // SAFETY: there is no descriptor to point to.
            let is_interrupted = || unsafe { real::poll(std::ptr::null_mut(), 0, 1) } < 0;
            if count == to.left() || has_ended || clock::now() >= deadline || is_interrupted() {
                return Ok(count);
            }
        }
    }

    #[inline]
    fn try_receive(&self, fd: RawFd, to: &mut Buffers, flags: c_int) -> Result<usize> {
        if !self.is_live() {
            let is_over = self.is_over();
            return if is_over {
                from_kernel(fd, to, usize::MAX, flags)
            } else {
                Err(Errno::CONNRESET)
            };
        }
        let held = hold(&self.endpoint.end().read_lock)?;
        if self.reads_memory() {
            return Some(self.read_memory(to, flags))
                .filter(|count| *count > 0)
                .ok_or(Errno::AGAIN);
        }
        let received = self.read_with_kernel(fd, to, flags);
        drop(held);
        if received.is_ok() && !self.endpoint.peer_signs().switched.is_raised() {
            self.count_kernel_call(fd);
        }
        received
    }

    /// An end that the kernel reports came after all that is in shared memory by then. So it is
    /// looked for first, and heeded last.
    #[inline(never)]
    fn read_with_kernel(&self, fd: RawFd, to: &mut Buffers, flags: c_int) -> Result<usize> {
        if self.endpoint.signs().joined.is_raised() {
            if let count @ 1.. = self.read_in_order(fd, to, flags) {
                // A short read must mean that there is no more, also from the kernel after a
                // return.
                let may_go_on =
                    to.left() > 0 && flags & MSG_PEEK == 0 && self.endpoint.is_returning();
                return Ok(count + if may_go_on { self.read_in_order(fd, to, flags) } else { 0 });
            }
            if poll::now(fd, POLLRDHUP) & (POLLRDHUP | POLLERR | POLLHUP) == 0 {
                return Err(Errno::AGAIN);
            }
            self.examine(fd);
            // Something else may have read from the kernel.
            self.count_kernel_input(fd);
            if let count @ 1.. = self.read_in_order(fd, to, flags) {
                return Ok(count);
            }
        }
        if !self.is_live() && !self.is_over() {
            return Err(Errno::CONNRESET);
        }
        match from_kernel(fd, to, usize::MAX, flags) {
            going_on @ (Ok(1..) | Err(Errno::AGAIN)) => going_on,
            _ if self.endpoint.end().reset.is_raised() => self.take_error().map_or(Ok(0), Err),
            ending => ending.and_then(|_| self.take_error().map_or(Ok(0), Err)),
        }
    }

    /// The kernel's bytes that come before those in shared memory, and then those.
    fn read_in_order(&self, fd: RawFd, to: &mut Buffers, flags: c_int) -> usize {
        // These were sent before anything that is not yet in shared memory at the next line.
        let queued = ioctl_fionread(borrow(fd)).unwrap_or(0) as usize;
        if queued > self.kernel_backlog() {
            self.catch_up();
            // A writer on another kernel counts the bytes that it moves only once it has sent them.
            self.nap_while(clock::now(), || {
                self.kernel_backlog() == 0
                    && self.endpoint.unread() > 0
                    && !self.endpoint.may_read()
            });
            if !self.endpoint.is_current() {
                return 0;
            }
        }
        let (has_memory, it) = (self.endpoint.unread() > 0, &self.endpoint);
        let (has_switched, backlog) = (it.peer_signs().switched.is_raised(), self.kernel_backlog());
        let most = match has_memory || (has_switched && !it.is_returning()) {
            true => queued.min(backlog),
            false => queued,
        };
        let count = if most > 0 { from_kernel(fd, to, most, flags).unwrap_or(0) } else { 0 };
        if flags & MSG_PEEK == 0 {
            it.end().kernel_read.fetch_add(count as u64, Relaxed);
        }
        let goes_on = has_memory && count == backlog && it.may_read();
        count + if goes_on { self.read_memory(to, flags) } else { 0 }
    }

    /// Takes the kernel's word for how much has been read from it. Call it with the read lock.
    fn count_kernel_input(&self, fd: RawFd) -> Option<()> {
        let before = Counters::of(borrow(fd))?;
        let queued = ioctl_fionread(borrow(fd)).ok()?;
        Counters::of(borrow(fd)).filter(|after| after.received == before.received)?;
        let read = before.received.checked_sub(queued + u64::from(before.has_peer_ended()))?;
        self.endpoint.end().kernel_read.fetch_max(read, Relaxed);
        Some(())
    }

    /// Lets the peer write to shared memory. Call it when the program waits for input through the
    /// library, which is the sign that it would be woken.
    #[inline]
    pub fn join(&self, fd: RawFd) {
        let it = &self.endpoint;
        if self.is_live()
            && !it.signs().joined.is_raised()
            && !it.is_returning()
            && self.socket.is_clear(Direction::Input)
            && let Ok(_held) = hold(&it.end().read_lock)
            && self.is_at(fd)
            && self.count_kernel_input(fd).is_some()
        {
            it.signs().joined.raise();
            if it.is_mirrored() {
                self.ring_peer();
            }
        }
    }

    #[inline]
    fn read_memory(&self, to: &mut Buffers, flags: c_int) -> usize {
        let is_peek = flags & MSG_PEEK != 0;
        let mut done = 0;
        while to.left() > 0 {
            let skip = if is_peek { done } else { 0 };
            let count = match flags & MSG_TRUNC {
                0 => self.endpoint.peek(skip, to.front()),
                _ => self.endpoint.unread().saturating_sub(skip).min(to.left()),
            };
            if count == 0 {
                break;
            }
            if !is_peek {
                self.endpoint.consume(count, || self.ring_peer());
            }
            to.advance(count);
            done += count;
        }
        self.count(done);
        done
    }
}

fn from_kernel(fd: RawFd, to: &mut Buffers, most: usize, flags: c_int) -> Result<usize> {
    let mut parts: Vec<iovec> = to.vectors(most).collect();
    let flags = flags & !MSG_WAITALL | MSG_DONTWAIT;
    // SAFETY: the parts are the caller's own buffers.
    let count = unsafe { real::recvmsg(fd, &mut super::send::message(&mut parts), flags) };
    real::from_c(count).inspect(|&count| to.advance(count))
}
