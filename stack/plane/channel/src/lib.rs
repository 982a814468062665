//! Descriptor channels between the processes of one node.
//!
//! ```
//! use offpath_channel::ChannelKind;
//! use offpath_os::poll::{Poller, Token};
//! use offpath_wire::Descriptor;
//!
//! let [left, right] = offpath_channel::pair(ChannelKind::Ring)?;
//! let poller = Poller::new()?;
//! let mut left = left.open(&poller, Token::new(0, 0))?;
//! let mut right = right.open(&poller, Token::new(0, 1))?;
//! left.send(Descriptor::done(7, Ok(())));
//! left.flush();
//! assert_eq!(right.recv()?.unwrap().id, 7);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod bell;
pub mod comch;
pub mod handshake;
mod ready;
mod ring;
mod skmsg;
mod socket;
mod tcp;
mod window;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

pub use bell::{BellEnd, Doorbell};
use offpath_os::poll::{Event, Interest, Poller, Token};
use offpath_ring::Side;
pub use offpath_wire::{ChannelKind, Handle};
use offpath_wire::{Descriptor, Malformed};
pub use ready::ReadySet;
use ring::RingChannel;
use socket::SocketChannel;
use window::WindowedChannel;

const COMCH_IS_REMOTE: &str = "Comch joins a host to its BlueField; on one machine, use `ring`";

/// Why a channel can no longer be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("the peer is gone")]
    Closed,
    #[error("the peer sent {0}")]
    Malformed(#[from] Malformed),
}

/// An ordered, two-way stream of descriptors. No method blocks, whatever the peer does.
///
/// Open one with [`End::open`], which also registers it with a poller.
pub trait Channel {
    /// Queues a descriptor. A polling peer may see it at once, a sleeping one after `flush`.
    fn send(&mut self, descriptor: Descriptor);

    /// Ends a batch of sends and receives, and wakes the peer if it needs that.
    fn flush(&mut self);

    /// The next descriptor. `Closed` comes only after all that the peer sent.
    fn recv(&mut self) -> Result<Option<Descriptor>, Broken>;

    /// How many descriptors wait on this side because the peer is not reading.
    fn backlog(&self) -> usize;

    /// Prepares to sleep on the poller. Returns false if there is work to do first.
    fn arm(&mut self) -> bool;

    /// Undoes `arm` after waking.
    fn disarm(&mut self);

    /// Takes an event from the poller. A stale or spurious one does no harm.
    fn notify(&mut self, event: Event);

    /// Arms it for as long as a [`ReadySet`] leaves it alone, unless it has work.
    fn park(&mut self) -> bool {
        self.flush();
        self.backlog() == 0 && self.arm()
    }
}

/// Both ends of a new channel.
pub fn pair(kind: ChannelKind) -> io::Result<[End; 2]> {
    let [first, second] = match kind {
        ChannelKind::Ring => {
            let (memory, [first, second]) = (ring::create_memory()?, BellEnd::pair()?);
            let join = |bell: BellEnd, memory| bell.0.into_iter().chain([memory]).collect();
            [join(first, memory.try_clone()?), join(second, memory)]
        }
        ChannelKind::Socket => {
            <[_; 2]>::from(UnixStream::pair()?).map(|socket| vec![socket.into()])
        }
        ChannelKind::Tcp => tcp::pair()?.map(|socket| vec![socket.into()]),
        ChannelKind::SkMsg => skmsg::pair()?,
        ChannelKind::ComchEvent | ChannelKind::ComchPoll => {
            return Err(io::Error::other(COMCH_IS_REMOTE));
        }
    };
    let end = |is_first, fds| End { handle: Handle { kind, is_first, comch: None }, fds };
    Ok([end(true, first), end(false, second)])
}

/// One end of a channel, in the form in which it travels to the process that will use it.
#[derive(Debug)]
pub struct End {
    pub handle: Handle,
    pub fds: Vec<OwnedFd>,
}

impl End {
    /// Either end of the channel that a TCP connection becomes.
    pub fn over_tcp(socket: OwnedFd) -> Self {
        Self {
            handle: Handle { kind: ChannelKind::Tcp, is_first: false, comch: None },
            fds: vec![socket],
        }
    }

    pub fn borrow_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.fds.iter().map(AsFd::as_fd).collect()
    }

    /// Events for `token` must then be passed to [`Channel::notify`].
    pub fn open(self, poller: &Poller, token: Token) -> io::Result<Box<dyn Channel>> {
        let side = if self.handle.is_first { Side::First } else { Side::Second };
        let mut fds = self.fds.into_iter();
        let mut next = || fds.next().ok_or_else(|| io::Error::other("out of file descriptors"));
        Ok(match self.handle.kind {
            ChannelKind::Ring => {
                let bell = BellEnd([next()?, next()?, next()?]).open(poller, token)?;
                Box::new(RingChannel::new(bell, next()?, side)?)
            }
            kind @ (ChannelKind::ComchEvent | ChannelKind::ComchPoll) => {
                let invitation = self.handle.comch.ok_or(io::Error::other(COMCH_IS_REMOTE))?;
                comch::connect(kind, invitation, next()?, poller, token)?
            }
            kind @ (ChannelKind::Tcp | ChannelKind::SkMsg) => {
                let socket =
                    SocketChannel::new(poller.watch(next()?, token, Interest::BothEdges)?);
                let map = (kind == ChannelKind::SkMsg).then(next).transpose()?;
                Box::new(WindowedChannel::new(socket, map))
            }
            ChannelKind::Socket => {
                Box::new(SocketChannel::new(poller.watch(next()?, token, Interest::BothEdges)?))
            }
        })
    }
}
