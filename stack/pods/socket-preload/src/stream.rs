//! A socket that has a slot in shared memory.
//!
//! Each direction's bytes take up to three ways, one after the other:
//!
//! 1. The kernel, until the reader has joined and the writer has switched. Both count these bytes.
//! 2. Shared memory.
//! 3. The kernel again, once the connection is returning. The kernel then also gives the ends,
//!    errors and signals that a program expects.

mod blocking;
mod readiness;
mod receive;
mod returning;
mod send;

use std::ffi::c_short;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use libc::{POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM};
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_os::tcp::Counters;
use offpath_socket_memory::lock::{self, Held};
use offpath_socket_memory::{Endpoint, bell};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::sockopt;

pub use self::blocking::Blocking;
pub use self::readiness::Progress;
pub use self::returning::Escape;
use crate::broker::{self, Identity, Slot};
use crate::hidden::Hidden;
use crate::socket::{self, Socket};
use crate::tripwire::Watch;
use crate::{Result, borrow, process};

pub const INPUT: c_short = POLLIN | POLLRDNORM;
pub const OUTPUT: c_short = POLLOUT | POLLWRNORM;

/// A direction that is still on the kernel after this many calls is not going to leave it.
const KERNEL_CALLS: u32 = 512;

/// As long as they wait for each other.
const BROKERS_SILENCE: Nanos = 10 * SECOND;

pub struct Stream {
    /// Unique in this process.
    pub id: u32,
    pub socket: Arc<Socket>,
    pub identity: Identity,
    endpoint: Endpoint,
    bell: Hidden,
    tap: Hidden,
    watch: Watch,
    /// The connection has returned, and the slot may be another's.
    is_over: AtomicBool,
    /// It has just left unread input for a writer on another kernel to move.
    has_let_input_go: AtomicBool,
    /// In shared memory, by their weight. Threads may lose each other's.
    calls: AtomicU64,
    kernel_calls: AtomicU32,
    blocked: Mutex<Option<blocking::Blocked>>,
}

#[inline]
fn hold(word: &AtomicU32) -> Result<Held<'_>> {
    lock::hold(word, process::thread())
}

