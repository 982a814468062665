//! A half's end of the tunnel, and the routes that lead into it.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::namespace::Namespace;
use crate::values::Side;
use crate::wiring::Wiring;

pub const DEVICE: &str = "hetero0";
/// A bit that kube-proxy, Istio, Calico and Cilium leave alone.
pub const MARK: u32 = 0x1000;
/// Istio's proxy calls its app from this address, as from 127.0.0.6 in IPv4.
pub const PROXY_SOURCE: &str = "::6";
const TABLE: u32 = 7479;
/// For each family: `ip`'s option, and a next hop that only stands for the other end's MAC address.
const IPV4: (&str, &str) = ("-4", "169.254.74.79");
const IPV6: (&str, &str) = ("-6", "fe80::7479");

/// Marked packets are for addresses of our own, so their rule must come before the local table's,
/// which therefore moves from preference 0.
fn policy() -> [String; 2] {
    [format!("pref 1 fwmark {MARK:#x}/{MARK:#x} table {TABLE}"), "pref 2 table local".into()]
}

pub fn has_device(namespace: &Namespace) -> bool {
    namespace.sysctl(&format!("ipv4/conf/{DEVICE}/forwarding")).is_some()
}

fn has_ipv6(namespace: &Namespace) -> bool {
    namespace.sysctl("ipv6/conf/lo/disable_ipv6").is_some_and(|it| it == "0")
}

/// Those that are good beyond the namespace.
pub fn addresses(namespace: &Namespace) -> Result<Vec<IpAddr>> {
    #[derive(Deserialize)]
    struct Device {
        #[serde(default)]
        addr_info: Vec<Address>,
    }
    #[derive(Deserialize)]
    struct Address {
        local: Option<IpAddr>,
    }
    let listing = namespace.run(&["ip", "-json", "address", "show", "scope", "global"], "")?;
    let devices: Vec<Device> = serde_json::from_str(&listing).context("`ip` is not iproute2's")?;
    Ok(devices.into_iter().flat_map(|it| it.addr_info).filter_map(|it| it.local).collect())
}

/// Made from the node's namespace, the device sends and receives there.
fn add_device(namespace: &Namespace, wiring: &Wiring) -> Result<()> {
    let (way, id, mtu) = (wiring.underlay, wiring.agreed.tunnel.id, wiring.mtu());
    let command = format!(
        "ip link add {DEVICE} netns /proc/self/fd/0 mtu {mtu} type vxlan id {id} \
         local {} remote {} dstport {} nolearning",
        way.local, way.remote, way.port
    );
    namespace.lend(&Vec::from_iter(command.split(' '))).with_context(|| {
        format!("cannot make a tunnel, which takes the module vxlan and UDP port {}", way.port)
    })?;
    for (name, value) in [("route_localnet", "1"), ("accept_local", "1"), ("rp_filter", "0")] {
        namespace.set_sysctl(&format!("ipv4/conf/{DEVICE}/{name}"), value)?;
    }
    Ok(())
}

fn route(wiring: &Wiring, next_hop: &str, options: &str) -> Vec<String> {
    let peer = wiring.agreed.tunnel.mac(wiring.side.other());
    let mut lines = vec![
        format!("neighbour add {next_hop} lladdr {peer} dev {DEVICE} nud permanent"),
        format!("route add default via {next_hop} dev {DEVICE} table {TABLE} {options}"),
    ];
    lines.extend(policy().map(|rule| format!("rule add {rule}")));
    lines.push("rule delete pref 0 table local".into());
    lines
}

fn ipv6(namespace: &Namespace, wiring: &Wiring) -> Result<Vec<String>> {
    let mut lines = match wiring.agreed.address6.filter(|_| wiring.side == Side::Dpu) {
        None => route(wiring, IPV6.1, ""),
        Some(pod) => {
            let add = |address: &str| format!("address add {address}/128 dev {DEVICE} nodad");
            let mut lines = vec![add(&pod.to_string())];
            lines.extend(wiring.agreed.intercept.as_ref().map(|_| add(PROXY_SOURCE)));
            lines.extend(route(wiring, IPV6.1, &format!("src {pod}")));
            // No rule matches a socket for having no address yet, so the exceptions come first.
            let own = addresses(namespace)?.into_iter().filter(IpAddr::is_ipv6);
            lines.extend(own.map(|it| format!("rule add pref {} from {it} table main", TABLE - 1)));
            lines.push(format!("rule add pref {TABLE} iif lo table {TABLE}"));
            lines
        }
    };
    if wiring.side == Side::Host {
        lines.push(format!("route add {PROXY_SOURCE} via {} dev {DEVICE}", IPV6.1));
    }
    // A route to ::1 is good only for packets from its own device.
    lines.push(format!("route add local ::1 dev {DEVICE} table local"));
    Ok(lines)
}

pub fn add(namespace: &Namespace, wiring: &Wiring) -> Result<()> {
    add_device(namespace, wiring)?;
    let has_ipv6 = has_ipv6(namespace);
    if has_ipv6 {
        namespace.set_sysctl(&format!("ipv6/conf/{DEVICE}/addr_gen_mode"), "1")?;
        namespace.set_sysctl(&format!("ipv6/conf/{DEVICE}/disable_ipv6"), "0")?;
    }
    let mac = wiring.agreed.tunnel.mac(wiring.side);
    let mut lines = vec!["link set lo up".into(), format!("link set {DEVICE} address {mac} up")];
    let borrowed = wiring.agreed.address.filter(|_| wiring.side == Side::Dpu);
    lines.extend(borrowed.map(|it| format!("address add {it}/32 dev {DEVICE}")));
    let source = borrowed.map_or(String::new(), |it| format!("src {it}"));
    lines.extend(route(wiring, IPV4.1, &format!("onlink {source}")));
    // The DPU half speaks as the pod, unless a socket already has the half's own address.
    for source in borrowed.into_iter().flat_map(|it| [it, Ipv4Addr::UNSPECIFIED]) {
        lines.push(format!("rule add pref {TABLE} from {source}/32 iif lo table {TABLE}"));
    }
    namespace.run(&["ip", IPV4.0, "-batch", "-"], &lines.join("\n"))?;
    if has_ipv6 {
        namespace.run(&["ip", IPV6.0, "-batch", "-"], &ipv6(namespace, wiring)?.join("\n"))?;
    }
    Ok(())
}

/// Undoes as much of [`add`] as was done.
pub fn remove(namespace: &Namespace) -> Result<()> {
    let mut lines = vec!["rule add pref 0 table local protocol kernel".to_owned()];
    lines.extend(policy().map(|rule| format!("rule delete {rule}")));
    lines.extend(std::iter::repeat_n(format!("rule delete pref {TABLE} table {TABLE}"), 2));
    lines.push(format!("rule flush pref {}", TABLE - 1));
    // `-force` goes on past what is not there. The routes go with the device.
    let _ = namespace.run(&["ip", IPV6.0, "-force", "-batch", "-"], &lines.join("\n"));
    lines.push(format!("link delete {DEVICE}"));
    let _ = namespace.run(&["ip", IPV4.0, "-force", "-batch", "-"], &lines.join("\n"));
    ensure!(!has_device(namespace), "cannot remove the device {DEVICE}");
    Ok(())
}
