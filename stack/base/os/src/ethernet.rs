//! A port for Ethernet frames, which DPDK and the kernel's sockets both provide.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::BorrowedFd;

/// One end of a datagram's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Station {
    pub mac: [u8; 6],
    pub ip: Ipv4Addr,
    pub port: u16,
}

impl Station {
    pub fn address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.ip, self.port)
    }
}

/// For a socket's peer, whose MAC address nobody needs.
impl From<SocketAddrV4> for Station {
    fn from(address: SocketAddrV4) -> Self {
        Self { mac: [0; 6], ip: *address.ip(), port: address.port() }
    }
}

/// The most frames that one [`Port::receive`] hands over.
pub const BURST: usize = 32;

/// Where Ethernet frames come and go, in batches. No method blocks.
pub trait Port {
    /// Whom the port's user answers as.
    fn station(&self) -> Station;

    /// Lends out up to [`BURST`] frames, and returns how many.
    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize;

    /// Queues the frame that the parts make up. `false` means that it was dropped.
    fn send(&mut self, parts: &[&[u8]]) -> bool;

    /// Sends what is queued.
    fn flush(&mut self);

    /// Readable while frames wait. A port without one has to be polled.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether UDP checksums need be neither checked nor filled in.
    fn trusts_checksums(&self) -> bool {
        false
    }

    /// Names the UDP ports, besides the station's, that frames are wanted for. A port that sees
    /// every frame has nothing to do. After an error it listens as before.
    fn listen(&mut self, _udp_ports: &[u16]) -> io::Result<()> {
        Ok(())
    }
}
