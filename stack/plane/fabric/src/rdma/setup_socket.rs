//! The connection that a link was set up on.
//!
//! An idle queue pair never learns that its peer is gone, and one in error cannot tell its peer.
//! This connection does both, without a timer in the data path.

use std::io;
use std::os::fd::OwnedFd;

use offpath_os::poll::{Interest, Poller, Token, Watched};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

pub(crate) struct SetupSocket {
    socket: Watched<OwnedFd>,
    is_peer_ready: bool,
}

impl SetupSocket {
    /// Tells the peer that it may send. Until now, we could not have told whose its messages were.
    pub fn open(socket: OwnedFd, poller: &Poller, token: Token) -> io::Result<Self> {
        send(&socket, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        Ok(Self { socket: poller.watch(socket, token, Interest::Input)?, is_peer_ready: false })
    }

    pub fn is_peer_ready(&self) -> bool {
        self.is_peer_ready
    }

    /// Call it on an event for the token. An error ends the link.
    pub fn notify(&mut self) -> io::Result<()> {
        match recv(&*self.socket, &mut [0u8], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => self.is_peer_ready = true,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
