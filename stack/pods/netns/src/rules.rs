//! A half's nftables table.
//!
//! A connection that belongs to the other side gets a mark, and marked packets are routed into the
//! tunnel as they are. Both halves own `localhost` and the pod's address, so the other kernel takes
//! them for its own, and marks the connection in turn for the replies.
//!
//! That also splits a redirect in two. The host's half only moves the packet, and the DPU's half
//! rewrites it, so the original destination is stored in the kernel that the proxy will ask.

use std::net::Ipv4Addr;

use crate::routes::{DEVICE, MARK};
use crate::values::{Intercept, Protocol, Side};
use crate::wiring::Wiring;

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

/// A proxy that was asked for its own port would connect to itself without end.
fn shield(address: Ipv4Addr, Intercept { inbound, outbound, .. }: Intercept) -> [String; 2] {
    [inbound, outbound].map(|port| {
        format!("iif != lo ip daddr {address} tcp dport {port} {OPENS} reject with tcp reset")
    })
}

fn leaves_app(Intercept { uid, .. }: Intercept) -> String {
    format!("oif != lo meta nfproto ipv4 meta skuid != {uid} {OPENS}")
}

fn redirect_own_traffic(table: &mut Table, intercept: Intercept) {
    let rule = format!("{} redirect to :{}", leaves_app(intercept), intercept.outbound);
    table.chain("redirect_own", "type nat hook output priority -100;", [rule]);
}

/// Interception within one namespace, for a host half that waits.
pub fn alone(address: Ipv4Addr, intercept: Intercept) -> String {
    let mut table = Table::default();
    let hook = "type filter hook prerouting priority mangle;";
    table.chain("arriving", hook, shield(address, intercept));
    let rule = format!("ip daddr {address} {OPENS} redirect to :{}", intercept.inbound);
    table.chain("redirect_arriving", "type nat hook prerouting priority dstnat;", [rule]);
    redirect_own_traffic(&mut table, intercept);
    table.script()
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

pub fn joined(wiring: &Wiring) -> String {
    let mut table = Table::default();
    let [tcp, udp] = Protocol::ALL.map(set_name);
    table.0.extend([&tcp, &udp].map(|name| format!("set {name} {{ type inet_service; }}")));
    tunnel(&mut table, wiring);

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
    if let Some(address) = wiring.agreed.address {
        let to_pod = format!("ip daddr {address} jump by_port");
        if wiring.side == Side::Host {
            // Before any mark, which the refusal would inherit.
            arriving.extend(wiring.agreed.intercept.into_iter().flat_map(|it| shield(address, it)));
            arriving.push(to_pod.clone());
        }
        leaving.push(to_pod);
        match (wiring.side, wiring.agreed.intercept) {
            (_, None) => {}
            (Side::Host, Some(intercept)) => {
                arriving.push(format!("ip daddr {address} {OPENS} {crosses}"));
                leaving.push(format!("{} {crosses}", leaves_app(intercept)));
            }
            (Side::Dpu, Some(intercept)) => {
                let Intercept { inbound, outbound, .. } = intercept;
                let pod = format!("{{ 127.0.0.0/8, {address} }}");
                let rules = [
                    format!("iifname != {DEVICE} accept"),
                    format!("ip daddr != {pod} {OPENS} dnat ip to 127.0.0.1:{outbound}"),
                    format!("ip saddr != {pod} {OPENS} redirect to :{inbound}"),
                ];
                let hook = "type nat hook prerouting priority dstnat;";
                table.chain("redirect_arriving", hook, rules);
                redirect_own_traffic(&mut table, intercept);
            }
        }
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
    use crate::wiring::{Proposal, Tunnel, Underlay};

    const PROXY: Intercept = Intercept { inbound: 15006, outbound: 15001, uid: 1337 };

    fn wiring(side: Side, intercept: Option<Intercept>) -> Wiring {
        let (node, address) = ([192, 0, 2, 1].into(), Some([10, 0, 0, 1].into()));
        let agreed = Proposal { tunnel: Tunnel::draw(), address, intercept, ephemeral: [1, 2] };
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
        assert!(rewrites(joined(&wiring(Side::Dpu, Some(PROXY)))));
        assert!(rewrites(alone([10, 0, 0, 1].into(), PROXY)));
        assert!(!rewrites(joined(&wiring(Side::Host, Some(PROXY)))));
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
        let script = joined(&wiring(Side::Host, Some(PROXY)));
        let before_steering = chain(&script, "arriving").split_once("jump by_port").unwrap().0;
        for port in [PROXY.inbound, PROXY.outbound] {
            assert!(before_steering.contains(&format!("dport {port} {OPENS} reject")), "{script}");
        }
    }
}
