//! A TCP socket that has a slot in shared memory, and what state it is in.
//!
//! Each direction's bytes take up to three ways, one after the other:
//!
//! 1. The kernel, until the reader has joined. Both ends count these bytes.
//! 2. Shared memory.
//! 3. The kernel again, once it has reported the peer's FIN or RST. From there on the kernel gives
//!    the resets, errors and signals that a program expects.
//!
//! So that a FIN means that the peer is gone, a half-close is only a flag in shared memory.

mod blocking;
mod receive;
mod send;

use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM};
use offpath_os::clock::{self, Nanos};
use offpath_socket_memory::{Endpoint, bell};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::sockopt;

pub use self::blocking::Blocking;
use crate::hidden::Hidden;
use crate::{Result, borrow, lock, poll, real};

pub const INPUT: c_short = POLLIN | POLLRDNORM;
pub const OUTPUT: c_short = POLLOUT | POLLWRNORM;

/// Too short for the two system calls that close a descriptor and give its number to another file.
const MOMENT: Nanos = 400;
/// A write learns of a peer that went without a word, as a killed one does, from the kernel. It
/// asks after a pause this long, which is less than a process takes to die.
const PAUSE: Nanos = 20_000;
/// A writer that never pauses asks this often.
const CHECK_INTERVAL: Nanos = clock::MILLISECOND;

pub struct Socket {
    /// Unique in this process.
    pub id: u32,
    /// The kernel's name for the socket.
    cookie: u64,
    endpoint: Endpoint,
    bell: Hidden,
    /// The peer has no library and will never join.
    is_plain: AtomicBool,
    /// Under which number, and when, the socket was last known to be open.
    seen_at: AtomicI32,
    seen: AtomicU64,
    /// When the kernel was last asked about the peer, or zero if that is due again, and how many
    /// closes the peer had made then.
    asked: AtomicU64,
    peer_closes: AtomicU32,
    blocked: Mutex<Option<blocking::Blocked>>,
}

/// Changes whenever an edge-triggered waiter is due an event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub input: u64,
    pub stalls: u32,
    pub endings: [bool; 5],
}

