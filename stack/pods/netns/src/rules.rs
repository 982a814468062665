//! A half's nftables table.
//!
//! A connection that belongs to the other side gets a mark, and marked packets are routed into the
//! tunnel as they are. Both halves own `localhost` and the pod's address, so the other kernel takes
//! them for its own, and marks the connection in turn for the replies.
//!
//! That also splits a redirect in two. The host's half only moves the packet, and the DPU's half
//! rewrites it, so the original destination is stored in the kernel that the proxy will ask.

use std::net::IpAddr;

use crate::routes::{DEVICE, MARK, PROXY_SOURCE};
use crate::values::{Intercept, Protocol, Side};
use crate::wiring::{Proposal, Wiring};

pub const TABLE: &str = "offpath";
/// Stands for `::1` inside the tunnel, since Linux takes that from no device but the loopback.
const LOOPBACK_ALIAS: &str = "fd4f:7479::1";
const OPENS: &str = "tcp flags & (syn | ack) == syn";

pub fn set_name(protocol: Protocol) -> String {
    format!("remote_{}", protocol.name())
}

#[derive(Default)]
struct Table(Vec<String>);

impl Table {
    /// `hook` is empty for a chain that others jump to.
    fn chain(&mut self, name: &str, hook: &str, rules: impl IntoIterator<Item = String>) {
        let rules = Vec::from_iter(rules).join("\n");
        self.0.push(format!("chain {name} {{\n{hook}\n{rules}\n}}"));
    }

    /// Replaces whatever table there is, in one transaction.
    fn script(self) -> String {
        format!("{}table inet {TABLE} {{\n{}\n}}\n", none(), self.0.join("\n"))
    }
}

