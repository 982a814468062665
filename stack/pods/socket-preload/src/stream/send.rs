//! Writing to a stream.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, iovec, msghdr};
use offpath_os::tcp::{self, Counters};
use offpath_socket_memory::Role;
use rustix::io::Errno;

use super::{Blocking, OUTPUT, Stream, hold};
use crate::buffers::Buffers;
use crate::socket::Direction;
use crate::{Result, borrow, process, real, time_limit};

impl Stream {
    /// `sendmsg`.
    #[inline]
    pub fn send(self: &Arc<Self>, fd: RawFd, mut from: Buffers, flags: c_int) -> Result<usize> {
        if from.has_null() {
            return Err(Errno::FAULT);
        }
        let mut blocking = Blocking::new(self, fd, OUTPUT, flags);
        let mut sent = 0;
        let error = loop {
            match self.try_send(blocking.fd, &mut from, flags) {
                Ok(count) => sent += count,
                Err(Errno::AGAIN) => {}
                Err(error) if sent > 0 => {
                    self.keep_error(error);
                    return Ok(sent);
                }
                Err(error) => break error,
            }
            if from.left() == 0 {
                return Ok(sent);
            }
            let is_in_memory = self.is_live() && self.writes_to_memory();
            if is_in_memory && blocking.is_likely() && time_limit::spin(|| self.endpoint.has_room())
            {
                continue;
            }
            // It is going to wait for room some way that would not see shared memory.
            if is_in_memory && !self.socket.is_awaited.load(Relaxed) && blocking.deadline().is_err()
            {
                self.give_back(blocking.fd);
            } else if let Err(error) = blocking.wait(sent > 0) {
                self.note_stall();
                break error;
            }
        };
        if sent == 0 && error == Errno::PIPE && flags & MSG_NOSIGNAL == 0 {
            process::raise_sigpipe();
        }
        if sent > 0 { Ok(sent) } else { Err(error) }
    }

    #[inline]
    fn try_send(&self, fd: RawFd, from: &mut Buffers, flags: c_int) -> Result<usize> {
        if !self.is_live() {
            return if self.is_over() { to_kernel(fd, from, flags) } else { Err(Errno::CONNRESET) };
        }
        let end = self.endpoint.end();
        let held = hold(&end.write_lock)?;
        if let Some(error) = self.take_error() {
            return Err(error);
        }
        if end.reset.is_raised() {
            return Err(Errno::PIPE);
        }
        if self.writes_to_memory() || self.switch(fd) {
            let count = self.endpoint.write(from.slices(), || self.ring_peer());
            from.advance(count);
            self.count(count);
            return Ok(count);
        }
        let sent = self.move_output(fd).and_then(|()| to_kernel(fd, from, flags));
        drop(held);
        sent.inspect(|_| self.count_kernel_call(fd))
    }

    /// Moves the output to shared memory, if the reader is ready. Call it with the write lock.
    #[cold]
    fn switch(&self, fd: RawFd) -> bool {
        let it = &self.endpoint;
        let is_ready = it.peer_signs().joined.is_raised()
            && !it.is_returning()
            && self.socket.is_clear(Direction::Output);
        let Some(kernel) = is_ready.then(|| Counters::of(borrow(fd))).flatten() else {
            return false;
        };
        // The reader's order rests on this count, so the kernel's two ways to give it must agree.
        let syn = u64::from(it.role() == Role::Client);
        let by_sequence =
            tcp::unacknowledged(borrow(fd)).map(|queued| kernel.acknowledged + queued);
        let is_sure = kernel.is_established() && by_sequence == kernel.written.checked_add(syn);
        if is_sure {
            it.signs().kernel_sent.store(kernel.written, Release);
            it.signs().switched.raise();
            // They may be waiting for room in the kernel.
            self.ring_own_waiters();
        }
        is_sure
    }

    /// After a short write, an edge-triggered waiter expects an event without asking for one.
    pub fn note_stall(&self) {
        if self.is_live() && self.writes_to_memory() {
            self.endpoint.end().stalls.fetch_add(1, Relaxed);
            self.endpoint.ask_for_room();
            if self.endpoint.has_room() {
                self.ring_own_waiters();
            }
        }
    }
}

fn to_kernel(fd: RawFd, from: &mut Buffers, flags: c_int) -> Result<usize> {
    let mut parts: Vec<iovec> = from.vectors(usize::MAX).collect();
    let flags = flags | MSG_DONTWAIT | MSG_NOSIGNAL;
    // SAFETY: the parts are the caller's own buffers.
    let count = unsafe { real::sendmsg(fd, &message(&mut parts), flags) };
    real::from_c(count).inspect(|&count| from.advance(count))
}

pub(super) fn message(parts: &mut [iovec]) -> msghdr {
    // SAFETY: all zeroes is a message with no address, parts or control data.
    let empty = unsafe { std::mem::zeroed() };
    msghdr { msg_iov: parts.as_mut_ptr(), msg_iovlen: parts.len(), ..empty }
}