impl Socket {
    pub fn new(fd: RawFd, endpoint: Endpoint, bell: Hidden) -> Option<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (id, cookie) = (NEXT.fetch_add(1, Relaxed), sockopt::socket_cookie(borrow(fd)).ok()?);
        let (is_plain, seen_at, seen, asked, peer_closes, blocked) = Default::default();
        Some(Self {
            id,
            cookie,
            endpoint,
            bell,
            is_plain,
            seen_at,
            seen,
            asked,
            peer_closes,
            blocked,
        })
    }

    pub fn join(&self) {
        self.endpoint.signs().joined.raise();
    }

    pub fn has_joined(&self) -> bool {
        self.endpoint.signs().joined.is_raised()
    }

    #[inline]
    pub fn is_plain(&self) -> bool {
        self.is_plain.load(Relaxed)
    }

    /// A program can close a descriptor by a system call of its own, which no hook sees. So the
    /// kernel is asked, except for a socket that was in use a moment ago.
    #[inline]
    pub fn is_still_at(&self, fd: RawFd) -> bool {
        let now = clock::now();
        let unused = now.saturating_sub(self.seen.load(Relaxed));
        if unused > PAUSE || now.saturating_sub(self.asked.load(Relaxed)) > CHECK_INTERVAL {
            self.asked.store(0, Relaxed);
        }
        (unused < MOMENT && self.seen_at.load(Relaxed) == fd) || self.is_at(fd)
    }

    pub fn is_at(&self, fd: RawFd) -> bool {
        sockopt::socket_cookie(borrow(fd)) == Ok(self.cookie)
    }

    #[inline]
    fn note_use(&self, fd: RawFd) {
        self.seen_at.store(fd, Relaxed);
        self.seen.store(clock::now(), Relaxed);
    }

    /// Call it after the kernel's `close`. The peer then asks its kernel before it writes again.
    pub fn note_close(&self) {
        if self.endpoint.is_current() {
            self.endpoint.signs().closes.fetch_add(1, Release);
        }
    }

    pub fn bell(&self) -> (BorrowedFd<'_>, EventFlags) {
        (self.bell.as_fd(), bell::edge(self.endpoint.role()))
    }

    fn ring_peer(&self) {
        bell::ring(&self.bell, self.endpoint.role().other());
    }

    fn ring_own_waiters(&self) {
        bell::ring(&self.bell, self.endpoint.role());
    }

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

    #[inline]
    fn is_live(&self) -> bool {
        !self.is_plain() && self.endpoint.is_current()
    }

    #[inline]
    fn writes_to_memory(&self) -> bool {
        self.endpoint.peer_signs().joined.is_raised() && !self.endpoint.end().hung_up.is_raised()
    }

    /// The bytes that must come from the kernel before any from shared memory. The count is final
    /// once something has arrived there, so look at that first.
    #[inline]
    fn kernel_backlog(&self) -> usize {
        let sent = self.endpoint.peer_signs().kernel_sent.load(Acquire);
        sent.saturating_sub(self.endpoint.end().kernel_read.load(Relaxed)) as usize
    }

    /// Whether the peer has half-closed without its kernel.
    fn peer_has_finished(&self) -> bool {
        let peer = self.endpoint.peer_signs();
        peer.shut_write.is_raised() && !peer.sent_fin.is_raised()
    }

    /// Whether the kernel has nothing to tell, short of the peer's end.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_live() && self.writes_to_memory() && self.kernel_backlog() == 0
    }

    /// What to poll the real socket for, on behalf of a waiter for `events`.
    pub fn kernel_interest(&self, events: c_short) -> c_short {
        if !self.is_live() || self.endpoint.end().hung_up.is_raised() {
            return events;
        }
        POLLRDHUP | if self.writes_to_memory() { events & !OUTPUT } else { events }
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
        let has_room =
            if self.writes_to_memory() { self.endpoint.has_room() } else { kernel & OUTPUT != 0 };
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

    fn keep_error(&self, error: Errno) {
        if self.endpoint.is_current() {
            self.endpoint.end().error.store(error.raw_os_error(), Relaxed);
        }
    }

    #[inline]
    fn take_error(&self) -> Option<Errno> {
        let error = &self.endpoint.end().error;
        let taken = if error.load(Relaxed) == 0 { 0 } else { error.swap(0, Relaxed) };
        (taken != 0).then(|| Errno::from_raw_os_error(taken.clamp(1, 4095)))
    }

    /// For `SO_ERROR`, where the kernel has none.
    pub fn pending_error(&self, fd: RawFd) -> Option<Errno> {
        self.ask_kernel(fd);
        if self.endpoint.is_current() { self.take_error() } else { Some(Errno::CONNRESET) }
    }

    /// For `FIONREAD`, beyond what the kernel holds.
    pub fn unread(&self) -> usize {
        if self.endpoint.is_current() { self.endpoint.unread() } else { 0 }
    }

    /// `how` is valid.
    pub fn shut_down(&self, fd: RawFd, how: c_int) -> Result<usize> {
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let kernel = self.ask_kernel(fd);
        if !self.endpoint.is_current() || end.reset.is_raised() {
            return Err(Errno::NOTCONN);
        }
        let _held = lock::hold(&end.write_lock)?;
        let was_over = signs.shut_write.is_raised() && self.peer_has_finished();
        let tells_kernel = kernel & POLLHUP != 0
            || how == libc::SHUT_RDWR
            || (how == libc::SHUT_WR && !self.writes_to_memory());
        if tells_kernel {
            signs.sent_fin.raise();
        }
        if how != libc::SHUT_WR {
            signs.shut_read.raise();
        }
        if how != libc::SHUT_RD {
            signs.shut_write.raise();
        }
        // SAFETY: it takes no pointer.
        let result = if tells_kernel { unsafe { real::shutdown(fd, how) } } else { 0 };
        let result = real::from_c(result as isize);
        self.note_close();
        self.ring_peer();
        self.ring_own_waiters();
        if was_over { Err(Errno::NOTCONN) } else { result }
    }
}