/// Removes the table, if there is one.
pub fn none() -> String {
    format!("table inet {TABLE}\ndelete table inet {TABLE}\n")
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

fn to(address: IpAddr) -> String {
    format!("{} daddr {address}", family(address))
}

/// A proxy that was asked for its own port would connect to itself without end.
fn shield(address: IpAddr, intercept: &Intercept) -> [String; 2] {
    [intercept.inbound, intercept.outbound].map(|port| {
        format!("iif != lo {} tcp dport {port} {OPENS} reject with tcp reset", to(address))
    })
}

/// Matches the connections to the pod that are its proxy's to take.
fn is_inbound(address: IpAddr, intercept: &Intercept) -> String {
    let spared = intercept.exclude_inbound.iter().map(|port| format!(" tcp dport != {port}"));
    format!("{} {OPENS}{}", to(address), String::from_iter(spared))
}

/// Likewise for those from the pod, in the family of one of its addresses.
fn is_outbound(address: IpAddr, intercept: &Intercept) -> String {
    let ports = intercept.exclude_outbound.iter().map(|port| format!(" tcp dport != {port}"));
    let networks =
        intercept.exclude_networks.iter().filter(|it| family(it.address) == family(address));
    let networks = networks.map(|it| format!(" {} daddr != {it}", family(address)));
    let kind = if address.is_ipv4() { "meta nfproto ipv4" } else { "ip6 daddr != fe80::/10" };
    let spared = String::from_iter(ports.chain(networks));
    format!("oif != lo {kind} meta skuid != {} {OPENS}{spared}", intercept.uid)
}

fn redirect_own_traffic(table: &mut Table, addresses: &[IpAddr], intercept: &Intercept) {
    let rule = |it: &IpAddr| {
        format!("{} redirect to :{}", is_outbound(*it, intercept), intercept.outbound)
    };
    table.chain("redirect_own", "type nat hook output priority -100;", addresses.iter().map(rule));
}

/// No NetworkPolicy of the pod's selects its DPU half. So that half's own address serves only the
/// node's probes, and all else passes through the host half, where the policies apply.
fn seal(table: &mut Table, probers: &[IpAddr]) {
    let rules = |way: &str| {
        [
            format!("{way} {{ lo, {DEVICE} }} accept"),
            "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept".into(),
            "ct state established,related accept".into(),
        ]
    };
    let refusals = || ["meta l4proto tcp reject with tcp reset".into(), "reject".into()];
    let node = probers.iter().map(|it| format!("{} saddr {it} accept", family(*it)));
    let hook = |name| format!("type filter hook {name} priority filter;");
    let arriving = rules("iifname").into_iter().chain(node).chain(refusals());
    table.chain("seal_arriving", &hook("input"), arriving);
    table.chain("seal_leaving", &hook("output"), rules("oifname").into_iter().chain(refusals()));
}

/// For a half that waits, if it needs any. A host half then intercepts within its own namespace.
pub fn alone(proposal: &Proposal, probers: Option<&[IpAddr]>) -> Option<String> {
    let (mut table, addresses) = (Table::default(), proposal.addresses());
    probers.inspect(|it| seal(&mut table, it));
    if let Some(intercept) = proposal.intercept.as_ref().filter(|_| !addresses.is_empty()) {
        let hook = "type filter hook prerouting priority mangle;";
        table.chain("arriving", hook, addresses.iter().flat_map(|it| shield(*it, intercept)));
        let rule = |it: &IpAddr| {
            format!("{} redirect to :{}", is_inbound(*it, intercept), intercept.inbound)
        };
        let hook = "type nat hook prerouting priority dstnat;";
        table.chain("redirect_arriving", hook, addresses.iter().map(rule));
        redirect_own_traffic(&mut table, &addresses, intercept);
    }
    (!table.0.is_empty()).then(|| table.script())
}

/// The DPU's part of a redirect, for what the host's half has moved into the tunnel.
fn redirect_moved_traffic(table: &mut Table, addresses: &[IpAddr], intercept: &Intercept) {
    let Intercept { inbound, outbound, .. } = intercept;
    let mut rules = vec![format!("iifname != {DEVICE} accept")];
    for &address in addresses {
        let (family, is_inbound) = (family(address), is_inbound(address, intercept));
        let (own, loopback, pod) = match address {
            IpAddr::V4(it) => (format!("{{ 127.0.0.0/8, {it} }}"), "127.0.0.1", it.to_string()),
            IpAddr::V6(it) => {
                (format!("{{ ::1, {PROXY_SOURCE}, {it} }}"), "[::1]", format!("[{it}]"))
            }
        };
        rules.push(format!(
            "{family} daddr != {own} {OPENS} dnat {family} to {loopback}:{outbound}"
        ));
        rules
            .push(format!("{family} saddr != {own} {is_inbound} dnat {family} to {pod}:{inbound}"));
    }
    table.chain("redirect_arriving", "type nat hook prerouting priority dstnat;", rules);
}

/// A socket takes its segment size from the route that it had before the mark changed it.
fn clamp(wiring: &Wiring) -> [String; 2] {
    [("ipv4", 40), ("ipv6", 60)].map(|(family, headers)| {
        let size = wiring.mtu().saturating_sub(headers);
        format!("meta nfproto {family} tcp flags & syn == syn tcp option maxseg size set {size}")
    })
}

fn tunnel(table: &mut Table, wiring: &Wiring) {
    let peer = wiring.agreed.tunnel.mac(wiring.side.other());
    let rewrite = |from, to| format!("ip6 daddr {from} ip6 saddr set {to} ip6 daddr set {to}");
    let hook = "type filter hook prerouting priority raw;";
    let rules = [
        format!("iifname != {DEVICE} accept"),
        format!("ether saddr != {peer} drop"),
        rewrite(LOOPBACK_ALIAS, "::1"),
    ];
    table.chain("from_tunnel", hook, rules.into_iter().chain(clamp(wiring)));
    let hook = "type filter hook postrouting priority 300;";
    let rules = [format!("oifname != {DEVICE} accept"), rewrite("::1", LOOPBACK_ALIAS)];
    table.chain("to_tunnel", hook, rules.into_iter().chain(clamp(wiring)));

    // The host half forwards for its DPU half, and for nobody else.
    let through = ["iifname", "oifname"].map(|way| format!("{way} {DEVICE} accept"));
    let through = through.into_iter().filter(|_| wiring.side == Side::Host);
    let hook = "type filter hook forward priority filter; policy drop;";
    table.chain("passing", hook, through);
}

pub fn joined(wiring: &Wiring, probers: Option<&[IpAddr]>) -> String {
    let mut table = Table::default();
    let [tcp, udp] = Protocol::ALL.map(set_name);
    table.0.extend([&tcp, &udp].map(|name| format!("set {name} {{ type inet_service; }}")));
    tunnel(&mut table, wiring);
    probers.inspect(|it| seal(&mut table, it));

    let crosses = format!("ct mark set ct mark | {MARK:#x}");
    let steer = format!("ct mark & {MARK:#x} != 0 meta mark set meta mark | {MARK:#x}");
    // A TCP connection stays where it began. A datagram goes to wherever its port is now.
    let by_port = [
        format!("{OPENS} tcp dport @{tcp} {crosses}"),
        format!("meta l4proto udp ct direction original ct mark set ct mark & {:#x}", !MARK),
        format!("udp dport @{udp} {crosses}"),
    ];
    table.chain("by_port", "", by_port);

    let mut arriving = vec![format!("iifname {DEVICE} {crosses} accept"), "iif lo accept".into()];
    let mut leaving =
        vec!["ip daddr 127.0.0.0/8 jump by_port".into(), "ip6 daddr ::1 jump by_port".into()];
    let (addresses, intercept) = (wiring.agreed.addresses(), wiring.agreed.intercept.as_ref());
    for &address in &addresses {
        let to_pod = format!("{} jump by_port", to(address));
        leaving.push(to_pod.clone());
        if wiring.side == Side::Dpu {
            continue;
        }
        if let Some(intercept) = intercept {
            // Before any mark, which the refusal would inherit.
            arriving.extend(shield(address, intercept));
            arriving.push(format!("{} {crosses}", is_inbound(address, intercept)));
            leaving.push(format!("{} {crosses}", is_outbound(address, intercept)));
        }
        arriving.push(to_pod);
    }
    if let (Side::Dpu, Some(intercept)) = (wiring.side, intercept) {
        redirect_moved_traffic(&mut table, &addresses, intercept);
        redirect_own_traffic(&mut table, &addresses, intercept);
    }
    arriving.push(steer.clone());
    leaving.push(steer);
    table.chain("arriving", "type filter hook prerouting priority mangle;", arriving);
    table.chain("leaving", "type route hook output priority mangle;", leaving);
    table.script()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wiring::{Tunnel, Underlay};

    fn proxy() -> Intercept {
        Intercept { inbound: 15006, outbound: 15001, uid: 1337, ..Default::default() }
    }

    fn joined(wiring: &Wiring) -> String {
        super::joined(wiring, None)
    }

    fn wiring(side: Side, intercept: Option<Intercept>) -> Wiring {
        let (node, address) = ([192, 0, 2, 1].into(), Some([10, 0, 0, 1].into()));
        let agreed = Proposal {
            tunnel: Tunnel::draw(),
            address,
            address6: None,
            intercept,
            ephemeral: [1, 2],
        };
        Wiring {
            side,
            underlay: Underlay { local: node, remote: node, port: 1, mtu: 1500 },
            agreed,
        }
    }

    fn chain<'a>(script: &'a str, name: &str) -> &'a str {
        let rest = script.split_once(&format!("chain {name} {{\n")).unwrap().1;
        rest.split_once("\n}").unwrap().0
    }

    #[test]
    fn only_the_side_with_the_proxy_rewrites_destinations() {
        let rewrites = |script: String| script.contains("type nat");
        assert!(rewrites(joined(&wiring(Side::Dpu, Some(proxy())))));
        assert!(rewrites(alone(&wiring(Side::Host, Some(proxy())).agreed, None).unwrap()));
        assert!(!rewrites(joined(&wiring(Side::Host, Some(proxy())))));
        assert!(!rewrites(joined(&wiring(Side::Dpu, None))));
    }

    #[test]
    fn only_the_host_forwards_and_only_through_the_tunnel() {
        let [host, dpu] = [Side::Host, Side::Dpu].map(|side| joined(&wiring(side, None)));
        let rules = |script| Vec::from_iter(chain(script, "passing").lines());
        assert!(rules(&host)[0].ends_with("policy drop;"));
        let through = ["iifname", "oifname"].map(|way| format!("{way} {DEVICE} accept"));
        assert_eq!(rules(&host)[1..], through);
        assert_eq!(rules(&dpu), rules(&host)[..1]);
    }

    #[test]
    fn the_proxy_s_ports_are_refused_before_a_packet_is_steered() {
        let script = joined(&wiring(Side::Host, Some(proxy())));
        let before_steering = chain(&script, "arriving").split_once("jump by_port").unwrap().0;
        for port in [proxy().inbound, proxy().outbound] {
            assert!(before_steering.contains(&format!("dport {port} {OPENS} reject")), "{script}");
        }
    }
}