impl Stream {
    pub fn new(socket: Arc<Socket>, slot: Slot, fd: RawFd) -> Option<Arc<Self>> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (Slot { endpoint, bell, tap, identity }, id) = (slot, NEXT.fetch_add(1, Relaxed));
        sockopt::socket_cookie(borrow(fd)).ok().filter(|it| *it == identity.cookie)?;
        epoll::add(&tap, borrow(fd), EventData::new_u64(0), EventFlags::IN | EventFlags::RDHUP)
            .ok()?;
        endpoint.signs().attached.raise();
        let (is_over, has_let_input_go, calls, kernel_calls, blocked) = Default::default();
        let watch = Watch::new(id);
        Some(Arc::new(Self {
            id,
            socket,
            identity,
            endpoint,
            bell,
            tap,
            watch,
            is_over,
            has_let_input_go,
            calls,
            kernel_calls,
            blocked,
        }))
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over.load(Acquire)
    }

    #[inline]
    fn is_live(&self) -> bool {
        !self.is_over() && self.endpoint.is_current()
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    #[inline]
    fn count(&self, bytes: usize) {
        self.calls.store(self.calls() + socket::weight(bytes), Relaxed);
    }

    /// Call it with no lock held, after the kernel has served a direction that has yet to leave it.
    fn count_kernel_call(&self, fd: RawFd) {
        if self.kernel_calls.fetch_add(1, Relaxed) == KERNEL_CALLS {
            self.give_back(fd);
        }
    }

    /// Call it before each use. A program can close a descriptor, or write to it, by a system call
    /// of its own, and its peer can be killed. So the kernel is asked, unless it is known to have
    /// carried nothing.
    #[inline]
    pub fn is_still_at(&self, fd: RawFd) -> bool {
        let is_plain_to_see = self.socket.has_one_descriptor()
            && self.is_live()
            && !self.endpoint.is_returning()
            && self.endpoint.is_on_one_kernel()
            && self.endpoint.peer_signs().attached.is_raised();
        match is_plain_to_see {
            true => {
                self.watch.is_quiet() || self.watch.around(self.tap.as_fd(), || self.examine(fd))
            }
            false => self.examine(fd),
        }
    }

    pub fn is_at(&self, fd: RawFd) -> bool {
        sockopt::socket_cookie(borrow(fd)) == Ok(self.identity.cookie)
    }

    /// Asks the kernel, and acts on what it says. Returns whether `fd` is the socket.
    #[inline(never)]
    fn examine(&self, fd: RawFd) -> bool {
        if !self.is_at(fd) {
            return false;
        }
        if let Some(kernel) = self.is_live().then(|| Counters::of(borrow(fd))).flatten() {
            let (it, peer) = (&self.endpoint, self.endpoint.peer_signs());
            let has_stray_input =
                peer.switched.is_raised() && kernel.received > peer.kernel_sent.load(Acquire);
            let must_return = it.is_returning()
                || !kernel.is_established()
                || has_stray_input
                || it.has_stray_output(&kernel);
            if must_return && it.is_mirrored() {
                self.begin_returning();
                self.catch_up();
            }
            if must_return && it.is_current() {
                if kernel.has_peer_ended() {
                    self.note_hang_up();
                }
                self.go_on_returning(fd);
            }
        }
        true
    }

    /// Over RDMA, shared memory may be behind what the kernel has just said. A peer that has sealed
    /// its output and taken all its input has no more to say, however long its backlog takes to read.
    #[cold]
    fn catch_up(&self) {
        let it = &self.endpoint;
        if it.is_mirrored() && !(it.peer_signs().sealed.is_raised() && it.unread_by_peer() == 0) {
            let give_up = clock::now() + BROKERS_SILENCE;
            let has_hope = || clock::now() < give_up && broker::is_there();
            self.endpoint.catch_up(|| self.ring_peer(), has_hope);
        }
    }

    /// TCP resets a connection that is closed with input unread, which the peer's kernel did not
    /// see.
    fn note_hang_up(&self) {
        let (end, peer) = (self.endpoint.end(), self.endpoint.peer_signs());
        let is_closed = !end.hung_up.is_raised() && !peer.has_shut.is_raised();
        if is_closed && self.endpoint.unread_by_peer() > 0 && end.reset.raise() {
            self.keep_error(Errno::CONNRESET);
        }
        end.hung_up.raise();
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
    pub fn writes_to_memory(&self) -> bool {
        self.endpoint.signs().switched.is_raised() && !self.endpoint.is_returning()
    }

    /// Whether all input comes by shared memory.
    #[inline]
    fn reads_memory(&self) -> bool {
        self.endpoint.peer_signs().switched.is_raised()
            && !self.endpoint.is_returning()
            && self.kernel_backlog() == 0
    }

    /// The bytes that must come from the kernel before any from shared memory. The count holds once
    /// something has arrived there, so look at that first.
    #[inline]
    fn kernel_backlog(&self) -> usize {
        let sent = self.endpoint.peer_signs().kernel_sent.load(Acquire);
        sent.saturating_sub(self.endpoint.end().kernel_read.load(Relaxed)) as usize
    }

    /// Whether the next byte to read is in shared memory.
    #[inline]
    fn has_input(&self) -> bool {
        self.endpoint.unread() > 0 && self.kernel_backlog() == 0 && self.endpoint.may_read()
    }

    fn keep_error(&self, error: Errno) {
        if self.is_live() {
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
    pub fn pending_error(&self) -> Option<Errno> {
        match self.is_live() {
            true => self.take_error(),
            false => (!self.is_over()).then_some(Errno::CONNRESET),
        }
    }

    /// Gives the count of `FIONREAD`, from the kernel's. Bytes may be moving between the two.
    pub fn unread(&self, kernel: impl FnOnce() -> usize) -> usize {
        let _held = self.is_live().then(|| hold(&self.endpoint.end().read_lock));
        kernel() + if self.is_live() { self.endpoint.unread() } else { 0 }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.watch.end(&self.tap);
        socket::judge(self.calls());
    }
}
