//! Non-blocking UDP sockets with room for bursts.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};

use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sendmsg,
    sendmsg_addr, sockopt,
};

/// More than any datagram, so that none is cut short.
pub const MAX_DATAGRAM: usize = 1 << 16;
const RECEIVE_BUFFER: usize = 4 << 20;

pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    prepare(UdpSocket::bind(address)?)
}

/// One of several that share an IPv4 address.
pub fn bind_shared(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    prepare(socket.into())
}

fn prepare(socket: UdpSocket) -> io::Result<UdpSocket> {
    socket.set_nonblocking(true)?;
    // Without `CAP_NET_ADMIN`, the kernel grants at most `net.core.rmem_max`.
    if sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER).is_err() {
        sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
    }
    Ok(socket)
}

/// Whether what is sent to `to` plainly comes back to a socket at `own`, and so would circle.
pub fn reaches(to: SocketAddrV4, own: SocketAddrV4) -> bool {
    let ip = if to.ip().is_unspecified() { Ipv4Addr::LOCALHOST } else { *to.ip() };
    to.port() == own.port() && (ip == *own.ip() || (own.ip().is_unspecified() && ip.is_loopback()))
}

/// A socket that hears only from `peer`.
pub fn connect(peer: SocketAddr) -> io::Result<UdpSocket> {
    let socket = bind(match peer {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    })?;
    socket.connect(peer)?;
    Ok(socket)
}

/// Sends the parts as one datagram, to `to` or else to the socket's peer.
pub fn send<const N: usize>(
    socket: &UdpSocket,
    to: Option<SocketAddr>,
    parts: [&[u8]; N],
) -> io::Result<()> {
    let (parts, control) = (parts.map(IoSlice::new), &mut SendAncillaryBuffer::default());
    match to {
        Some(to) => sendmsg_addr(socket, &to, &parts, control, SendFlags::empty())?,
        None => sendmsg(socket, &parts, control, SendFlags::empty())?,
    };
    Ok(())
}
