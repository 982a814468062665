//! Ethernet, ARP, IPv4 and UDP: as much as it takes to answer a datagram with no network stack.

pub use offpath_os::ethernet::Station;

use crate::Malformed;
use crate::header::field;

/// The size of what [`headers`] writes.
pub const HEADERS: usize = ETHERNET + IPV4 + UDP;
/// The most that a datagram can carry.
pub const MAX_PAYLOAD: usize = u16::MAX as usize - IPV4 - UDP;

const ETHERNET: usize = 14;
const IPV4: usize = 20;
const UDP: usize = 8;
const ARP: usize = 28;

const TYPE_IPV4: [u8; 2] = [0x08, 0x00];
const TYPE_ARP: [u8; 2] = [0x08, 0x06];
/// Ethernet and IPv4, and the sizes of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 0x08, 0x00, 6, 4];
const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;
const TTL: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Udp(Udp<'a>),
    Arp(Arp),
    /// Sound as far as it was read. This includes IPv6, VLAN tags and IP fragments.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Udp<'a> {
    pub from: Station,
    pub to: Station,
    pub checksum: u16,
    pub payload: &'a [u8],
}

impl Udp<'_> {
    /// Whether the checksum is right, or was left out.
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.checksum == 0
            || self.checksum == udp_checksum(&self.from, &self.to, [self.payload, &[]])
    }
}

/// The stations have no port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp {
    pub is_request: bool,
    pub from: Station,
    pub to: Station,
}

impl Arp {
    /// The answer of the station that was asked for.
    pub fn reply(&self, mac: [u8; 6]) -> Self {
        Self { is_request: false, from: Station { mac, ..self.to }, to: self.from }
    }

    pub fn encode(&self) -> [u8; ETHERNET + ARP] {
        let Self { is_request, from, to } = self;
        let (mac, operation) = if *is_request { ([0xff; 6], 1) } else { (to.mac, 2) };
        let link = [&mac[..], &from.mac, &TYPE_ARP, &ARP_FORMAT, &[0, operation]];
        let stations = [&from.mac[..], &from.ip.octets(), &to.mac, &to.ip.octets()];
        let mut bytes = link.into_iter().chain(stations).flatten();
        std::array::from_fn(|_| *bytes.next().expect("the parts fill the frame"))
    }
}

#[inline]
pub fn parse(frame: &[u8]) -> Result<Frame<'_>, Malformed> {
    let (link, packet) = frame.split_first_chunk::<ETHERNET>().ok_or(Malformed::Short)?;
    match field(link, 12) {
        TYPE_IPV4 => parse_ipv4(link, packet),
        TYPE_ARP => parse_arp(packet),
        _ => Ok(Frame::Other),
    }
}

#[inline]
fn parse_ipv4<'a>(link: &[u8; ETHERNET], packet: &'a [u8]) -> Result<Frame<'a>, Malformed> {
    let ip = packet.first_chunk::<IPV4>().ok_or(Malformed::Short)?;
    let size = usize::from(ip[0] & 0xf) * 4;
    let total = usize::from(u16::from_be_bytes(field(ip, 2)));
    if ip[0] >> 4 != 4 || size < IPV4 || total < size || total > packet.len() {
        return Err(Malformed::Length);
    }
    if fold(sum(&packet[..size])) != u16::MAX {
        return Err(Malformed::Checksum);
    }
    let is_fragment = u16::from_be_bytes(field(ip, 6)) & 0x3fff != 0;
    if ip[9] != PROTOCOL_UDP || is_fragment {
        return Ok(Frame::Other);
    }
    let (udp, rest) = packet[size..total].split_first_chunk::<UDP>().ok_or(Malformed::Short)?;
    let word = |at| u16::from_be_bytes(field(udp, at));
    let length = usize::from(word(4)).checked_sub(UDP);
    Ok(Frame::Udp(Udp {
        from: Station { mac: field(link, 6), ip: field::<4>(ip, 12).into(), port: word(0) },
        to: Station { mac: field(link, 0), ip: field::<4>(ip, 16).into(), port: word(2) },
        checksum: word(6),
        payload: length.and_then(|length| rest.get(..length)).ok_or(Malformed::Length)?,
    }))
}

