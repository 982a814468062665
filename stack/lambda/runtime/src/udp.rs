//! Ports over the kernel's UDP sockets, which need no set-up and no privilege.
//!
//! They make up the headers of each frame, so the runtime cannot tell them from a NIC.

use std::io;
use std::net::{SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use offpath_lambda_rpc::frame::{self, Frame, HEADERS, Udp};
use offpath_lambda_rpc::{BURST, Port, Proxy, Station, socket};
use offpath_os::poll::{Events, Interest, Poller, Token};

/// Calls `send` if the parts are a UDP frame.
fn unwrap(buffer: &mut Vec<u8>, parts: &[&[u8]], send: impl FnOnce(Udp) -> bool) -> bool {
    buffer.clear();
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
    matches!(frame::parse(buffer), Ok(Frame::Udp(udp)) if send(udp))
}

pub struct UdpPort {
    station: Station,
    role: Role,
    /// By UDP port. The first is the station's.
    sockets: Vec<(u16, UdpSocket)>,
    poller: Poller,
    events: Events,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl UdpPort {
    pub fn bind(address: SocketAddrV4) -> io::Result<Self> {
        Self::adopt(Role::Alone.bind(address)?, Role::Alone)
    }

    /// One for each core. The kernel deals datagrams to them by their addresses.
    pub fn bind_for(cores: usize, address: SocketAddrV4) -> io::Result<Vec<Self>> {
        if cores == 1 {
            return Ok(vec![Self::bind(address)?]);
        }
        let mut ports = vec![Self::adopt(Role::First.bind(address)?, Role::First)?];
        for _ in 1..cores {
            ports.push(Self::adopt(Role::Later.bind(ports[0].station.address())?, Role::Later)?);
        }
        Ok(ports)
    }

    fn adopt(socket: UdpSocket, role: Role) -> io::Result<Self> {
        let SocketAddr::V4(address) = socket.local_addr()? else {
            return Err(io::Error::other("lambdas are served over IPv4 only"));
        };
        let poller = Poller::new()?;
        poller.add(&socket, Token::new(0, address.port().into()), Interest::Input)?;
        Ok(Self {
            station: address.into(),
            role,
            sockets: vec![(address.port(), socket)],
            poller,
            events: Events::default(),
            incoming: vec![0; HEADERS + frame::MAX_PAYLOAD],
            outgoing: Vec::new(),
        })
    }

    fn read(&mut self, port: u16, most: usize, each: &mut dyn FnMut(&[u8])) -> usize {
        let Some((_, socket)) = self.sockets.iter().find(|it| it.0 == port) else { return 0 };
        let local = Station { port, ..self.station };
        for count in 0..most {
            let Ok((len, SocketAddr::V4(peer))) = socket.recv_from(&mut self.incoming[HEADERS..])
            else {
                return count;
            };
            self.incoming[..HEADERS].copy_from_slice(&frame::headers(&peer.into(), &local, len));
            each(&self.incoming[..HEADERS + len]);
        }
        most
    }
}

/// Among the sockets at one address.
#[derive(Clone, Copy)]
enum Role {
    Alone,
    First,
    Later,
}

impl Role {
    fn bind(self, address: SocketAddrV4) -> io::Result<UdpSocket> {
        let bound = match self {
            Self::Alone => socket::bind(address.into()),
            // Otherwise it would join those of another runtime, and take some of their calls.
            Self::First => UdpSocket::bind(address)
                .and_then(|it| it.local_addr())
                .and_then(socket::bind_shared),
            Self::Later => socket::bind_shared(address.into()),
        };
        bound.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on UDP {address}: {error}"))
        })
    }
}

impl Port for UdpPort {
    fn station(&self) -> Station {
        self.station
    }

    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        if self.sockets.len() == 1 {
            return self.read(self.station.port, BURST, each);
        }
        let _ = self.poller.wait(&mut self.events, Some(Duration::ZERO));
        // Each ready socket gets a part of the burst, so a flood on one does not shut out the rest.
        let mut ready = [0; BURST];
        let ports = std::iter::from_fn(|| self.events.pop()).map(|event| event.token.index as u16);
        let sockets = ready.iter_mut().zip(ports).map(|(place, port)| *place = port).count();
        let mut count = 0;
        for (done, port) in ready[..sockets].iter().enumerate() {
            count += self.read(*port, (BURST - count) / (sockets - done), each);
        }
        count
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        unwrap(&mut self.outgoing, parts, |udp| {
            let socket = self.sockets.iter().find(|(port, _)| *port == udp.from.port);
            socket.is_some_and(|(_, socket)| socket.send_to(udp.payload, udp.to.address()).is_ok())
        })
    }

    fn flush(&mut self) {}

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn trusts_checksums(&self) -> bool {
        true
    }

    fn listen(&mut self, udp_ports: &[u16]) -> io::Result<()> {
        let mut added = Vec::new();
        for port in udp_ports.iter().filter(|port| self.sockets.iter().all(|it| it.0 != **port)) {
            let socket = self.role.bind(SocketAddrV4::new(self.station.ip, *port))?;
            self.poller.add(&socket, Token::new(0, (*port).into()), Interest::Input)?;
            added.push((*port, socket));
        }
        self.sockets.retain(|(port, _)| *port == self.station.port || udp_ports.contains(port));
        self.sockets.extend(added);
        Ok(())
    }
}

/// A host that is a UDP server. It gets each client's datagrams from a socket of their own, and
/// what it sends back there goes to that client.
pub struct UdpHost {
    server: SocketAddrV4,
    proxy: Proxy<(Station, Station)>,
    frame: Vec<u8>,
}

impl UdpHost {
    pub fn new(server: SocketAddrV4) -> io::Result<Self> {
        Ok(Self { server, proxy: Proxy::new(server.into())?, frame: Vec::new() })
    }
}

impl Port for UdpHost {
    fn station(&self) -> Station {
        self.server.into()
    }

    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        self.proxy.receive(|(client, local), payload| {
            self.frame.clear();
            self.frame.extend(frame::checked_headers(local, client, [&[], payload]));
            self.frame.extend(payload);
            each(&self.frame);
        })
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        let send = |udp: Udp| self.proxy.send((udp.from, udp.to), udp.payload).is_ok();
        unwrap(&mut self.frame, parts, send)
    }

    fn flush(&mut self) {}

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.proxy.as_fd())
    }
}
