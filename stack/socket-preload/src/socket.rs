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
mod readiness;
mod receive;
mod send;

use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use libc::{POLLHUP, POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM};
use offpath_os::clock::{self, Nanos};
use offpath_socket_memory::{Endpoint, Role, bell};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::sockopt;

pub use self::blocking::Blocking;
pub use self::readiness::Progress;
use crate::hidden::Hidden;
use crate::{Result, borrow, lock, real};

pub const INPUT: c_short = POLLIN | POLLRDNORM;
pub const OUTPUT: c_short = POLLOUT | POLLWRNORM;

/// Too short for the two system calls that close a descriptor and give its number to another file.
const MOMENT: Nanos = 400;
/// A write learns of a peer that went without a word, as a killed one does, from the kernel. It
/// asks after a pause this long, which is less than a process takes to die.
const PAUSE: Nanos = 20_000;
/// A writer that never pauses asks this often.
const CHECK_INTERVAL: Nanos = clock::MILLISECOND;

/// A client can outrun its server's `accept`, and would pour megabytes into the kernel. If that
/// server has the library, the socket counts as full after this much, for at most this long.
const HEAD_START: u64 = 16 << 10;
const GRACE: Nanos = 250 * clock::MILLISECOND;

pub struct Socket {
    /// Unique in this process.
    pub id: u32,
    /// The kernel's name for the socket.
    cookie: u64,
    endpoint: Endpoint,
    bell: Hidden,
    /// Until when it counts on its peer to join.
    expected_until: Nanos,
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

impl Socket {
    pub fn new(fd: RawFd, endpoint: Endpoint, bell: Hidden, expects_peer: bool) -> Option<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let expected_until = if expects_peer { clock::now() + GRACE } else { 0 };
        let (id, cookie) = (NEXT.fetch_add(1, Relaxed), sockopt::socket_cookie(borrow(fd)).ok()?);
        let (is_plain, seen_at, seen, asked, peer_closes, blocked) = Default::default();
        Some(Self {
            id,
            cookie,
            endpoint,
            bell,
            expected_until,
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
        if self.endpoint.role() == Role::Server && self.endpoint.peer_signs().joined.is_raised() {
            self.ring_peer();
        }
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

    #[inline]
    fn is_live(&self) -> bool {
        !self.is_plain() && self.endpoint.is_current()
    }

    #[inline]
    fn writes_to_memory(&self) -> bool {
        self.endpoint.peer_signs().joined.is_raised() && !self.endpoint.end().hung_up.is_raised()
    }

    /// How much more it may send through the kernel just now.
    #[inline]
    fn head_start_left(&self) -> usize {
        let (end, signs) = (self.endpoint.end(), self.endpoint.signs());
        let awaits_peer = !self.endpoint.peer_signs().joined.is_raised()
            && self.is_live()
            && !end.hung_up.is_raised()
            && !signs.shut_write.is_raised()
            && clock::now() < self.expected_until;
        let left = HEAD_START.saturating_sub(signs.kernel_sent.load(Relaxed));
        if awaits_peer { left as usize } else { usize::MAX }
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
