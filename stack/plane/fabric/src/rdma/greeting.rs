//! What peers tell each other before they connect any queue pair.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use offpath_manifest::Transfer;
use offpath_os::socket::Connection;
use offpath_wire::{Layout, TenantId};
use serde::{Deserialize, Serialize};

/// The tenant whose payloads a queue pair carries, or `None` for the control lane.
pub(crate) type Lane = Option<TenantId>;

/// The secret, then the lane's number.
pub(crate) type Ticket = [u8; 18];

/// Where the side that was dialled listens on RDMA CM, for this link alone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub address: SocketAddr,
    /// Follows each header, to tell this link's unfinished messages from those of others. Never 0.
    pub mark: u64,
    secret: [u8; 16],
}

impl Invitation {
    pub fn new(address: SocketAddr) -> Self {
        let mark = u64::from_ne_bytes(offpath_os::random()) | 1;
        Self { address, mark, secret: offpath_os::random() }
    }

    /// Goes with a request to RDMA CM, and shows that it is from the peer that proved the key.
    pub fn ticket(&self, lane: usize) -> Ticket {
        let ticket = [&self.secret[..], &(lane as u16).to_le_bytes()].concat();
        ticket.try_into().expect("these are a ticket's parts")
    }

    /// Compares in constant time. RDMA CM pads what it was given.
    pub fn admits(&self, lane: usize, shown: &[u8]) -> bool {
        shown.first_chunk().is_some_and(|shown: &Ticket| {
            shown.iter().zip(self.ticket(lane)).fold(0, |differs, (a, b)| differs | (a ^ b)) == 0
        })
    }
}

/// A region that takes one-sided writes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Window {
    pub region: TenantId,
    pub layout: Layout,
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub invitation: Option<Invitation>,
    pub mtu: u32,
    pub transfer: Transfer,
    pub queue_pairs: u16,
    /// Those that have a receive queue on this side.
    pub tenants: Vec<TenantId>,
    pub windows: Vec<Window>,
}

impl Greeting {
    /// Returns the peer's.
    pub fn exchange(&self, connection: &Connection) -> io::Result<Self> {
        connection.send(self, &[])?;
        let (theirs, _) = connection.recv::<Self>()?;
        if (theirs.transfer, theirs.queue_pairs) != (self.transfer, self.queue_pairs) {
            let why = "it has another `transfer` or `queue_pairs`; give every node one manifest";
            return Err(io::Error::other(why));
        }
        Ok(theirs)
    }

    /// The lanes of the link, on which both sides agree: control first, then by tenant.
    pub fn lanes(&self, theirs: &Self) -> Vec<Lane> {
        let tenants: BTreeSet<_> = self.tenants.iter().chain(&theirs.tenants).copied().collect();
        let pool = |tenant| std::iter::repeat_n(Some(tenant), self.queue_pairs.into());
        [None].into_iter().chain(tenants.into_iter().flat_map(pool)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_admits_to_one_lane_of_one_link() {
        let [ours, other] = [(); 2].map(|()| Invitation::new(([127, 0, 0, 1], 1).into()));
        assert!(ours.admits(3, &[&ours.ticket(3)[..], &[0; 38]].concat()));
        assert!(!ours.admits(4, &ours.ticket(3)));
        assert!(!ours.admits(3, &other.ticket(3)));
        assert!(!ours.admits(0, &ours.ticket(0)[..16]));
    }
}
