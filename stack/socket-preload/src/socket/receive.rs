//! Reading from a socket.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLERR, POLLHUP, POLLRDHUP, iovec};
use offpath_os::clock;
use rustix::io::Errno;

use super::{Blocking, INPUT, Socket};
use crate::buffers::Buffers;
use crate::{Result, lock, patience, real};

impl Socket {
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
            if self.endpoint.unread() == 0 && self.is_settled() && blocking.is_likely() {
                patience::spin(|| self.endpoint.unread() > 0);
            }
            let stop = match self.try_receive(blocking.fd, &mut to, flags) {
                Ok(count) => {
                    received += count;
                    if count == 0 || to.left() == 0 || flags & MSG_WAITALL == 0 {
                        self.note_use(blocking.fd);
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
            let is_plain = self.is_plain();
            return if is_plain {
                from_kernel(fd, to, usize::MAX, flags)
            } else {
                Err(Errno::CONNRESET)
            };
        }
        let _held = lock::hold(&self.endpoint.end().read_lock)?;
        if self.endpoint.unread() > 0 && self.kernel_backlog() == 0 {
            return Ok(self.read_memory(to, flags));
        }
        self.read_with_kernel(fd, to, flags)
    }

    /// Whatever the kernel or the peer's flags say came after all that is in shared memory by
    /// then. So they are looked at first, and heeded last.
    fn read_with_kernel(&self, fd: RawFd, to: &mut Buffers, flags: c_int) -> Result<usize> {
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let has_finished = self.peer_has_finished();
        let kernel = self.ask_kernel(fd);
        let has_input = self.endpoint.unread() > 0;
        let backlog = self.kernel_backlog();
        if has_input && backlog == 0 {
            return Ok(self.read_memory(to, flags));
        }
        if kernel & (INPUT | POLLERR | POLLHUP) != 0 {
            match from_kernel(fd, to, if has_input { backlog } else { usize::MAX }, flags) {
                Ok(count @ 1..) => {
                    self.note_kernel_input(count, flags);
                    let goes_on = has_input && count == backlog;
                    return Ok(count + if goes_on { self.read_memory(to, flags) } else { 0 });
                }
                Err(Errno::AGAIN) => {}
                _ if end.reset.is_raised() || has_finished => return self.end_of_input(),
                ending => return ending.and_then(|_| self.end_of_input()),
            }
        }
        if (has_finished && backlog == 0) || signs.shut_read.is_raised() {
            return self.end_of_input();
        }
        Err(Errno::AGAIN)
    }

    /// After an orderly end, TCP keeps an error for the next write.
    fn end_of_input(&self) -> Result<usize> {
        if self.peer_has_finished() { Ok(0) } else { self.take_error().map_or(Ok(0), Err) }
    }

    fn note_kernel_input(&self, count: usize, flags: c_int) {
        if flags & MSG_PEEK == 0 {
            self.endpoint.end().kernel_read.fetch_add(count as u64, Relaxed);
        }
        // A peer with the library joins before it can send.
        let has_library = self.endpoint.peer_signs().joined.is_raised();
        if !has_library && !self.endpoint.signs().shut_read.is_raised() {
            self.is_plain.store(true, Relaxed);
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
