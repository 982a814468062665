//! The routing header that travels between fabric peers. Engines write it; tenants never see it.
//!
//! | Bytes | Field |
//! |-------|-------|
//! | 0–3   | version, kind, status, zero |
//! | 4–7   | payload length |
//! | 8–19  | source: tenant, function, instance, epoch |
//! | 20–31 | destination, likewise |
//! | 32–35 | call id |
//! | 36–37 | time to live |
//! | 38–41 | the sender's buffer: index, generation |
//! | 42–47 | credits: tenant, for requests, for replies |

use crate::{
    BufferRef, CallId, FunctionId, InstanceId, Kind, Malformed, Pin, Status, TenantId, Ttl,
    VERSION, decode_status, encode_status,
};

/// A reply names the very instance that asked. A request names only tenant and function, and uses
/// the rest for a [`Mark`](crate::Mark) or a [`Pin`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub tenant: TenantId,
    pub function: FunctionId,
    /// The instance's place at its engine.
    pub instance: InstanceId,
    /// Tells that instance from every other that has had, or will have, the place.
    pub epoch: u32,
}

impl Address {
    /// The `epoch` of a request for one certain instance. Traces have higher numbers.
    pub(crate) const PINNED: u32 = 1;

    pub fn pinned(self, pin: Pin) -> Self {
        Self { instance: pin.into(), epoch: Self::PINNED, ..self }
    }

    /// Of a request's destination.
    #[inline]
    pub fn pin(&self) -> Option<Pin> {
        (self.epoch == Self::PINNED).then_some(self.instance as Pin)
    }
}

/// Permission to send that many more payloads into one tenant's pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub tenant: TenantId,
    pub requests: u16,
    pub replies: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub status: Status,
    pub len: u32,
    pub source: Address,
    pub destination: Address,
    pub id: CallId,
    pub ttl: Ttl,
    pub buffer: BufferRef,
    pub grant: Grant,
}

impl Header {
    pub const SIZE: usize = 48;

    /// A header with no payload yet.
    #[inline]
    pub fn new(kind: Kind, source: Address, destination: Address, id: CallId) -> Self {
        Self {
            kind,
            status: Ok(()),
            len: 0,
            source,
            destination,
            id,
            ttl: Ttl::default(),
            buffer: BufferRef::default(),
            grant: Grant::default(),
        }
    }

    /// A header from one fabric peer to another, and not for any function.
    #[inline]
    pub fn between_peers(kind: Kind) -> Self {
        Self::new(kind, Address::default(), Address::default(), 0)
    }

    /// The header as it lies in memory that is shared a word at a time.
    #[inline]
    pub fn to_words(&self) -> [u64; Self::SIZE / 8] {
        let bytes = self.to_bytes();
        std::array::from_fn(|word| u64::from_ne_bytes(bytes.as_chunks().0[word]))
    }

    #[inline]
    pub fn from_words(words: [u64; Self::SIZE / 8]) -> Result<Self, Malformed> {
        let bytes = words.map(u64::to_ne_bytes);
        Self::from_bytes(bytes.as_flattened().try_into().expect("the words are one header"))
    }

    /// The header that ends this request with `status`.
    #[inline]
    pub fn done(&self, status: Status) -> Self {
        Self { status, ..Self::new(Kind::Done, self.destination, self.source, self.id) }
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, &[VERSION, self.kind as u8, encode_status(self.status)]);
        put(4, &self.len.to_le_bytes());
        for (at, address) in [(8, self.source), (20, self.destination)] {
            put(at, &address.tenant.to_le_bytes());
            put(at + 2, &address.function.to_le_bytes());
            put(at + 4, &address.instance.to_le_bytes());
            put(at + 8, &address.epoch.to_le_bytes());
        }
        put(32, &self.id.to_le_bytes());
        put(36, &self.ttl.0.to_le_bytes());
        put(38, &self.buffer.index.to_le_bytes());
        put(40, &self.buffer.generation.to_le_bytes());
        put(42, &self.grant.tenant.to_le_bytes());
        put(44, &self.grant.requests.to_le_bytes());
        put(46, &self.grant.replies.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn from_bytes(bytes: &[u8; Self::SIZE]) -> Result<Self, Malformed> {
        if bytes[0] != VERSION {
            return Err(Malformed::Version(bytes[0]));
        }
        let short = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let long = |at: usize| u32::from(short(at)) | u32::from(short(at + 2)) << 16;
        let address = |at: usize| Address {
            tenant: short(at),
            function: short(at + 2),
            instance: long(at + 4),
            epoch: long(at + 8),
        };
        Ok(Self {
            kind: Kind::decode(bytes[1])?,
            status: decode_status(bytes[2].into())?,
            len: long(4),
            source: address(8),
            destination: address(20),
            id: long(32),
            ttl: Ttl(short(36)),
            buffer: BufferRef { index: short(38), generation: short(40) },
            grant: Grant { tenant: short(42), requests: short(44), replies: short(46) },
        })
    }
}
