//! What a scenario file holds. Every default's source is in `docs/osmosis.md`.

mod check;
mod sizes;
mod source;

use std::net::IpAddr;
use std::path::PathBuf;

pub use check::MAX_CYCLE;
use offpath_manifest::Bytes;
use offpath_sched::UnitPolicy;
use serde::Deserialize;
pub use sizes::Sizes;
pub use source::Source;

use crate::Cycle;
use crate::nic::Engine;

pub const PAGE: u64 = 4096;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    pub seed: u64,
    /// When to stop, if not after the last packet.
    pub cycles: Option<Cycle>,
    /// The timeline's first step.
    pub window: Cycle,
    pub pcap: Option<PathBuf>,
    pub pcap_timing: Timing,
    pub nic: Hardware,
    pub tenants: Vec<Tenant>,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            seed: 1,
            cycles: None,
            window: 1000,
            pcap: None,
            pcap_timing: Timing::Captured,
            nic: Hardware::default(),
            tenants: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Timing {
    Captured,
    LineRate,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hardware {
    pub clusters: u32,
    pub pus_per_cluster: u32,
    pub link_gbps: u64,
    pub axi_bits: u64,
    pub l1_memory: Bytes,
    pub l2_memory: Bytes,
    pub packet_buffer: Bytes,
    pub l2_cycles: Cycle,
    pub host_cycles: Cycle,
    pub handshake_cycles: Cycle,
    pub fetch_cycles: Cycle,
    pub launch_cycles: Cycle,
    pub decision_cycles: Cycle,
    pub release_cycles: Cycle,
    pub miss_cycles: Cycle,
    pub l2_atomic_cycles: Cycle,
    pub command_cycles: Cycle,
    pub egress_cycles: Cycle,
    pub copy_cycles: Cycle,
    pub scheduler: UnitPolicy,
    pub io_scheduler: IoPolicy,
    pub fragmentation: Fragmentation,
    pub fragment: Bytes,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            clusters: 4,
            pus_per_cluster: 8,
            link_gbps: 400,
            axi_bits: 512,
            l1_memory: Bytes(1 << 20),
            l2_memory: Bytes(4 << 20),
            packet_buffer: Bytes(4 << 20),
            l2_cycles: 21,
            host_cycles: 17,
            handshake_cycles: 1,
            fetch_cycles: 15,
            launch_cycles: 8,
            decision_cycles: 5,
            release_cycles: 2,
            miss_cycles: 15,
            l2_atomic_cycles: 10,
            command_cycles: 9,
            egress_cycles: 6,
            copy_cycles: 13,
            scheduler: UnitPolicy::Wlbvt,
            io_scheduler: IoPolicy::Wrr,
            fragmentation: Fragmentation::Hardware,
            fragment: Bytes(512),
        }
    }
}

impl Hardware {
    pub fn pus(&self) -> u32 {
        self.clusters * self.pus_per_cluster
    }

    /// The cycles for which these bytes take an AXI link.
    pub fn beats(&self, bytes: u32) -> Cycle {
        (8 * u64::from(bytes)).div_ceil(self.axi_bits)
    }

    /// The packets that a cluster holds: one for each PU, and one that it fetches ahead.
    pub fn slots(&self) -> u32 {
        self.pus_per_cluster + 1
    }

    fn way(&self, engine: Engine) -> Fragmentation {
        match (self.fragmentation, engine) {
            (Fragmentation::Mixed, Engine::Egress) => Fragmentation::Hardware,
            (Fragmentation::Mixed, _) => Fragmentation::Software,
            (way, _) => way,
        }
    }

    /// The most that a kernel gives that engine in one command.
    pub fn software_piece(&self, engine: Engine) -> u32 {
        if self.way(engine) == Fragmentation::Software { self.fragment.0 as u32 } else { u32::MAX }
    }

    /// The most that the engine moves in one transaction.
    pub fn hardware_piece(&self, engine: Engine) -> u32 {
        if self.way(engine) == Fragmentation::Hardware { self.fragment.0 as u32 } else { u32::MAX }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IoPolicy {
    /// A queue for each cluster, and round robin among them.
    Clusters,
    /// A queue for each tenant, and turns by transactions.
    Wrr,
    /// A queue for each tenant, and turns by bytes.
    Dwrr,
    /// As in the authors' simulation: one queue, to whose end a transfer goes after each fragment.
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fragmentation {
    None,
    Software,
    Hardware,
    /// As in the authors' simulation: sends in hardware, and all else in software.
    Mixed,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    pub name: String,
    pub kernel: String,
    pub argument: u32,
    pub priority: u32,
    pub dma_priority: Option<u32>,
    pub egress_priority: Option<u32>,
    pub cycle_limit: Cycle,
    pub l1_memory: Bytes,
    pub l2_memory: Bytes,
    pub packet_buffer: Option<Bytes>,
    pub ecn_threshold: Option<Bytes>,
    /// The first and last page of each range.
    pub host_pages: Vec<[u64; 2]>,
    pub event_queue: u64,
    #[serde(rename = "match")]
    pub rule: Rule,
    pub traffic: Option<Traffic>,
}

impl Default for Tenant {
    fn default() -> Self {
        Self {
            name: String::new(),
            kernel: String::new(),
            argument: 0,
            priority: 1,
            dma_priority: None,
            egress_priority: None,
            cycle_limit: 1_000_000,
            l1_memory: Bytes(4 << 10),
            l2_memory: Bytes(16 << 10),
            packet_buffer: None,
            ecn_threshold: None,
            host_pages: vec![[0, 255]],
            event_queue: 16,
            rule: Rule::default(),
            traffic: None,
        }
    }
}

impl Tenant {
    /// The address and size of the first range of host pages.
    pub fn host_range(&self) -> (u64, u64) {
        let bytes = |[first, last]: &[u64; 2]| (first * PAGE, (last + 1 - first) * PAGE);
        self.host_pages.first().map_or((0, 0), bytes)
    }
}

/// What is left out matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub protocol: Option<Protocol>,
    pub source: Option<IpAddr>,
    pub source_port: Option<u16>,
    pub destination: Option<IpAddr>,
    pub ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Udp,
    Tcp,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Traffic {
    pub size: Sizes,
    pub packets: Option<u64>,
    #[serde(default)]
    pub start: Cycle,
    pub gbps: Option<f64>,
    /// What a request asks for, if not as much as follows it in its packet.
    pub read_size: Option<Sizes>,
}

impl Scenario {
    /// The bytes that may wait in each tenant's queue: what it asks for, or a share of the rest.
    pub fn queue_capacities(&self) -> Vec<u64> {
        let asked = self.tenants.iter().filter_map(|tenant| tenant.packet_buffer);
        let others = (self.tenants.len() - asked.clone().count()).max(1) as u64;
        let left = asked.fold(self.nic.packet_buffer.0, |left, it| left.saturating_sub(it.0));
        self.tenants.iter().map(|it| it.packet_buffer.map_or(left / others, |it| it.0)).collect()
    }

    pub fn largest_packet(&self) -> u32 {
        let generated = self.tenants.iter().flat_map(|it| &it.traffic).map(|it| it.size.most);
        let captured = self.pcap.as_ref().map(|_| crate::pcap::MAX_RECORD);
        generated.chain(captured).max().unwrap_or(0)
    }
}
