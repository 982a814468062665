//! Control connections: JSON messages, with descriptors attached, on Unix packet sockets.
//!
//! An address is a path, or `@name` for the abstract namespace.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_FDS: usize = 4;
const BACKLOG: i32 = 1024;

fn parse(address: &str) -> io::Result<SocketAddrUnix> {
    Ok(match address.strip_prefix('@') {
        Some(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        None => SocketAddrUnix::new(address)?,
    })
}

fn open(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind(address: &str) -> io::Result<Self> {
        let fd = open(SocketFlags::NONBLOCK)?;
        net::bind(&fd, &parse(address)?)?;
        net::listen(&fd, BACKLOG)?;
        Ok(Self(fd))
    }

    /// Never blocks.
    pub fn accept(&self) -> io::Result<Connection> {
        Ok(Connection(net::accept_with(&self.0, SocketFlags::CLOEXEC)?))
    }
}

/// A message and the descriptors that came with it.
pub type Received<T> = (T, Vec<OwnedFd>);

#[derive(Debug)]
pub struct Connection(OwnedFd);

impl Connection {
    /// Never blocks: a full backlog is `WouldBlock`.
    pub fn connect(address: &str) -> io::Result<Self> {
        let fd = open(SocketFlags::NONBLOCK)?;
        net::connect(&fd, &parse(address)?)?;
        rustix::io::ioctl_fionbio(&fd, false)?;
        Ok(Self(fd))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    /// Bounds [`send`](Self::send) and [`recv`](Self::recv), which then fail with `WouldBlock`.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        sockopt::set_socket_timeout(&self.0, Timeout::Recv, Some(timeout))?;
        Ok(sockopt::set_socket_timeout(&self.0, Timeout::Send, Some(timeout))?)
    }

    /// The user id of the process at the other end.
    pub fn peer_user(&self) -> io::Result<u32> {
        Ok(sockopt::socket_peercred(&self.0)?.uid.as_raw())
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_with(message, fds, SendFlags::empty())
    }

    /// For peers that may never read: fails with `WouldBlock` instead of waiting.
    pub fn try_send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_with(message, fds, SendFlags::DONTWAIT)
    }

    /// A closed connection is `UnexpectedEof`.
    pub fn recv<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        self.recv_with(RecvFlags::empty())
    }

    pub fn try_recv<T: DeserializeOwned>(&self) -> io::Result<Option<Received<T>>> {
        match self.recv_with(RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            other => other.map(Some),
        }
    }

    fn send_with(
        &self,
        message: &impl Serialize,
        fds: &[BorrowedFd],
        flags: SendFlags,
    ) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let flags = flags | SendFlags::NOSIGNAL;
        retry_on_intr(|| net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, flags))?;
        Ok(())
    }

    fn recv_with<T: DeserializeOwned>(&self, flags: RecvFlags) -> io::Result<Received<T>> {
        let peek = flags | RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| net::recv(&self.0, &mut [0u8; 0], peek))?;
        if len == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection"));
        }
        let mut bytes = vec![0; len];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        Ok((serde_json::from_slice(&bytes)?, fds))
    }
}

wraps_fd!(Listener);
wraps_fd!(Connection);
