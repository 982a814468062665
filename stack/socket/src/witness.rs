//! Tells whether a socket still exists.
//!
//! The broker cannot keep a socket, or closing it would send no FIN. It keeps an epoll instance
//! with the socket in it. That holds no reference, and the kernel empties it when the last
//! descriptor closes, in whichever process and by whatever means.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// It becomes readable when the socket's peer hangs up.
pub struct Witness(OwnedFd);

impl Witness {
    pub fn of(socket: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket, EventData::new_u64(0), EventFlags::RDHUP)?;
        Ok(Self(epoll))
    }

    pub fn exists(&self) -> bool {
        let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()));
        // When in doubt, its memory is not given to another.
        about.map_or(true, |about| about.contains("tfd:"))
    }

    /// While this holds, no other socket can have its addresses.
    pub fn is_open(&self) -> bool {
        let mut events = [MaybeUninit::uninit()];
        let heard = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        let is_over = |event: &epoll::Event| { event.flags }.contains(EventFlags::HUP);
        !heard.is_ok_and(|(heard, _)| heard.iter().any(is_over)) && self.exists()
    }
}

impl AsFd for Witness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
