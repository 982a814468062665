//! IP packets, and the matching engine's rules. Sizes count from the IP header, as the paper's do.

use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;

use crate::scenario::{Protocol, Rule};

/// IPv4 and UDP.
pub const HEADERS: u32 = 28;
/// `struct request` in `offpath_kernel.h`.
pub const REQUEST: u32 = 16;
pub const LARGEST: u32 = 65535;

const TCP: u8 = 6;
const UDP: u8 = 17;
const NOTHING: u8 = 59;
const ECN_CAPABLE: u8 = 0b10;
const ECN_CONGESTED: u8 = 0b11;

#[derive(Clone, Copy, Debug)]
pub struct Tuple {
    source: IpAddr,
    destination: IpAddr,
    /// With the source and destination ports.
    transport: Option<(Protocol, u16, u16)>,
}

impl Tuple {
    pub fn generated_for(rule: &Rule) -> Self {
        let address = |given: Option<IpAddr>, last| {
            given.filter(IpAddr::is_ipv4).unwrap_or(Ipv4Addr::new(192, 0, 2, last).into())
        };
        let port = rule.ports.first().copied().unwrap_or(9);
        Self {
            source: address(rule.source, 1),
            destination: address(rule.destination, 2),
            transport: Some((Protocol::Udp, rule.source_port.unwrap_or(49152), port)),
        }
    }

    /// The IPv4 and UDP headers, with no lengths or checksums.
    pub fn headers(&self) -> [u8; HEADERS as usize] {
        let mut bytes = [0; HEADERS as usize];
        (bytes[0], bytes[1], bytes[8], bytes[9]) = (0x45, ECN_CAPABLE, 64, UDP);
        if let (IpAddr::V4(from), IpAddr::V4(to), Some((_, from_port, to_port))) =
            (self.source, self.destination, self.transport)
        {
            bytes[12..20].copy_from_slice(&[from.octets(), to.octets()].concat());
            bytes[20..24].copy_from_slice(&[from_port, to_port].map(u16::to_be_bytes).concat());
        }
        bytes
    }
}

impl Rule {
    pub fn matches(&self, tuple: &Tuple) -> bool {
        let ports_match = match tuple.transport {
            Some((protocol, from, to)) => {
                self.protocol.is_none_or(|it| it == protocol)
                    && self.source_port.is_none_or(|it| it == from)
                    && (self.ports.is_empty() || self.ports.contains(&to))
            }
            None => self.protocol.is_none() && self.source_port.is_none() && self.ports.is_empty(),
        };
        ports_match
            && self.destination.is_none_or(|it| it == tuple.destination)
            && self.source.is_none_or(|it| it == tuple.source)
    }
}

#[derive(Debug)]
pub struct Packet {
    pub size: u32,
    pub payload_offset: u32,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    /// Its bytes are made only once a PU takes it.
    Generated { headers: [u8; HEADERS as usize], request: [u32; 2], seed: u64 },
    /// What the capture left out is zeros.
    Captured(Vec<u8>),
}

fn short(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn address<const N: usize>(bytes: &[u8], at: usize) -> Option<IpAddr>
where
    IpAddr: From<[u8; N]>,
{
    Some(IpAddr::from(*bytes.get(at..)?.first_chunk::<N>()?))
}

/// The protocol that follows IPv6's extension headers, and where. Offload adds one above 64 KiB.
fn behind_extensions(ip: &[u8]) -> Option<(u8, u32)> {
    let (mut protocol, mut at) = (*ip.get(6)?, 40);
    while let Some(&[next, length, high, low]) = ip.get(at..).and_then(<[u8]>::first_chunk) {
        at += match protocol {
            0 | 43 | 60 => 8 * (usize::from(length) + 1),
            // Only a datagram's first fragment has the ports.
            44 if u16::from_be_bytes([high, low]) >> 3 == 0 => 8,
            _ => break,
        };
        protocol = next;
    }
    Some((protocol, at as u32))
}

/// `ip` is what was captured of `size` bytes. None unless it is IPv4 or IPv6.
pub fn parse(ip: &[u8], size: u32) -> Option<(Tuple, Packet)> {
    let (source, destination, protocol, header, stated) = match *ip.first()? {
        first @ 0x45..=0x4f => {
            // Only a datagram's first fragment has the ports.
            let protocol = if short(ip, 6)? & 0x1fff == 0 { *ip.get(9)? } else { 0 };
            let header = 4 * u32::from(first & 15);
            (address::<4>(ip, 12)?, address::<4>(ip, 16)?, protocol, header, short(ip, 2)?.into())
        }
        0x60..=0x6f => {
            let (protocol, header) = behind_extensions(ip)?;
            let stated = short(ip, 4).filter(|it| *it > 0 || protocol == NOTHING);
            let stated = stated.map_or(0, |payload| 40 + u32::from(payload));
            (address::<16>(ip, 8)?, address::<16>(ip, 24)?, protocol, header, stated)
        }
        _ => return None,
    };
    // Ethernet pads short packets, and segmentation offload leaves the length at 0.
    let size = if stated >= header { size.min(stated) } else { size };
    let at = header as usize;
    let ports = short(ip, at).zip(short(ip, at + 2));
    let (transport, transport_header) = match (protocol, ports) {
        (UDP, Some((from, to))) => (Some((Protocol::Udp, from, to)), 8),
        (TCP, Some((from, to))) => {
            let words = ip.get(at + 12).map_or(5, |offset| offset >> 4);
            (Some((Protocol::Tcp, from, to)), 4 * u32::from(words))
        }
        _ => (None, 0),
    };
    let body = Body::Captured(ip[..ip.len().min(size as usize)].to_vec());
    let packet = Packet { size, payload_offset: size.min(header + transport_header), body };
    Some((Tuple { source, destination, transport }, packet))
}

fn set_checksum(header: &mut [u8]) {
    header[10..12].fill(0);
    let shorts = header.as_chunks().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair)));
    let sum: u32 = shorts.sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    header[10..12].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
}

impl Packet {
    /// Sets "congestion experienced", if the sender understands ECN.
    pub fn mark(&mut self) -> bool {
        let ip = match &mut self.body {
            Body::Generated { headers, .. } => &mut headers[..],
            Body::Captured(bytes) => bytes,
        };
        let [first, class, ..] = ip else { return false };
        let (is_v4, header) = (*first >> 4 == 4, 4 * usize::from(*first & 15));
        let field = if is_v4 { ECN_CONGESTED } else { ECN_CONGESTED << 4 };
        if *class & field == 0 {
            return false;
        }
        *class |= field;
        if is_v4 && let Some(header) = ip.get_mut(..header) {
            set_checksum(header);
        }
        true
    }

    pub fn write_to(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        match &self.body {
            Body::Captured(captured) => {
                bytes.extend_from_slice(captured);
                bytes.resize(self.size as usize, 0);
            }
            Body::Generated { headers, request, seed } => {
                bytes.extend_from_slice(headers);
                bytes[2..4].copy_from_slice(&(self.size as u16).to_be_bytes());
                bytes[24..26].copy_from_slice(&(self.size as u16 - 20).to_be_bytes());
                set_checksum(&mut bytes[..20]);
                if self.size >= HEADERS + REQUEST {
                    bytes.extend(request.iter().flat_map(|it| u64::from(*it).to_le_bytes()));
                }
                let written = bytes.len();
                bytes.resize(self.size as usize, 0);
                Rng::with_seed(*seed).fill(&mut bytes[written..]);
            }
        }
    }
}
