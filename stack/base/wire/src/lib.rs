//! The byte formats that cross process and machine boundaries, and the call ids inside them.
//!
//! Everything is little-endian. A change to any layout raises [`VERSION`].
#![forbid(unsafe_code)]

mod calls;
mod channel;
mod descriptor;
mod header;
mod layout;
mod liveness;
mod mark;
mod pci;
mod replicas;

pub use calls::{CallId, Calls, MAX_CALLS, slot_of};
pub use channel::{ChannelKind, ComchInvitation, Handle};
pub use descriptor::{Descriptor, MAX_TTL, PIECE_TTL, Pin, Ttl, node_of, pin_of};
pub use header::{Address, Grant, Header};
pub use layout::{BufferRef, Layout, MAX_BUFFER_SIZE, MAX_BUFFERS};
pub use liveness::Liveness;
pub use mark::Mark;
pub use pci::Pci;
pub use replicas::Replicas;

/// Checked when a channel opens, and carried by every [`Header`].
pub const VERSION: u8 = 4;

pub type TenantId = u16;
pub type FunctionId = u16;
pub type NodeId = u16;
/// One attached process, unique within its pool.
pub type InstanceId = u32;

/// Stands for the gateway wherever a [`FunctionId`] names a caller.
pub const GATEWAY: FunctionId = FunctionId::MAX;

/// Bytes that are not a value of the format they should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("wire version {0}, where this build speaks {VERSION}")]
    Version(u8),
    #[error("unknown message kind {0}")]
    Kind(u8),
    #[error("unknown status {0}")]
    Status(u16),
}

/// Why a call ended without a reply. The numbers are part of the wire format and the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[repr(u8)]
pub enum Error {
    /// The function may have run.
    #[error("the deadline passed")]
    Deadline = 1,
    /// The function did not run; retrying is safe.
    #[error("the function has no instance that can be reached")]
    Unavailable = 2,
    /// The function may have run.
    #[error("a process on the call's path died")]
    Lost = 3,
    /// The function did not run; retry later.
    #[error("too many calls are in flight")]
    Overloaded = 4,
    /// Retry once buffers have been freed.
    #[error("the tenant's pool has no free buffer; hold fewer or raise `buffers`")]
    Exhausted = 5,
    #[error("the payload does not fit a buffer; send less or raise `buffer_size`")]
    TooLarge = 6,
    #[error("the function's tenant does not list the caller's tenant in `allow`")]
    Denied = 7,
    #[error("the function failed, or dropped the request without replying")]
    Failed = 8,
    #[error("the manifest has no function of that name")]
    UnknownFunction = 9,
    /// Nothing more can be done through this attachment.
    #[error("this process is no longer attached; a forked child must attach again")]
    Detached = 10,
    /// The function ran, at least in part.
    #[error("a function further down the chain is unavailable or overloaded")]
    Downstream = 11,
}

/// How a call ended, when no payload comes with it.
pub type Status = Result<(), Error>;

impl Error {
    const ALL: [Self; 11] = [
        Self::Deadline,
        Self::Unavailable,
        Self::Lost,
        Self::Overloaded,
        Self::Exhausted,
        Self::TooLarge,
        Self::Denied,
        Self::Failed,
        Self::UnknownFunction,
        Self::Detached,
        Self::Downstream,
    ];

    pub fn from_code(code: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|error| *error as u16 == code)
    }
}

fn encode_status(status: Status) -> u8 {
    status.map_or_else(|error| error as u8, |()| 0)
}

fn decode_status(code: u16) -> Result<Status, Malformed> {
    match code {
        0 => Ok(Ok(())),
        _ => Error::from_code(code).map(Err).ok_or(Malformed::Status(code)),
    }
}

/// What a descriptor or header means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A payload that wants a reply.
    Request = 1,
    /// A payload that wants none; the receiving library acknowledges it with `Done`.
    Message = 2,
    Reply = 3,
    /// Ends a call with a status. It needs neither buffer nor credit, so it always gets through.
    Done = 4,
    /// Between fabric peers: nothing but a [`Grant`].
    Credit = 5,
    /// Engine to agent: the tenant needs `len` more receive buffers.
    Want = 6,
    /// Agent to engine: a receive buffer.
    Post = 7,
    /// Engine to agent: free this buffer, unless somebody has claimed it.
    Release = 8,
    /// Agent to engine: instance `id` died after marking this buffer as sent. Did it arrive?
    Audit = 9,
    /// Between fabric peers that write: lock a buffer for this payload.
    Lock = 10,
    /// The answer to the oldest `Lock`: the buffer, or an error.
    Locked = 11,
    /// Between fabric peers that write: the oldest `id` payloads have been copied out.
    Copied = 12,
    /// Engine to agent: function `peer` should have `id` replicas.
    Scale = 13,
    /// An instance that was on standby, to its engine: it is now replica `id`. Engine to agent:
    /// that replica takes requests.
    Join = 14,
    /// Engine to agent: replica `id` has no instance any more.
    Leave = 15,
    /// Engine to instance: send this back once you are idle. Engine to agent: replica `id` is.
    Retire = 16,
    /// To an instance at which a call has expired. It answers with `Alive`.
    Probe = 17,
    Alive = 18,
    /// Engine to agent: instance `id` of tenant `peer` has left a probe unanswered for `len`
    /// seconds.
    Silent = 19,
    /// An instance, on each of its links: it takes requests, and `len` at once are no burden.
    Serving = 20,
    /// Likewise: send it no more. The peer answers with `Left`, after its last one.
    Leaving = 21,
    Left = 22,
    /// Gateway to engine: a `Request` for one certain instance.
    Piece = 23,
    /// Goes before a request that is traced, with its id and its [`Mark`].
    Trace = 24,
    /// Between fabric peers: whether the source's function serves there, as `id`.
    Presence = 25,
    /// Between fabric peers: a [`Grant`] that was lent, and is no longer needed.
    Surplus = 26,
}

impl Kind {
    fn decode(code: u8) -> Result<Self, Malformed> {
        use Kind::*;
        const ALL: [Kind; 26] = [
            Request, Message, Reply, Done, Credit, Want, Post, Release, Audit, Lock, Locked,
            Copied, Scale, Join, Leave, Retire, Probe, Alive, Silent, Serving, Leaving, Left,
            Piece, Trace, Presence, Surplus,
        ];
        ALL.get(usize::from(code).wrapping_sub(1)).copied().ok_or(Malformed::Kind(code))
    }

    /// Whether a buffer's bytes travel with it.
    pub fn has_payload(self) -> bool {
        matches!(self, Self::Request | Self::Message | Self::Reply | Self::Piece)
    }
}
