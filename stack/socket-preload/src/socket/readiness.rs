//! What a socket is ready for, by shared memory and by the kernel together.

use std::ffi::c_short;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use libc::{POLLERR, POLLHUP, POLLPRI, POLLRDHUP};
use offpath_os::clock::{self, Nanos};
use rustix::io::Errno;

use super::{INPUT, OUTPUT, Socket};
use crate::poll;

/// Changes whenever an edge-triggered waiter is due an event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub input: u64,
    pub stalls: u32,
    pub endings: [bool; 5],
}

impl Socket {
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

    /// When a waiter for `events` must look again though nothing has rung.
    pub fn alarm(&self, events: c_short) -> Nanos {
        let is_held = events & OUTPUT != 0 && self.head_start_left() == 0;
        if is_held { self.expected_until } else { clock::NEVER }
    }

    /// What to poll the real socket for, on behalf of a waiter for `events`.
    pub fn kernel_interest(&self, events: c_short) -> c_short {
        if !self.is_live() || self.endpoint.end().hung_up.is_raised() {
            return events;
        }
        let ignores_room = self.writes_to_memory() || self.head_start_left() == 0;
        POLLRDHUP | if ignores_room { events & !OUTPUT } else { events }
    }

    /// Polls the real socket.
    pub fn ask_kernel(&self, fd: RawFd) -> c_short {
        self.asked.store(clock::now(), Relaxed);
        self.peer_closes.store(self.endpoint.peer_signs().closes.load(Acquire), Relaxed);
        let kernel = poll::now(fd, INPUT | OUTPUT | POLLPRI | POLLRDHUP);
        self.hear_kernel(fd, kernel);
        kernel
    }

    /// Takes note of the real socket's poll events.
    pub fn hear_kernel(&self, fd: RawFd, kernel: c_short) {
        let (end, peer) = (self.endpoint.end(), self.endpoint.peer_signs());
        let is_news = kernel & (POLLRDHUP | POLLHUP) != 0 && !end.hung_up.is_raised();
        if !is_news || !self.is_live() || !self.is_at(fd) {
            return;
        }
        let is_closed = !peer.sent_fin.is_raised() && !self.endpoint.signs().sent_fin.is_raised();
        if is_closed && self.endpoint.unread_by_peer() > 0 && end.reset.raise() {
            self.keep_error(if peer.shut_write.is_raised() {
                Errno::PIPE
            } else {
                Errno::CONNRESET
            });
        }
        end.hung_up.raise();
    }

    /// The socket's poll events, given the real socket's.
    pub fn events(&self, kernel: c_short) -> c_short {
        const ENDED: c_short = INPUT | OUTPUT | POLLRDHUP | POLLHUP;
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let when = |condition: bool, events: c_short| if condition { events } else { 0 };
        if self.is_plain() {
            return kernel;
        }
        if !self.endpoint.is_current() {
            return ENDED | POLLERR;
        }
        let error = when(end.error.load(Relaxed) != 0, POLLERR);
        if end.reset.is_raised() {
            return ENDED | error;
        }
        let (has_finished, has_input) = (self.peer_has_finished(), self.endpoint.unread() > 0);
        let is_in_order = self.kernel_backlog() == 0;
        let is_read_shut = kernel & POLLRDHUP != 0
            || signs.shut_read.is_raised()
            || (has_finished && (is_in_order || kernel & INPUT != 0));
        let is_write_shut = signs.shut_write.is_raised();
        let has_room = if self.writes_to_memory() {
            self.endpoint.has_room()
        } else {
            kernel & OUTPUT != 0 && self.head_start_left() > 0
        };
        (kernel & !OUTPUT)
            | error
            | when(has_input && is_in_order, INPUT)
            | when(is_read_shut, INPUT | POLLRDHUP)
            | when(has_room || is_write_shut, OUTPUT)
            | when(is_read_shut && is_write_shut, POLLHUP)
    }

    pub fn progress(&self) -> Progress {
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let endings = [
            self.endpoint.is_current(),
            self.peer_has_finished(),
            end.reset.is_raised(),
            signs.shut_read.is_raised(),
            signs.shut_write.is_raised(),
        ];
        Progress { input: self.endpoint.arrived(), stalls: end.stalls.load(Relaxed), endings }
    }
}
