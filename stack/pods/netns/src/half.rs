//! One namespace of a pair, from when it is handed to the daemon until it leaves.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::binds::BindWatch;
use anyhow::{Context, Result, bail, ensure};

use crate::admin_socket::Join;
use crate::namespace::Namespace;
use crate::ports::PortSpace;
use crate::record::{self, Record, Stage};
use crate::values::Side;
use crate::wiring::{Proposal, Tunnel, Wiring};
use crate::{routes, rules};

const EPHEMERAL: &str = "ipv4/ip_local_port_range";
const RESERVED: &str = "ipv4/ip_local_reserved_ports";
/// The kernel tells of no end to a port that Multipath TCP has bound. Without it, programs that
/// try it first, as Go's servers do, use TCP.
const MULTIPATH: &str = "mptcp/enabled";
const NO_ADDRESS: &str =
    "interception needs the pod's address; give the host half an address before it joins";

pub struct Half {
    pub record: Record,
    pub ports: PortSpace,
    side: Side,
    file: PathBuf,
    namespace: Namespace,
    /// The other side's ports within this side's ephemeral range, once the kernel has been told.
    reserved: Option<Vec<u16>>,
}

fn ephemeral_range(namespace: &Namespace) -> Option<[u16; 2]> {
    let text = namespace.sysctl(EPHEMERAL)?;
    let mut ends = text.split_whitespace().map(str::parse);
    Some([ends.next()?.ok()?, ends.next()?.ok()?])
}

fn as_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    if let IpAddr::V4(address) = address { Some(address) } else { None }
}