fn parse_arp(packet: &[u8]) -> Result<Frame<'static>, Malformed> {
    let arp = packet.first_chunk::<ARP>().ok_or(Malformed::Short)?;
    let station = |at| Station { mac: field(arp, at), ip: field::<4>(arp, at + 6).into(), port: 0 };
    Ok(match (field(arp, 0), field(arp, 6)) {
        (ARP_FORMAT, [0, operation @ (1 | 2)]) => {
            Frame::Arp(Arp { is_request: operation == 1, from: station(8), to: station(18) })
        }
        _ => Frame::Other,
    })
}

/// What goes before a payload of up to [`MAX_PAYLOAD`] bytes. The UDP checksum is left out.
#[inline]
pub fn headers(from: &Station, to: &Station, payload_len: usize) -> [u8; HEADERS] {
    let mut bytes = [0; HEADERS];
    bytes[..6].copy_from_slice(&to.mac);
    bytes[6..12].copy_from_slice(&from.mac);
    bytes[12..14].copy_from_slice(&TYPE_IPV4);
    let total = (IPV4 + UDP + payload_len) as u16;
    // Adding the fields is faster than reading back bytes that have just been stored.
    let fixed = 0x4500 + u64::from(u32::from_be_bytes([DONT_FRAGMENT, 0, TTL, PROTOCOL_UDP]));
    let checksum = !fold(fixed + u64::from(total) + addresses(from, to));
    let ([a, b], [c, d]) = (total.to_be_bytes(), checksum.to_be_bytes());
    bytes[14..18].copy_from_slice(&[0x45, 0, a, b]);
    bytes[20..26].copy_from_slice(&[DONT_FRAGMENT, 0, TTL, PROTOCOL_UDP, c, d]);
    bytes[26..30].copy_from_slice(&from.ip.octets());
    bytes[30..34].copy_from_slice(&to.ip.octets());
    bytes[34..36].copy_from_slice(&from.port.to_be_bytes());
    bytes[36..38].copy_from_slice(&to.port.to_be_bytes());
    bytes[38..40].copy_from_slice(&((UDP + payload_len) as u16).to_be_bytes());
    bytes
}

/// Like [`headers`], with the checksum of a payload in two parts, the first of even length.
#[inline]
pub fn checked_headers(from: &Station, to: &Station, payload: [&[u8]; 2]) -> [u8; HEADERS] {
    let mut bytes = headers(from, to, payload[0].len() + payload[1].len());
    bytes[40..].copy_from_slice(&udp_checksum(from, to, payload).to_be_bytes());
    bytes
}

#[inline]
fn udp_checksum(from: &Station, to: &Station, [front, back]: [&[u8]; 2]) -> u16 {
    let length = (UDP + front.len() + back.len()) as u64;
    let pseudo = addresses(from, to) + u64::from(PROTOCOL_UDP) + length;
    let header = u64::from(from.port) + u64::from(to.port) + length;
    // Zero would mean that there is none.
    match !fold(pseudo + header + sum(front) + sum(back)) {
        0 => u16::MAX,
        checksum => checksum,
    }
}

#[inline]
fn addresses(from: &Station, to: &Station) -> u64 {
    u64::from(from.ip.to_bits()) + u64::from(to.ip.to_bits())
}

/// The sum of RFC 1071, which may be taken in either byte order and swapped at the end.
#[inline]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words: u64 = words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum();
    let rest = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    fold(words + rest).swap_bytes().into()
}

#[inline]
fn fold(mut sum: u64) -> u16 {
    sum = (sum >> 32) + (sum & 0xffff_ffff);
    for _ in 0..3 {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    sum as u16
}
