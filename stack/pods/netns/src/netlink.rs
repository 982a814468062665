//! The two requests that are too frequent or too urgent for a child process: listing bound
//! sockets, and changing the ports in an nftables set.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::rules::{TABLE, set_name};
use crate::values::{Port, Protocol};

/// From `linux/netlink.h`.
const HEADER: usize = 16;
const REQUEST: u16 = 1;
const ACK: u16 = 4;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
/// The kernel never puts more in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

fn open(protocol: net::Protocol) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(protocol))?)
}

fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let len = ((HEADER + body.len()) as u32).to_ne_bytes();
    [&len[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8], body].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (4 + value.len() as u16).to_ne_bytes();
    let mut bytes = [&len[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The values of those of one kind.
fn attributes(mut bytes: &[u8], wanted: u16) -> Vec<&[u8]> {
    let mut values = Vec::new();
    while let Some(&[a, b, c, d]) = bytes.first_chunk() {
        let (len, kind) = (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d]));
        let Some(value) = bytes.get(4..len) else { break };
        values.extend((kind & !NESTED == wanted).then_some(value));
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    values
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> io::Result<[u8; N]> {
    let field = bytes.get(at..).and_then(|rest| rest.first_chunk().copied());
    field.ok_or_else(|| io::Error::other("a netlink message is cut short"))
}

/// Sends a request, and gives `take` the body of each answer before the last.
fn ask(
    socket: &OwnedFd,
    request: &[u8],
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    net::send(socket, request, SendFlags::empty())?;
    let mut buffer = vec![0; DATAGRAM];
    loop {
        // The kernel answers within our own calls, so there is never anything to wait for.
        let (len, _) = retry_on_intr(|| net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT))?;
        let mut rest = &buffer[..len];
        while !rest.is_empty() {
            let len = u32::from_ne_bytes(field(rest, 0)?) as usize;
            let body = rest.get(HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
            if let ERROR | DONE = u16::from_ne_bytes(field(rest, 4)?) {
                return match i32::from_ne_bytes(field(body, 0)?) {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            take(body)?;
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The sockets that hold a port in this thread's namespace, by cookie. Before Linux 6.8, a TCP
/// socket shows only once it listens.
pub fn bound_sockets() -> io::Result<BTreeMap<u64, Port>> {
    /// From `linux/sock_diag.h`, and the kernel's TCP states.
    const BY_FAMILY: u16 = 20;
    const LISTENING_OR_BOUND: u32 = 1 << 10 | 1 << 13;
    let (socket, mut found) = (open(netlink::SOCK_DIAG)?, BTreeMap::new());
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        for (protocol, states) in [(Protocol::Tcp, LISTENING_OR_BOUND), (Protocol::Udp, u32::MAX)] {
            // `struct inet_diag_req_v2`, answered by `struct inet_diag_msg`.
            let head = [family.as_raw() as u8, protocol as u8, 0, 0];
            let body = [&head[..], &states.to_ne_bytes(), &[0; 48]].concat();
            ask(&socket, &message(BY_FAMILY, DUMP, &body), |answer| {
                let word = |at| field(answer, at).map(|it| u64::from(u32::from_ne_bytes(it)));
                let number = u16::from_be_bytes(field(answer, 4)?);
                found.insert(word(44)? | word(48)? << 32, Port { protocol, number });
                Ok(())
            })?;
        }
    }
    Ok(found)
}

/// The sets that say which ports are on the other side.
pub struct PortSets(OwnedFd);

impl PortSets {
    /// From `linux/netfilter/nfnetlink.h` and `nf_tables.h`.
    const NFTABLES: u8 = 10;
    const BEGIN: u16 = 16;
    const END: u16 = 17;
    const NEW_ELEMENTS: u16 = 12;
    const DELETE_ELEMENTS: u16 = 14;
    const INET: u8 = 1;
    /// An attribute's length has 16 bits, and an element takes 16 bytes.
    const MAX_ELEMENTS: usize = 1024;

    /// Those of this thread's namespace.
    pub fn open() -> io::Result<Self> {
        open(netlink::NETFILTER).map(Self)
    }

    fn send(&self, kind: u16, flags: u16, protocol: Protocol, list: &[u8]) -> io::Result<()> {
        let body = [&Self::address(protocol), list].concat();
        let change = message(u16::from(Self::NFTABLES) << 8 | kind, flags | ACK, &body);
        let edge = |kind| message(kind, 0, &[0, 0, 0, Self::NFTABLES]);
        ask(&self.0, &[edge(Self::BEGIN), change, edge(Self::END)].concat(), |_| Ok(()))
    }

    fn change(&self, kind: u16, flags: u16, ports: &[Port]) -> io::Result<()> {
        for protocol in Protocol::ALL {
            let ports = Vec::from_iter(ports.iter().filter(|it| it.protocol == protocol));
            for some in ports.chunks(Self::MAX_ELEMENTS) {
                let elements = some.iter().flat_map(|port| {
                    let key = attribute(NESTED | 1, &attribute(1, &port.number.to_be_bytes()));
                    attribute(NESTED | 1, &key)
                });
                let list = attribute(NESTED | 3, &Vec::from_iter(elements));
                self.send(kind, flags, protocol, &list)?;
            }
        }
        Ok(())
    }

    pub fn add(&self, ports: &[Port]) -> io::Result<()> {
        self.change(Self::NEW_ELEMENTS, CREATE, ports)
    }

    pub fn remove(&self, ports: &[Port]) -> io::Result<()> {
        self.change(Self::DELETE_ELEMENTS, 0, ports)
    }

    /// What the sets hold, which an earlier daemon may have put there.
    pub fn list(&self) -> io::Result<Vec<Port>> {
        const GET_ELEMENTS: u16 = 13;
        let mut ports = Vec::new();
        for protocol in Protocol::ALL {
            let kind = u16::from(Self::NFTABLES) << 8 | GET_ELEMENTS;
            ask(&self.0, &message(kind, DUMP, &Self::address(protocol)), |answer| {
                // The list, its elements, an element's key, and the key's value.
                let mut level = vec![answer.get(4..).unwrap_or_default()];
                for kind in [3, 1, 1, 1] {
                    level = level.into_iter().flat_map(|it| attributes(it, kind)).collect();
                }
                for key in level {
                    ports.push(Port { protocol, number: u16::from_be_bytes(field(key, 0)?) });
                }
                Ok(())
            })?;
        }
        Ok(ports)
    }

    /// The start of every request about a set.
    fn address(protocol: Protocol) -> Vec<u8> {
        let name = |kind, text: &str| attribute(kind, &[text.as_bytes(), &[0]].concat());
        [vec![Self::INET, 0, 0, 0], name(1, TABLE), name(2, &set_name(protocol))].concat()
    }
}
