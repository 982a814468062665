//! Control connections: JSON messages, with descriptors attached, on Unix packet sockets.
//!
//! An address is a path, or `@name` for the abstract namespace. `IP:PORT` reaches another kernel,
//! such as a DPU's, by TCP. There each message follows its length, has no descriptors, and can
//! be [encrypted](Connection::encrypt).

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cipher::Cipher;

const MAX_FDS: usize = 4;
const BACKLOG: i32 = 1024;
/// Giving up on the link between a host and its DPU restarts functions, so it takes a while.
const SILENCE: Duration = Duration::from_secs(10);
const PREFIX: usize = size_of::<u16>();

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

fn is_stream(socket: impl AsFd) -> bool {
    sockopt::socket_type(socket) == Ok(SocketType::STREAM)
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection")
}

#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind(address: &str) -> io::Result<Self> {
        if let Ok(address) = address.parse::<SocketAddr>() {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            net::listen(&listener, BACKLOG)?;
            // Accepted connections inherit this.
            crate::tcp::watch_over(&listener, SILENCE)?;
            return Ok(Self(listener.into()));
        }
        let fd = open(SocketFlags::NONBLOCK)?;
        net::bind(&fd, &parse(address)?)?;
        net::listen(&fd, BACKLOG)?;
        Ok(Self(fd))
    }

    /// Never blocks.
    pub fn accept(&self) -> io::Result<Connection> {
        Ok(net::accept_with(&self.0, SocketFlags::CLOEXEC)?.into())
    }
}

/// A message and the descriptors that came with it.
pub type Received<T> = (T, Vec<OwnedFd>);

#[derive(Debug)]
pub struct Connection(OwnedFd, OnceLock<Box<[Mutex<Cipher>; 2]>>);

const SENDING: usize = 0;
const RECEIVING: usize = 1;

impl Connection {
    /// Never blocks: a full backlog is `WouldBlock`. Over TCP, the first send waits for the peer
    /// and reports any failure to reach it.
    pub fn connect(address: &str) -> io::Result<Self> {
        let fd;
        if let Ok(address) = address.parse::<SocketAddr>() {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            fd = net::socket_with(family, SocketType::STREAM, flags, None)?;
            crate::tcp::watch_over(&fd, SILENCE)?;
            match net::connect(&fd, &address) {
                Err(Errno::INPROGRESS) => {}
                other => other?,
            }
        } else {
            fd = open(SocketFlags::NONBLOCK)?;
            net::connect(&fd, &parse(address)?)?;
        }
        rustix::io::ioctl_fionbio(&fd, false)?;
        Ok(fd.into())
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((one.into(), other.into()))
    }

    /// Bounds [`send`](Self::send) and [`recv`](Self::recv), which then fail with `WouldBlock`.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        sockopt::set_socket_timeout(&self.0, Timeout::Recv, Some(timeout))?;
        Ok(sockopt::set_socket_timeout(&self.0, Timeout::Send, Some(timeout))?)
    }

    /// Whether the peer may be on another kernel, which descriptors cannot reach.
    pub fn is_remote(&self) -> bool {
        is_stream(&self.0)
    }

    /// From the next message on, of a connection that [is remote](Self::is_remote).
    pub fn encrypt(&self, sending_key: [u8; 32], receiving_key: [u8; 32]) {
        let ciphers = [sending_key, receiving_key].map(|key| Mutex::new(Cipher::new(key)));
        self.1.set(Box::new(ciphers)).expect("a connection gets its keys once");
    }

    fn cipher(&self, direction: usize) -> Option<MutexGuard<'_, Cipher>> {
        Some(self.1.get()?[direction].lock().expect("no holder panics"))
    }

    /// The user id of the process at the other end.
    pub fn peer_user(&self) -> io::Result<u32> {
        Ok(sockopt::socket_peercred(&self.0)?.uid.as_raw())
    }

    /// Returns when there is something to read, or after `timeout`.
    pub fn await_input(&self, timeout: Duration) {
        use rustix::event::{PollFd, PollFlags, poll};
        let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.try_into().ok().as_ref());
    }

    pub fn peer_process(&self) -> io::Result<i32> {
        Ok(sockopt::socket_peercred(&self.0)?.pid.as_raw_pid())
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
        let mut bytes = serde_json::to_vec(message)?;
        let mut cipher = self.cipher(SENDING);
        if let Some(cipher) = &cipher {
            bytes = cipher.encrypt(&bytes);
        }
        if self.is_remote() {
            let len = u16::try_from(bytes.len()).ok().filter(|_| fds.is_empty());
            let len =
                len.ok_or_else(|| io::Error::other("this message cannot leave the kernel"))?;
            bytes.splice(..0, len.to_le_bytes());
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let flags = flags | SendFlags::NOSIGNAL;
        let send = || net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, flags);
        let sent = retry_on_intr(send)?;
        cipher.iter_mut().for_each(|cipher| cipher.number += 1);
        if sent < bytes.len() {
            return Err(io::Error::other("the peer took only part of a message"));
        }
        Ok(())
    }

    /// Takes one whole message and not a byte more, since a channel may follow on the stream.
    fn recv_from_stream(&self, flags: RecvFlags) -> io::Result<Vec<u8>> {
        let fill = |bytes: &mut [u8], more| {
            let flags = flags | more | RecvFlags::WAITALL;
            match retry_on_intr(|| net::recv(&self.0, &mut *bytes, flags))?.0 {
                0 => Err(closed()),
                count if count < bytes.len() => Err(ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        };
        let mut prefix = [0; PREFIX];
        fill(&mut prefix, RecvFlags::PEEK)?;
        let mut bytes = vec![0; PREFIX + usize::from(u16::from_le_bytes(prefix))];
        fill(&mut bytes, RecvFlags::PEEK)?;
        fill(&mut bytes, RecvFlags::empty())?;
        let Some(mut cipher) = self.cipher(RECEIVING) else { return Ok(bytes.split_off(PREFIX)) };
        cipher.decrypt(&bytes[PREFIX..]).inspect(|_| cipher.number += 1)
    }

    fn recv_with<T: DeserializeOwned>(&self, flags: RecvFlags) -> io::Result<Received<T>> {
        if self.is_remote() {
            return Ok((serde_json::from_slice(&self.recv_from_stream(flags)?)?, Vec::new()));
        }
        let peek = flags | RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| net::recv(&self.0, &mut [0u8; 0], peek))?;
        if len == 0 {
            return Err(closed());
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

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Connection {
    fn from(fd: OwnedFd) -> Self {
        Self(fd, OnceLock::new())
    }
}

impl From<Connection> for OwnedFd {
    fn from(connection: Connection) -> Self {
        connection.0
    }
}
