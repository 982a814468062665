//! What a stream is ready for, by shared memory and by the kernel together.

use std::ffi::c_short;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLERR, POLLHUP, POLLPRI, POLLRDHUP};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};

use super::{INPUT, OUTPUT, Stream};
use crate::poll;

/// Nothing tells a returning stream that the peer has let go of a lock.
const RETRY: Nanos = 20 * MILLISECOND;

/// Changes whenever an edge-triggered waiter is due an event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub input: u64,
    pub stalls: u32,
    pub endings: [bool; 3],
}

impl Stream {
    /// Asks for the bell to ring when one of `events` may have come. Look again before sleeping.
    pub fn arm(&self, events: c_short) {
        if !self.is_live() {
            return;
        }
        if events & INPUT != 0 {
            self.endpoint.ask_for_data();
        }
        if events & OUTPUT != 0 && self.writes_to_memory() && !self.endpoint.has_room() {
            self.endpoint.ask_for_room();
        }
    }

    /// When a waiter must look again though nothing has rung.
    pub fn alarm(&self) -> Nanos {
        if self.has_to_move() { clock::now() + RETRY } else { NEVER }
    }

    pub fn has_to_move(&self) -> bool {
        self.is_live() && self.endpoint.must_move() && !self.endpoint.end().reset.is_raised()
    }

    /// Whether shared memory alone answers for `events`, until the kernel has news.
    #[inline]
    pub fn is_settled(&self, events: c_short) -> bool {
        self.is_live()
            && !self.endpoint.is_returning()
            && (events & OUTPUT == 0 || self.writes_to_memory())
    }

    /// What to poll the real socket for, on behalf of a waiter for `events`.
    pub fn kernel_interest(&self, events: c_short) -> c_short {
        let it = &self.endpoint;
        match self.is_live() {
            true if self.has_to_move() => events & !OUTPUT | if it.may_move() { OUTPUT } else { 0 },
            true if self.writes_to_memory() => events & !OUTPUT | POLLRDHUP,
            true if !it.is_returning() => events | POLLRDHUP,
            _ => events,
        }
    }

    /// Polls the real socket.
    pub fn ask_kernel(&self, fd: RawFd) -> c_short {
        let kernel = poll::now(fd, INPUT | OUTPUT | POLLPRI | POLLRDHUP);
        self.hear_kernel(fd, kernel);
        kernel
    }

    /// Takes note of the real socket's poll events.
    #[inline]
    pub fn hear_kernel(&self, fd: RawFd, kernel: c_short) {
        let has_ended = kernel & (POLLRDHUP | POLLHUP | POLLERR) != 0;
        if self.is_live()
            && (has_ended
                || self.endpoint.is_returning()
                || (kernel & INPUT != 0 && self.reads_memory()))
        {
            self.examine(fd);
        }
    }

    /// As `events`, where input may have moved to the kernel since that was asked.
    #[inline]
    pub fn events_since(&self, fd: RawFd, kernel: c_short) -> c_short {
        let events = self.events(kernel);
        let may_have_moved =
            events & INPUT == 0 && (self.is_over() || self.endpoint.is_returning());
        if may_have_moved { events | poll::now(fd, INPUT) & INPUT } else { events }
    }

    /// The socket's poll events, given the real socket's.
    #[inline]
    pub fn events(&self, kernel: c_short) -> c_short {
        const ENDED: c_short = INPUT | OUTPUT | POLLRDHUP | POLLHUP;
        let end = self.endpoint.end();
        let when = |condition: bool, events: c_short| if condition { events } else { 0 };
        if !self.is_live() {
            return if self.is_over() { kernel } else { ENDED | POLLERR };
        }
        let error = when(end.error.load(Relaxed) != 0, POLLERR);
        if end.reset.is_raised() {
            return ENDED | error;
        }
        let has_room = match self.writes_to_memory() {
            true => self.endpoint.has_room(),
            false => kernel & OUTPUT != 0 && !self.endpoint.must_move(),
        };
        (kernel & !OUTPUT) | error | when(self.has_input(), INPUT) | when(has_room, OUTPUT)
    }

    #[inline]
    pub fn progress(&self) -> Progress {
        let (it, end) = (&self.endpoint, self.endpoint.end());
        let endings = [it.is_current(), end.reset.is_raised(), it.may_read()];
        Progress { input: it.arrived(), stalls: end.stalls.load(Relaxed), endings }
    }
}
