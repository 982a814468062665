//! A stream's way back to the kernel, and the reasons for taking it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use offpath_os::clock::{self, MILLISECOND, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;

use super::{INPUT, Stream, hold};
use crate::{Result, borrow, poll, real};

/// How long a `close` waits for a reader outside the library to make room for what is left.
const LINGER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// How long a step waits for the peer or the broker to take theirs, which is mostly far less.
const ANSWER: Nanos = 100 * MILLISECOND;
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// How likely a descriptor is to be read by something that cannot see shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Escape {
    /// It will only be written to that way.
    OutputOnly,
    /// A child gets it along with all others, and the program may well read on itself.
    Possible,
    Sure,
}

impl Stream {
    /// Begins the return. The socket may come back to shared memory later.
    pub fn give_back(&self, fd: RawFd) {
        if self.is_live() {
            self.begin_returning();
            self.examine(fd);
        }
    }

    pub(super) fn begin_returning(&self) {
        let it = &self.endpoint;
        if !it.signs().returning.is_raised() {
            // This fails only if the thread has the lock already.
            let _held = (!it.is_on_one_kernel()).then(|| hold(&it.end().read_lock));
            it.signs().returning.raise();
            self.has_let_input_go.store(!it.may_read() && it.unread() > 0, Relaxed);
            self.ring_peer();
            self.ring_own_waiters();
        }
    }

    /// Does as much of it as can be done now. `fd` is known to be the socket.
    pub(super) fn go_on_returning(&self, fd: RawFd) {
        let (it, end) = (&self.endpoint, self.endpoint.end());
        self.begin_returning();
        let move_own = || {
            if it.must_move()
                && !end.reset.is_raised()
                && let Ok(_held) = hold(&end.write_lock)
                && let Err(error) = self.move_output(fd)
                && error != Errno::AGAIN
            {
                self.keep_error(error);
            }
        };
        move_own();
        // The program may have been told that it can read, so the input must not seem to be gone.
        if self.has_let_input_go.swap(false, Relaxed) {
            self.nap_while(clock::now(), || {
                // The peer may be waiting here too.
                move_own();
                !self.has_input() && poll::now(fd, INPUT) == 0
            });
            if !self.is_live() {
                return;
            }
        }
        if it.is_drained() && !end.reset.is_raised() && end.error.load(Relaxed) == 0 {
            self.is_over.store(true, Release);
            self.ring_own_waiters();
        }
    }

    /// Call it with the write lock.
    pub(super) fn move_output(&self, fd: RawFd) -> Result<()> {
        let it = &self.endpoint;
        if !it.must_move() {
            return Ok(());
        }
        let moved = it.move_to_kernel(borrow(fd), || self.ring_own_waiters());
        if moved != Err(Errno::AGAIN) {
            if it.unread_by_peer() > 0 {
                it.signs().sealed.raise();
            }
            self.ring_peer();
        }
        if moved.is_ok() {
            self.own_up_to_stranded_output(fd);
        }
        moved
    }

    /// For before the kernel gets anything that must follow all output so far, such as a FIN.
    pub fn seal(&self, fd: RawFd) {
        self.give_back(fd);
        let it = &self.endpoint;
        if !it.is_on_one_kernel() {
            self.nap_while(clock::now(), || {
                it.must_move() && !it.may_move() && !it.end().hung_up.is_raised()
            });
            self.examine(fd);
        }
        let mut room = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::OUT)];
        let is_awaited =
            || it.peer_signs().may_have_escaped.is_raised() && !it.end().reset.is_raised();
        while self.is_live() && it.must_move() && is_awaited() {
            if rustix::event::poll(&mut room, Some(&LINGER)) == Ok(0) || !self.examine(fd) {
                break;
            }
        }
        if self.is_live() {
            let _held = hold(&it.end().write_lock);
            if it.signs().sealed.raise() {
                self.ring_peer();
                self.own_up_to_stranded_output(fd);
            }
        }
    }

    /// For a descriptor that will be used where the library cannot see it.
    pub fn escape(&self, fd: RawFd, escape: Escape) {
        if !self.is_at(fd) {
            return;
        }
        let signs = self.endpoint.signs();
        if self.is_live() && escape != Escape::OutputOnly {
            if escape == Escape::Sure {
                signs.has_escaped.raise();
            }
            signs.may_have_escaped.raise();
        }
        self.seal(fd);
    }

    /// Follows an `escape` at the time `since`. What has arrived should not seem to be gone.
    pub fn await_input(&self, fd: RawFd, escape: Escape, since: Nanos) {
        let it = &self.endpoint;
        if escape != Escape::OutputOnly && self.is_at(fd) {
            self.nap_while(since, || !it.is_input_final() && it.unread() > 0);
            if self.examine(fd) && self.is_live() && it.is_input_final() {
                own_up(fd, it.unread(), escape == Escape::Sure);
            } else if self.is_live() && escape == Escape::Sure && it.unread() > 0 {
                let count = it.unread();
                offpath_os::say!(
                    "{count} bytes of a connection will arrive when its peer next uses it"
                );
            }
        }
    }

    pub(super) fn nap_while(&self, since: Nanos, condition: impl Fn() -> bool) {
        while self.is_live() && condition() && clock::now() < since + ANSWER {
            let _ = rustix::thread::nanosleep(&NAP);
        }
    }

    fn own_up_to_stranded_output(&self, fd: RawFd) {
        let peer = self.endpoint.peer_signs();
        if peer.may_have_escaped.is_raised() && !self.endpoint.end().reset.is_raised() {
            own_up(fd, self.endpoint.unread_by_peer(), peer.has_escaped.is_raised());
        }
    }

    /// `how` is valid.
    pub fn shut_down(&self, fd: RawFd, how: c_int) -> Result<usize> {
        let is_reset = !self.endpoint.is_current() || self.endpoint.end().reset.is_raised();
        if !self.is_over() && is_reset {
            return Err(Errno::NOTCONN);
        }
        if how == libc::SHUT_RD {
            self.give_back(fd);
        } else if self.is_live() {
            self.endpoint.signs().has_shut.raise();
            self.seal(fd);
        }
        // SAFETY: it takes no pointer.
        real::from_c(unsafe { real::shutdown(fd, how) } as isize)
    }

    /// Call it before the kernel closes the connection's last descriptor.
    pub fn close(self: &Arc<Self>, fd: RawFd) {
        if self.is_at(fd) {
            self.seal(fd);
            self.socket.forget_records(self);
            self.leave(fd);
        }
    }

    /// Tells the broker that the slot is no longer needed, unless another process may need it.
    pub fn leave(&self, fd: RawFd) {
        self.watch.end(&self.tap);
        let _ = epoll::delete(&self.tap, borrow(fd));
        if !self.socket.holders.is_shared() && self.endpoint.is_current() {
            self.is_over.store(true, Release);
            self.endpoint.signs().has_left.raise();
        }
    }
}

/// For `count` bytes in shared memory that nobody can move to the kernel any more.
fn own_up(fd: RawFd, count: usize, is_reader_outside: bool) {
    if count > 0 && is_reader_outside {
        offpath_os::say!(
            "resetting a connection: {count} bytes are left in shared memory, and its reader cannot see them"
        );
        let _ = rustix::net::connect_unspec(borrow(fd));
    } else if count > 0 {
        offpath_os::say!(
            "a program inherits a connection of which {count} bytes can be read only by the one that started it"
        );
    }
}
