//! Two-sided delivery built from one-sided writes, in the two ways that NADINO §2.1 compares.
//!
//! A write tells the receiver nothing, and the paper's receivers poll memory for it. Here the
//! header follows each write as a doorbell, so that these variants can sleep as well as our own
//! path does.

mod write_copy;
mod write_lock;

use offpath_wire::{Header, NodeId, TenantId};
pub(crate) use write_copy::{WriteCopy, landing_layout};
pub(crate) use write_lock::WriteLock;

use crate::{Fabric, Span};

/// The region that a node keeps for its peers' writes. No tenant has this id.
pub(crate) const LANDING: TenantId = 256;

/// A buffer on the peer: in the destination's pool, or in [`LANDING`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub region: TenantId,
    pub index: u16,
}

pub(crate) trait OneSided: Fabric {
    /// Like [`Fabric::send`], into a buffer of our choosing.
    ///
    /// The peer then receives the header alone, with the slot's index as that of its `buffer`, or
    /// with an error as its `status` if the payload was lost.
    fn write(&mut self, peer: NodeId, header: &Header, payload: Span, to: Slot);
}
