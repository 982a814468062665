//! A connection's state in shared memory. All zeroes is a new connection.
//!
//! It holds all that processes which share a socket must agree on, so it survives `fork`.
//! Words are grouped in cache lines by who reads them and how often they change.

use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::preview::Preview;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Client,
    Server,
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

/// A flag that is only ever raised. Unlike with `AtomicBool`, any bits are a valid value.
#[derive(Debug)]
#[repr(transparent)]
pub struct Flag(AtomicU32);

impl Flag {
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::SeqCst) != 0
    }

    /// Whether this call raised it.
    pub fn raise(&self) -> bool {
        self.0.swap(1, Ordering::SeqCst) == 0
    }
}

/// What an end shows its peer. It changes rarely.
#[repr(C, align(128))]
pub struct Signs {
    /// It has been granted the slot.
    pub present: Flag,
    /// Its calls look at the slot, and its socket is in the connection's tap.
    pub attached: Flag,
    /// It will look for its input in shared memory.
    pub joined: Flag,
    /// Its output goes there, after `kernel_sent` bytes.
    pub switched: Flag,
    /// Nothing more is to be written there, in either direction.
    pub returning: Flag,
    /// Its output that is still there stays there: the kernel may have later bytes, or a FIN.
    pub sealed: Flag,
    /// Its socket may be, or is sure to be, read by something that cannot see shared memory.
    pub may_have_escaped: Flag,
    pub has_escaped: Flag,
    /// It has called `shutdown`, so its FIN need not mean that it is closed.
    pub has_shut: Flag,
    /// It has no more use for the slot.
    pub has_left: Flag,
    /// How often it has asked to be woken, for input and for room.
    pub(crate) asked_data: AtomicU32,
    pub(crate) asked_room: AtomicU32,
    /// The bytes that it sent through the kernel ahead of those in shared memory.
    pub kernel_sent: AtomicU64,
}

#[repr(C, align(128))]
pub(crate) struct Written {
    pub(crate) bytes: AtomicU64,
    pub(crate) preview: Preview,
}

#[repr(C, align(128))]
pub(crate) struct Read {
    pub(crate) bytes: AtomicU64,
    /// Blocks of the peer's record that it has finished with.
    pub(crate) record_blocks: AtomicU64,
}

/// What only the processes of one end use.
#[repr(C, align(128))]
pub struct End {
    pub write_lock: AtomicU32,
    pub read_lock: AtomicU32,
    /// The kernel has reported the peer's FIN or RST.
    pub hung_up: Flag,
    /// The peer went without reading all, which TCP would have answered with RST.
    pub reset: Flag,
    /// An errno that has yet to be reported.
    pub error: AtomicI32,
    /// Whether `O_NONBLOCK` was set when last asked.
    pub was_nonblocking: AtomicU32,
    /// How often a write has found no room.
    pub stalls: AtomicU32,
    pub kernel_read: AtomicU64,
    /// The peer's requests to be woken that have been met.
    pub(crate) answered_data: AtomicU32,
    pub(crate) answered_room: AtomicU32,
    /// Blocks taken for output: in all, and from the record.
    pub(crate) blocks: AtomicU64,
    pub(crate) record_blocks: AtomicU64,
    /// A copy of [`Written::bytes`]. That line is with the peer, which polls it, and reading it
    /// would cost each write a trip between cores. The copy is stored first, so a writer that is
    /// killed in between leaves whole bytes, which the next write shows.
    pub(crate) written: AtomicU64,
    /// In a mirrored region: how often it has asked to catch up with the other side, and been
    /// answered.
    pub(crate) questions: AtomicU32,
    pub(crate) answers: AtomicU32,
}

#[repr(C)]
pub(crate) struct Half {
    pub(crate) signs: Signs,
    pub(crate) written: Written,
    pub(crate) read: Read,
    pub(crate) end: End,
}

/// The block maps of the two directions follow it.
#[repr(C)]
pub(crate) struct Header {
    /// Names the connection that has the slot. Zero when none has.
    pub(crate) generation: AtomicU64,
    /// In a mirrored region: both ends are on this side, so nothing crosses.
    pub(crate) is_together: Flag,
    pub(crate) halves: [Half; 2],
}

const _: () = assert!(size_of::<Header>() == 9 * 128, "x86-64 and arm64 must agree on this");
