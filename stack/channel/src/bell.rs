//! A stream socket as doorbell and proof of life.
//!
//! An eventfd would be a little cheaper, but its blocking mode is shared with the peer, which could
//! then hang whoever rings it. A socket's two ends are separate, and it reports the peer's death.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use offpath_os::poll::Event;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

/// The poller reports edges, so rings need reading only to keep the socket from filling. There is
/// at most one for each sleep, and the kernel's default buffer holds over 250.
const SLEEPS_PER_READ: u32 = 32;

#[derive(Debug)]
pub struct Doorbell {
    socket: OwnedFd,
    sleeps: u32,
    closed: bool,
}

impl Doorbell {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, sleeps: 0, closed: false }
    }

    pub fn ring(&self) {
        // A full socket means that the peer has stopped listening, a broken one that it has died.
        let _ = send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Call each time that the peer is asked to ring.
    #[inline]
    pub fn expect_ring(&mut self) {
        self.sleeps += 1;
        if self.sleeps == SLEEPS_PER_READ {
            self.drain();
        }
    }

    pub fn notify(&mut self, event: Event) {
        // The hang-up is checked by reading, since the event may be for an earlier socket.
        while event.hung_up && self.drain() {}
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Returns whether there was anything to read.
    fn drain(&mut self) -> bool {
        self.sleeps = 0;
        match recv(&self.socket, &mut [0u8; 1024], RecvFlags::DONTWAIT) {
            Ok((1.., _)) => return true,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.closed = true,
        }
        false
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
