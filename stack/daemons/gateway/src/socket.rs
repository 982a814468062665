//! The socket layer under HTTP: the kernel's, or F-Stack's. Neither blocks, and both report edges.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use offpath_fstack as fstack;
use offpath_os::poll::{Event, Interest, Poller, Token};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags};

pub(crate) enum Listener {
    Kernel(OwnedFd),
    FStack(fstack::Listener),
}

impl Listener {
    pub const TOKEN: Token = Token::new(crate::LISTENER, 0);

    pub fn watch(&self, poller: &Poller) -> io::Result<()> {
        let Self::Kernel(fd) = self else { return Ok(()) };
        rustix::io::ioctl_fionbio(fd, true)?;
        poller.add(fd, Self::TOKEN, Interest::InputEdge)
    }

    /// For all the workers, and for the supervisor's copy, on which clients would otherwise queue.
    pub fn refuse_more(&self) {
        if let Self::Kernel(listener) = self {
            let _ = net::shutdown(listener, Shutdown::Read);
        }
    }

    /// The socket's events come under `token`, from `poller` or from [`poll`](Self::poll).
    pub fn accept(&self, poller: &Poller, token: Token) -> Result<Socket, Errno> {
        match self {
            Self::Kernel(fd) => {
                let fd = net::accept_with(fd, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
                let _ = net::sockopt::set_tcp_nodelay(&fd, true);
                Socket::watch(fd, poller, token).map_err(|_| Errno::NOMEM)
            }
            Self::FStack(listener) => listener.accept(token).map(Socket::FStack),
        }
    }

    /// Appends the events that no poller reports.
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        if let Self::FStack(listener) = self {
            listener.poll(events);
        }
    }
}

pub(crate) enum Socket {
    Kernel(OwnedFd),
    FStack(fstack::Socket),
}

impl Socket {
    pub fn watch(fd: OwnedFd, poller: &Poller, token: Token) -> io::Result<Self> {
        poller.add(&fd, token, Interest::BothEdges).map(|()| Self::Kernel(fd))
    }

    /// Unspecified if the client has reset the connection already.
    pub fn peer(&self) -> IpAddr {
        match self {
            Self::Kernel(fd) => {
                let peer = net::getpeername(fd).ok().flatten();
                let peer = peer.and_then(|it| SocketAddr::try_from(it).ok());
                peer.map_or(Ipv4Addr::UNSPECIFIED.into(), |it| it.ip())
            }
            Self::FStack(socket) => socket.peer().into(),
        }
    }

    pub fn recv(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        match self {
            Self::Kernel(fd) => net::recv(fd, buffer, RecvFlags::empty()).map(|(count, _)| count),
            Self::FStack(socket) => socket.recv(buffer),
        }
    }

    pub fn send(&self, parts: [&[u8]; 2]) -> Result<usize, Errno> {
        match self {
            Self::Kernel(fd) => {
                let control = &mut SendAncillaryBuffer::default();
                net::sendmsg(fd, &parts.map(IoSlice::new), control, SendFlags::NOSIGNAL)
            }
            Self::FStack(socket) => socket.send(parts),
        }
    }

    pub fn finish_sending(&self) {
        match self {
            Self::Kernel(fd) => drop(net::shutdown(fd, Shutdown::Write)),
            Self::FStack(socket) => socket.finish_sending(),
        }
    }
}
