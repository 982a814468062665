//! A two-way doorbell that also proves that the peer is alive.
//!
//! Ringing is a write to an eventfd, which costs half of what a byte on a socket does. Whoever
//! holds an eventfd can make writes to it block, so the first end, which is the engine's, shares
//! its own only inside an epoll instance: the peer can wait for it but cannot get at it. An idle
//! socket reports the peer's death.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use offpath_os::poll::{Alarm, Event, Interest, Poller, Token, Watched};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

/// One end of a doorbell, not yet in use.
#[derive(Debug)]
pub struct BellEnd(pub [OwnedFd; 3]);

impl BellEnd {
    /// Nothing that the second end's holder does can block the first's.
    pub fn pair() -> io::Result<[Self; 2]> {
        let (first_life, second_life) = UnixStream::pair()?;
        let (towards_first, shield) = (Alarm::unwatched()?, Poller::new()?);
        let towards_second = Alarm::new(&shield, Token::new(0, 0))?;
        let copy = |fd: BorrowedFd| fd.try_clone_to_owned();
        Ok([
            Self([first_life.into(), towards_second.into(), copy(towards_first.as_fd())?]),
            Self([second_life.into(), towards_first.into(), copy(shield.as_fd())?]),
        ])
    }

    /// Events for `token` must then be passed to [`Doorbell::notify`].
    pub fn open(self, poller: &Poller, token: Token) -> io::Result<Doorbell> {
        let Self([life, theirs, ours]) = self;
        Ok(Doorbell {
            life: poller.watch(life, token, Interest::InputEdge)?,
            theirs: theirs.into(),
            _ours: poller.watch(ours, token, Interest::InputEdge)?,
            closed: false,
        })
    }
}

#[derive(Debug)]
pub struct Doorbell {
    life: Watched<OwnedFd>,
    theirs: Alarm,
    _ours: Watched<OwnedFd>,
    closed: bool,
}

impl Doorbell {
    pub fn ring(&self) {
        self.theirs.ring();
    }

    #[inline]
    pub fn notify(&mut self, event: Event) {
        // The event may be for an earlier user of the token, so the socket has the last word.
        if event.hung_up {
            self.closed |= recv(&*self.life, &mut [0u8], RecvFlags::DONTWAIT) != Err(Errno::AGAIN);
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}
