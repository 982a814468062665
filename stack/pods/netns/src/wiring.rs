//! All that decides a joined half's device, routes and rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::binds::Claims;
use crate::values::{Intercept, Side};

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
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// Each half draws its own, so this also tells a half from an earlier one of the same name.
    pub tunnel: Tunnel,
    pub address: Option<Ipv4Addr>,
    pub address6: Option<Ipv6Addr>,
    pub intercept: Option<Intercept>,
    /// The first and the last port that the kernel may pick by itself.
    pub ephemeral: [u16; 2],
}

impl Proposal {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.address.map(IpAddr::V4).into_iter().chain(self.address6.map(IpAddr::V6)).collect()
    }
}

/// The way to the other node.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underlay {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub port: u16,
    pub mtu: u32,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wiring {
    pub side: Side,
    pub underlay: Underlay,
    pub agreed: Proposal,
}

impl Wiring {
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
        self.ephemeral_of(self.side)
    }

    /// The DPU is the home of every port but those that the host's kernel picks by itself. So
    /// the waiting falls to the host, which has the cores for it.
    pub fn claims(&self) -> Claims {
        let hosts = self.ephemeral_of(Side::Host);
        if self.side == Side::Host { Claims::Outside(hosts) } else { Claims::Inside(hosts) }
    }

    fn ephemeral_of(&self, side: Side) -> [u16; 2] {
        let [first, last] = self.agreed.ephemeral;
        let middle = first.midpoint(last);
        match side {
            Side::Host => [first, middle],
            Side::Dpu => [middle.saturating_add(1).min(last), last],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proposal(address: [u8; 4], ephemeral: [u16; 2]) -> Proposal {
        let address = Some(address.into());
        Proposal { tunnel: Tunnel::draw(), address, address6: None, intercept: None, ephemeral }
    }

    fn underlay(address: &str) -> Underlay {
        let address = address.parse().unwrap();
        Underlay { local: address, remote: address, port: 4789, mtu: 1500 }
    }

    /// As the host sees it, and as the DPU does.
    fn both(host: &Proposal, dpu: &Proposal) -> [Wiring; 2] {
        let underlay = underlay("192.0.2.1");
        [(Side::Host, host, dpu), (Side::Dpu, dpu, host)]
            .map(|(side, ours, theirs)| Wiring::new(side, underlay, ours.clone(), theirs.clone()))
    }

    #[test]
    fn both_sides_take_the_host_s_terms_and_the_dpu_s_proxy_if_the_host_has_none() {
        let intercept =
            |uid| Some(Intercept { inbound: 1, outbound: 2, uid, ..Default::default() });
        let host = proposal([10, 0, 0, 1], [100, 199]);
        let dpu = Proposal { intercept: intercept(7), ..proposal([10, 0, 0, 2], [300, 399]) };
        for wiring in both(&host, &dpu) {
            assert!(wiring.agreed == Proposal { intercept: intercept(7), ..host.clone() });
        }
        for wiring in both(&Proposal { intercept: intercept(8), ..host }, &dpu) {
            assert_eq!(wiring.agreed.intercept, intercept(8));
        }
    }

    #[test]
    fn the_ephemeral_ports_are_divided_without_a_gap_or_an_overlap() {
        for (whole, halves) in [
            ([32768, 60999], [[32768, 46883], [46884, 60999]]),
            ([65534, 65535], [[65534, 65534], [65535, 65535]]),
        ] {
            let half = proposal([10, 0, 0, 1], whole);
            assert_eq!(both(&half, &half).map(|wiring| wiring.ephemeral()), halves);
        }
    }

    #[test]
    fn the_tunnel_leaves_room_for_vxlan_s_headers() {
        let half = proposal([10, 0, 0, 1], [1, 2]);
        let mtu =
            |address| Wiring::new(Side::Host, underlay(address), half.clone(), half.clone()).mtu();
        assert_eq!([mtu("192.0.2.1"), mtu("2001:db8::1")], [1450, 1430]);
    }

    #[test]
    fn a_tunnel_has_a_24_bit_id_and_a_local_unicast_address_on_each_side() {
        assert!((0..100).all(|_| Tunnel::draw().id < 1 << 24));
        let tunnel = Tunnel { id: 1, macs: [[1, 2, 3, 4, 5], [255; 5]] };
        let macs = [Side::Host, Side::Dpu].map(|side| tunnel.mac(side));
        assert_eq!(macs, ["02:01:02:03:04:05", "02:ff:ff:ff:ff:ff"]);
    }
}
