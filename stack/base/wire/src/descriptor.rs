//! The 16 bytes that a channel carries in place of a payload.
//!
//! | Bits    | Field |
//! |---------|-------|
//! | 0–6     | kind |
//! | 7–31    | length; in a `Done`, one more than the function that has failed, or zero |
//! | 32–47   | buffer index |
//! | 48–63   | buffer generation |
//! | 64–95   | call id |
//! | 96–111  | peer |
//! | 112–127 | time to live, the status of `Done`, or the pin of a `Piece` |

use std::time::Duration;

use crate::{
    BufferRef, CallId, FunctionId, InstanceId, Kind, Malformed, NodeId, Status, decode_status,
    encode_status,
};

/// The longest deadline that a call can have.
pub const MAX_TTL: Duration = Duration::from_secs(3600);

/// The deadline of each call that carries a piece of a long body.
pub const PIECE_TTL: Duration = Duration::from_secs(60);

/// A worker node, and the low bits of an instance's id, which tell a pool's living ones apart.
pub type Pin = u16;

const PIN_BITS: u32 = 10;

pub fn pin_of(node: NodeId, instance: InstanceId) -> Pin {
    node << PIN_BITS | (instance % (1 << PIN_BITS)) as Pin
}

pub fn node_of(pin: Pin) -> NodeId {
    pin >> PIN_BITS
}

/// The time that a call has left. Deadlines travel like this because machines share no clock.
///
/// Up to 32 s it counts milliseconds; above that, with the top bit set, steps of 128 ms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ttl(pub(crate) u16);

impl Ttl {
    const COARSE: u16 = 1 << 15;
    const STEP_MS: u64 = 128;

    /// Rounds up, so that a callee never gives up before its caller.
    #[inline]
    pub fn from_nanos(nanos: u64) -> Self {
        let ms = nanos.div_ceil(1_000_000).min(MAX_TTL.as_millis() as u64);
        if ms < u64::from(Self::COARSE) {
            Self(ms as u16)
        } else {
            Self(Self::COARSE | ms.div_ceil(Self::STEP_MS) as u16)
        }
    }

    #[inline]
    pub fn as_nanos(self) -> u64 {
        let step_ms = if self.0 & Self::COARSE == 0 { 1 } else { Self::STEP_MS };
        u64::from(self.0 & !Self::COARSE) * step_ms * 1_000_000
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub kind: Kind,
    pub len: u32,
    pub buffer: BufferRef,
    pub id: CallId,
    /// The callee on the way to the engine and the caller on the way from it. Between engine and
    /// agent, the tenant.
    pub peer: u16,
    pub ttl: Ttl,
    pub status: Status,
}

impl Descriptor {
    pub const SIZE: usize = 16;

    /// A descriptor of this kind with every other field zero.
    #[inline]
    pub fn new(kind: Kind) -> Self {
        let buffer = BufferRef::default();
        Self { kind, len: 0, buffer, id: 0, peer: 0, ttl: Ttl(0), status: Ok(()) }
    }

    #[inline]
    pub fn done(id: CallId, status: Status) -> Self {
        Self { id, status, ..Self::new(Kind::Done) }
    }

    pub fn piece(id: CallId, peer: FunctionId, pin: Pin) -> Self {
        Self { id, peer, ttl: Ttl(pin), ..Self::new(Kind::Piece) }
    }

    pub fn pin(&self) -> Pin {
        self.ttl.0
    }

    /// A `Done` that says where down the chain the failure was.
    pub fn blaming(self, culprit: Option<FunctionId>) -> Self {
        Self { len: culprit.map_or(0, |it| u32::from(it) + 1), ..self }
    }

    pub fn culprit(&self) -> Option<FunctionId> {
        self.len.checked_sub(1)?.try_into().ok()
    }

    #[inline]
    pub fn encode(&self) -> [u64; 2] {
        debug_assert!(self.len < 1 << 25);
        let last = match self.kind {
            Kind::Done => encode_status(self.status).into(),
            _ => self.ttl.0,
        };
        [
            self.kind as u64
                | u64::from(self.len) << 7
                | u64::from(self.buffer.index) << 32
                | u64::from(self.buffer.generation) << 48,
            u64::from(self.id) | u64::from(self.peer) << 32 | u64::from(last) << 48,
        ]
    }

    #[inline]
    pub fn decode([low, high]: [u64; 2]) -> Result<Self, Malformed> {
        let kind = Kind::decode(low as u8 & 0x7f)?;
        let last = (high >> 48) as u16;
        let (ttl, status) = match kind {
            Kind::Done => (Ttl(0), decode_status(last)?),
            _ => (Ttl(last), Ok(())),
        };
        Ok(Self {
            kind,
            len: low as u32 >> 7,
            buffer: BufferRef { index: (low >> 32) as u16, generation: (low >> 48) as u16 },
            id: high as u32,
            peer: (high >> 32) as u16,
            ttl,
            status,
        })
    }

    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let [low, high] = self.encode();
        (u128::from(high) << 64 | u128::from(low)).to_le_bytes()
    }

    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Result<Self, Malformed> {
        let bits = u128::from_le_bytes(bytes);
        Self::decode([bits as u64, (bits >> 64) as u64])
    }
}