/// The node's own address on the way to `pod`.
fn source_for(pod: IpAddr) -> Option<IpAddr> {
    let probe = UdpSocket::bind(if pod.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    probe.connect((pod, 9)).and_then(|()| probe.local_addr()).ok().map(|it| it.ip())
}

fn can_intercept(proposal: &Proposal) -> bool {
    proposal.intercept.is_none() || !proposal.addresses().is_empty()
}

impl Half {
    pub fn new(
        side: Side,
        join: Join,
        namespace: Namespace,
        tunnel: Tunnel,
        folder: &Path,
        watch: &Arc<BindWatch>,
    ) -> Result<Self> {
        ensure!(
            !routes::has_device(&namespace),
            "{} already has a device {}; have it leave the daemon that it was given to",
            join.netns.display(),
            routes::DEVICE
        );
        let own = routes::addresses(&namespace)?;
        let address = match (side, join.address) {
            (Side::Dpu, _) => None,
            (Side::Host, None) => own.iter().find_map(|it| as_ipv4(*it)),
            (Side::Host, given) => given,
        };
        let is_special = |it: &Ipv4Addr| {
            it.is_loopback() || it.is_unspecified() || it.is_multicast() || it.is_broadcast()
        };
        if let Some(address) = address.filter(is_special) {
            bail!("{address} cannot be a pod's address; give the one on its interface");
        }
        let address6 = own.iter().find_map(|it| match it {
            IpAddr::V6(it) if side == Side::Host => Some(*it),
            _ => None,
        });
        let ephemeral = ephemeral_range(&namespace).context("cannot read the range of ports")?;
        let intercept = join.intercept.clone();
        let proposal = Proposal { tunnel, address, address6, intercept, ephemeral };
        ensure!(side == Side::Dpu || can_intercept(&proposal), NO_ADDRESS);
        let is_pod_on_dpu = side == Side::Dpu && join.realm.is_some();
        let probers = is_pod_on_dpu.then(|| own.into_iter().filter_map(source_for).collect());
        let file = record::file(folder, &join.pair);
        let (cookie, originals) = (namespace.cookie, Default::default());
        let record = Record { join, cookie, proposal, probers, stage: Stage::Changing, originals };
        let ports = PortSpace::watch(watch, &namespace)?;
        let mut half = Self { record, ports, side, file, namespace, reserved: None };
        let mut settle = || {
            half.tune(&[(MULTIPATH, "0")])?;
            half.rules_apart().map_or(Ok(()), |script| half.nft(&script))?;
            half.reach(Stage::Apart)
        };
        match settle() {
            Ok(()) => Ok(half),
            Err(error) => {
                let _ = half.leave();
                Err(error)
            }
        }
    }

    /// Takes over from an earlier daemon, without disturbing traffic.
    pub fn adopt(side: Side, file: &Path, watch: &Arc<BindWatch>) -> Result<Self> {
        let record = Record::load(file)?;
        let namespace = Namespace::open(&record.join.netns).ok();
        let namespace = namespace.filter(|it| it.cookie == record.cookie);
        let namespace = namespace.context("its namespace has gone")?;
        let ports = PortSpace::watch(watch, &namespace)?;
        let mut half = Self { record, ports, side, file: file.into(), namespace, reserved: None };
        let is_whole = half.wiring().is_some_and(|it| it.side == side)
            && routes::has_device(&half.namespace)
            && half.ports.adopt().is_ok();
        if !is_whole {
            half.separate()?;
        }
        Ok(half)
    }

    pub fn wiring(&self) -> Option<&Wiring> {
        if let Stage::Bonded(wiring) = &self.record.stage { Some(wiring) } else { None }
    }

    /// Whether its path still leads to it. The daemon's own hold on it does not count.
    pub fn is_alive(&self) -> bool {
        self.namespace.is_at(&self.record.join.netns)
    }

    fn reach(&mut self, stage: Stage) -> Result<()> {
        self.record.stage = stage;
        self.record.save(&self.file)
    }

    fn nft(&self, script: &str) -> Result<()> {
        self.namespace.run(&["nft", "--file", "-"], script).map(drop)
    }

    fn rules_apart(&self) -> Option<String> {
        rules::alone(&self.record.proposal, self.record.probers.as_deref())
    }

    /// Sets those of the sysctls that this kernel has.
    fn tune(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        let mut present = Vec::new();
        for &(name, value) in settings {
            if let Some(original) = self.namespace.sysctl(name) {
                self.record.originals.entry(name.into()).or_insert(original);
                present.push((name, value));
            }
        }
        self.record.save(&self.file)?;
        present.into_iter().try_for_each(|(name, value)| self.namespace.set_sysctl(name, value))
    }

    fn restore(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for (name, value) in self.record.originals.iter().filter(|it| is_wanted(it.0)) {
            self.namespace.set_sysctl(name, value)?;
        }
        self.record.originals.retain(|name, _| !is_wanted(name));
        Ok(())
    }

    /// After an error, [`separate`](Self::separate) clears up.
    pub fn join(&mut self, wiring: Wiring) -> Result<()> {
        if self.wiring() == Some(&wiring) {
            return Ok(());
        }
        self.separate()?;
        ensure!(can_intercept(&wiring.agreed), NO_ADDRESS);
        self.reach(Stage::Changing)?;
        let [first, last] = wiring.ephemeral();
        let range = format!("{first} {last}");
        // Packets come out of the tunnel with this namespace's own addresses as their source.
        let mut settings = vec![(EPHEMERAL, &*range), ("ipv4/conf/all/rp_filter", "0")];
        settings.extend(match self.side {
            Side::Host => &[("ipv4/ip_forward", "1")][..],
            // On a network that both halves share, only the host's may answer for the address.
            Side::Dpu => &[("ipv4/conf/all/arp_ignore", "1"), ("ipv4/conf/all/arp_announce", "2")],
        });
        if self.side == Side::Host && wiring.agreed.address6.is_some() {
            settings.push(("ipv6/conf/all/forwarding", "1"));
        }
        self.tune(&settings)?;
        routes::add(&self.namespace, &wiring)?;
        self.nft(&rules::joined(&wiring, self.record.probers.as_deref()))?;
        // A segment that conntrack found out of place would lose its mark, and draw a reset.
        self.tune(&[("netfilter/nf_conntrack_tcp_be_liberal", "1")])?;
        self.reach(Stage::Bonded(wiring.into()))
    }

    /// Follows a change of either side's ports.
    pub fn steer(&mut self) -> Result<()> {
        let Some([first, last]) = self.wiring().map(Wiring::ephemeral) else { return Ok(()) };
        self.ports.steer()?;
        // Otherwise a bind to port 0 might be given one of them, and then be refused.
        let numbers = self.ports.remote.iter().map(|it| it.number);
        let reserved = Vec::from_iter(numbers.filter(|it| (first..=last).contains(it)));
        if self.reserved.as_ref() != Some(&reserved) {
            let original = self.record.originals.get(RESERVED).cloned();
            let original = original.or_else(|| self.namespace.sysctl(RESERVED));
            let all =
                reserved.iter().map(u16::to_string).chain(original.filter(|it| !it.is_empty()));
            self.tune(&[(RESERVED, &Vec::from_iter(all).join(","))])?;
            self.reserved = Some(reserved);
        }
        Ok(())
    }

    fn unwire(&mut self, rules: &str) -> Result<()> {
        // A full disk must not keep the rules in place.
        let _ = self.reach(Stage::Changing);
        self.reserved = None;
        self.ports.forget_remote()?;
        let replaced = self.nft(rules);
        routes::remove(&self.namespace).and(replaced)
    }

    /// Goes back to waiting for the other half.
    pub fn separate(&mut self) -> Result<()> {
        if self.record.stage == Stage::Apart {
            return Ok(());
        }
        self.unwire(&self.rules_apart().unwrap_or_else(rules::none))?;
        self.restore(|name| name != MULTIPATH)?;
        self.reach(Stage::Apart)
    }

    /// Leaves the namespace as it was found.
    pub fn leave(mut self) -> Result<()> {
        let has_rules = self.record.stage != Stage::Apart || self.rules_apart().is_some();
        let cleared = if has_rules { self.unwire(&rules::none()) } else { Ok(()) };
        let restored = self.restore(|_| true);
        let _ = fs::remove_file(&self.file);
        cleared.and(restored)
    }
}
