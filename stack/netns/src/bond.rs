//! All that decides a joined half's device, routes and rules.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::terms::{Intercept, Side};

/// A pair's VXLAN tunnel. Anybody who can reach a node can send it VXLAN, so these numbers are
/// random, and a frame without them is dropped.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub id: u32,
    macs: [[u8; 5]; 2],
}

impl Tunnel {
    pub fn draw() -> Self {
        let id = u32::from_le_bytes(offpath_os::random()) >> 8;
        Self { id, macs: [offpath_os::random(), offpath_os::random()] }
    }

    /// A unicast address that no vendor owns.
    pub fn mac(&self, side: Side) -> String {
        self.macs[side as usize].iter().fold("02".into(), |mac, it| format!("{mac}:{it:02x}"))
    }
}

/// What a half brings to its pair. The host's holds wherever it says anything.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// Each half draws its own, so this also tells a half from an earlier one of the same name.
    pub tunnel: Tunnel,
    pub address: Option<Ipv4Addr>,
    pub intercept: Option<Intercept>,
    /// The first and the last port that the kernel may pick by itself.
    pub ephemeral: [u16; 2],
}

/// The way to the other node.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underlay {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub port: u16,
    pub mtu: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bond {
    pub side: Side,
    pub underlay: Underlay,
    pub agreed: Proposal,
}

impl Bond {
    pub fn new(side: Side, underlay: Underlay, ours: Proposal, theirs: Proposal) -> Self {
        let (host, dpu) = if side == Side::Host { (ours, theirs) } else { (theirs, ours) };
        let agreed = Proposal { intercept: host.intercept.or(dpu.intercept), ..host };
        Self { side, underlay, agreed }
    }

    /// The tunnel's. VXLAN adds IP, UDP, itself and Ethernet.
    pub fn mtu(&self) -> u32 {
        let ip = if self.underlay.remote.is_ipv4() { 20 } else { 40 };
        self.underlay.mtu.saturating_sub(ip + 8 + 8 + 14)
    }

    /// This side's half of the range, so that the two kernels never pick the same port.
    pub fn ephemeral(&self) -> [u16; 2] {
        let [first, last] = self.agreed.ephemeral;
        let middle = first.midpoint(last);
        match self.side {
            Side::Host => [first, middle],
            Side::Dpu => [middle.saturating_add(1).min(last), last],
        }
    }
}
