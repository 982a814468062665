//! Writing to a socket.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, iovec, msghdr};
use rustix::io::Errno;

use super::{Blocking, OUTPUT, Socket};
use crate::buffers::Buffers;
use crate::{Result, lock, patience, process, real};

impl Socket {
    /// `sendmsg`.
    #[inline]
    pub fn send(self: &Arc<Self>, fd: RawFd, mut from: Buffers, flags: c_int) -> Result<usize> {
        if from.has_null() {
            return Err(Errno::FAULT);
        }
        if self.asked.load(Relaxed) == 0
            || self.endpoint.peer_signs().closes.load(Acquire) != self.peer_closes.load(Relaxed)
        {
            self.ask_kernel(fd);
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
                self.note_use(blocking.fd);
                return Ok(sent);
            }
            let may_spin = self.is_settled() && blocking.is_likely();
            if !(may_spin && patience::spin(|| self.endpoint.has_room()))
                && let Err(error) = blocking.wait(sent > 0)
            {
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
            return if self.is_plain() {
                to_kernel(fd, from, usize::MAX, flags)
            } else {
                Err(Errno::CONNRESET)
            };
        }
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let _held = lock::hold(&end.write_lock)?;
        if let Some(error) = self.take_error() {
            return Err(error);
        }
        if end.reset.is_raised() || (signs.shut_write.is_raised() && !signs.sent_fin.is_raised()) {
            return Err(Errno::PIPE);
        }
        // First, as it has no limit once the peer has joined.
        let most = self.head_start_left();
        if self.writes_to_memory() && !signs.sent_fin.is_raised() {
            let count = self.endpoint.write(from.slices(), || self.ring_peer());
            from.advance(count);
            return Ok(count);
        }
        let count = to_kernel(fd, from, most, flags)?;
        if !end.hung_up.is_raised() {
            signs.kernel_sent.fetch_add(count as u64, Release);
        }
        Ok(count)
    }

    /// After a short write, an edge-triggered waiter expects an event without asking for one.
    pub fn note_stall(&self) {
        if self.is_live() {
            self.endpoint.end().stalls.fetch_add(1, Relaxed);
            self.endpoint.ask_for_room();
            // Before the peer has joined this always holds, so waiters learn of the alarm.
            if self.endpoint.has_room() {
                self.ring_own_waiters();
            }
        }
    }
}

fn to_kernel(fd: RawFd, from: &mut Buffers, most: usize, flags: c_int) -> Result<usize> {
    let mut parts: Vec<iovec> = from.vectors(most).collect();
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
