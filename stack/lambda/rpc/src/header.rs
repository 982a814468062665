//! The header at the front of every UDP payload. A change to it raises [`VERSION`].
//!
//! | Offset | Bytes | Field, little-endian |
//! |-|-|-|
//! | 0 | 2 | `CE BB`, which is λ in UTF-8 |
//! | 2 | 1 | version |
//! | 3 | 1 | kind |
//! | 4 | 4 | lambda |
//! | 8 | 8 | call |
//! | 16 | 8 | stamp |
//! | 24 | 4 | length |
//! | 28 | 2 | index |
//! | 30 | 1 | round |
//! | 31 | 1 | flags |

use crate::Malformed;

pub const VERSION: u8 = 1;
/// The bytes of a message in each packet but its last. They fill an MTU of 1,500.
pub const FRAGMENT: usize = 1440;
/// Of a request, and of a reply.
pub const MAX_MESSAGE: usize = 16 << 20;

const MAGIC: [u8; 2] = [0xce, 0xbb];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Request = 1,
    Reply = 2,
    /// Ends a call. `length` is a [`Failure`](crate::Failure).
    Error = 3,
    /// Asks for more of a request: packet `index + i`, for each bit `i` of `length`.
    Ack = 4,
    /// Asks in the same way for more of the reply that `stamp` names.
    Pull = 5,
    /// The lambda runs at most once, so the request must come again with this `stamp`.
    Stamp = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub lambda: u32,
    /// Counted by the sender from a random start.
    pub call: u64,
    /// A position in the receiver's reply cache, or zero for none.
    pub stamp: u64,
    /// Of the whole message.
    pub length: u32,
    /// Of this packet within the message.
    pub index: u16,
    /// Counts a call's transmissions. An answer repeats that of the packet that caused it.
    pub round: u8,
    pub flags: u8,
}

impl Header {
    pub const SIZE: usize = 32;
    /// The request and its reply are HTTP envelopes.
    pub const HTTP: u8 = 1;
    /// The last packet of a burst, which the other side answers by asking for what it lacks.
    pub const LAST: u8 = 2;

    /// For the first packet of a request.
    #[inline]
    pub fn request(lambda: u32, call: u64, length: usize) -> Self {
        let length = length as u32;
        Self { kind: Kind::Request, lambda, call, stamp: 0, length, index: 0, round: 0, flags: 0 }
    }

    #[inline]
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&[MAGIC[0], MAGIC[1], VERSION, self.kind as u8]);
        bytes[4..8].copy_from_slice(&self.lambda.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.call.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.stamp.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.length.to_le_bytes());
        bytes[28..30].copy_from_slice(&self.index.to_le_bytes());
        bytes[30..].copy_from_slice(&[self.round, self.flags]);
        bytes
    }

    /// The header and the body, which has exactly the size that the header implies.
    #[inline]
    pub fn decode(datagram: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        if !datagram.starts_with(&MAGIC) {
            return Err(Malformed::Foreign);
        }
        let (bytes, body) = datagram.split_first_chunk().ok_or(Malformed::Short)?;
        let bytes: &[u8; Self::SIZE] = bytes;
        if bytes[2] != VERSION {
            return Err(Malformed::Version(bytes[2]));
        }
        let kind = match bytes[3] {
            1 => Kind::Request,
            2 => Kind::Reply,
            3 => Kind::Error,
            4 => Kind::Ack,
            5 => Kind::Pull,
            6 => Kind::Stamp,
            other => return Err(Malformed::Kind(other)),
        };
        let header = Self {
            kind,
            lambda: u32::from_le_bytes(field(bytes, 4)),
            call: u64::from_le_bytes(field(bytes, 8)),
            stamp: u64::from_le_bytes(field(bytes, 16)),
            length: u32::from_le_bytes(field(bytes, 24)),
            index: u16::from_le_bytes(field(bytes, 28)),
            round: bytes[30],
            flags: bytes[31],
        };
        let (length, index) = (header.length as usize, usize::from(header.index));
        let is_sound = match kind {
            Kind::Request | Kind::Reply => {
                length <= MAX_MESSAGE
                    && index < packets(length)
                    && body.len() == FRAGMENT.min(length - index * FRAGMENT)
            }
            _ => body.is_empty(),
        };
        if is_sound { Ok((header, body)) } else { Err(Malformed::Length) }
    }

    /// Whether this packet is all of its message.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.length as usize <= FRAGMENT
    }

    /// Whether its sender now waits to hear something.
    #[inline]
    pub(crate) fn ends_burst(&self) -> bool {
        self.is_whole() || self.flags & Self::LAST != 0
    }
}

/// `N` bytes from `at`, which the caller knows to be there.
#[inline(always)]
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the header is whole")
}

/// How many packets a message takes. An empty one takes one.
#[inline]
pub(crate) fn packets(length: usize) -> usize {
    length.div_ceil(FRAGMENT).max(1)
}
