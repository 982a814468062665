//! The defaults that depend on other parts of a scenario, and the limits.

use std::net::Ipv4Addr;
use std::path::Path;

use super::{PAGE, Rule, Scenario, Source};
use crate::error::Error;
use crate::packet::{self, Tuple};

const MAX_TENANTS: usize = 1024;
/// A day, which leaves room to count in bits of the fastest link.
pub const MAX_CYCLE: u64 = 86_400_000_000_000;
/// A priority has a 16-bit register.
const MAX_PRIORITY: u64 = 65535;
/// Of the address space that each kind of memory has.
const MAX_MEMORY: u64 = 256 << 20;
const HOST_PAGES: u64 = (1 << 32) / PAGE;

/// Each is a key, its value, and the least and most that it may be.
fn within(source: &Source, table: &str, limits: &[(&str, u64, u64, u64)]) -> Result<(), Error> {
    match limits.iter().find(|(_, value, least, most)| !(least..=most).contains(&value)) {
        Some((key, value, least, most)) => Err(source.blame(
            &format!("{table}{key}"),
            format!("`{key}` must be from {least} to {most}, not {value}"),
        )),
        None => Ok(()),
    }
}

impl Scenario {
    pub(super) fn complete(&mut self, source: &Source) -> Result<(), Error> {
        if !(1..=MAX_TENANTS).contains(&self.tenants.len()) {
            let cause = format!("a scenario needs from 1 to {MAX_TENANTS} [[tenants]]");
            return Err(source.blame("tenants", cause));
        }
        for (address, tenant) in (Ipv4Addr::new(10, 0, 0, 1).to_bits()..).zip(&mut self.tenants) {
            if tenant.name.is_empty() {
                let stem = Path::new(&tenant.kernel).file_stem().unwrap_or_default();
                tenant.name = stem.to_string_lossy().into();
            }
            if tenant.traffic.is_some() && tenant.rule == Rule::default() {
                tenant.rule.destination = Some(Ipv4Addr::from_bits(address).into());
            }
        }
        self.check_hardware(source)?;
        for index in 0..self.tenants.len() {
            self.check_tenant(index, source)?;
            self.check_traffic(index, source)?;
        }
        Ok(())
    }

    fn check_hardware(&self, source: &Source) -> Result<(), Error> {
        let times = [
            ("cycles", self.cycles.unwrap_or(1), 1, MAX_CYCLE),
            ("window", self.window, 1, MAX_CYCLE),
        ];
        within(source, "", &times)?;
        let nic = &self.nic;
        let limits = [
            ("clusters", nic.clusters.into(), 1, 64),
            ("pus_per_cluster", nic.pus_per_cluster.into(), 1, 64),
            ("link_gbps", nic.link_gbps, 1, 12800),
            ("axi_bits", nic.axi_bits, 8, 16384),
            ("l1_memory", nic.l1_memory.0, 1, 16 << 20),
            ("l2_memory", nic.l2_memory.0, 1, MAX_MEMORY),
            ("packet_buffer", nic.packet_buffer.0, 1, MAX_MEMORY),
            ("l2_cycles", nic.l2_cycles, 1, 1_000_000),
            ("host_cycles", nic.host_cycles, 0, 1_000_000),
            ("handshake_cycles", nic.handshake_cycles, 0, 1_000_000),
            ("fetch_cycles", nic.fetch_cycles, 0, 1_000_000),
            ("launch_cycles", nic.launch_cycles, 0, 1_000_000),
            ("decision_cycles", nic.decision_cycles, 0, 1_000_000),
            ("release_cycles", nic.release_cycles, 0, 1_000_000),
            ("miss_cycles", nic.miss_cycles, 0, 1_000_000),
            ("l2_atomic_cycles", nic.l2_atomic_cycles, 0, 1_000_000),
            ("command_cycles", nic.command_cycles, 0, 1_000_000),
            ("egress_cycles", nic.egress_cycles, 0, 1_000_000),
            ("copy_cycles", nic.copy_cycles, 0, 1_000_000),
            ("fragment", nic.fragment.0, 1, MAX_MEMORY),
        ];
        within(source, "nic.", &limits)
    }

    fn check_tenant(&self, index: usize, source: &Source) -> Result<(), Error> {
        let (tenant, table) = (&self.tenants[index], format!("tenants.{index}."));
        let refuse = |key: &str, cause: &str| Err(source.blame(&format!("{table}{key}"), cause));
        if tenant.kernel.is_empty() {
            return refuse("kernel", "a tenant needs a `kernel`: a C file or a built-in's name");
        }
        if tenant.name.contains(char::is_control) {
            return refuse("name", "a name cannot hold control characters");
        }
        if self.tenants[..index].iter().any(|other| other.name == tenant.name) {
            let cause = format!("two tenants are called {:?}; give each a `name`", tenant.name);
            return refuse("name", &cause);
        }
        if tenant.host_pages.iter().any(|[first, last]| first > last || *last >= HOST_PAGES) {
            let cause = format!("each range of pages is [first, last], below {HOST_PAGES}");
            return refuse("host_pages", &cause);
        }
        if tenant.traffic.is_none() && self.pcap.is_none() {
            return refuse("traffic", "this tenant gets no packets; give it `traffic`, or a pcap");
        }
        let limits = [
            ("priority", tenant.priority.into(), 1, MAX_PRIORITY),
            ("dma_priority", tenant.dma_priority.unwrap_or(1).into(), 1, MAX_PRIORITY),
            ("egress_priority", tenant.egress_priority.unwrap_or(1).into(), 1, MAX_PRIORITY),
            ("cycle_limit", tenant.cycle_limit, 1, 1_000_000_000),
            ("event_queue", tenant.event_queue, 1, 65536),
        ];
        within(source, &table, &limits)
    }

    fn check_traffic(&self, index: usize, source: &Source) -> Result<(), Error> {
        let (tenant, table) = (&self.tenants[index], format!("tenants.{index}."));
        let Some(traffic) = &tenant.traffic else { return Ok(()) };
        let refuse = |key: &str, cause: &str| Err(source.blame(&format!("{table}{key}"), cause));
        let (smallest, largest) = (packet::HEADERS.into(), packet::LARGEST.into());
        let limits = [
            ("traffic.size", traffic.size.least.into(), smallest, largest),
            ("traffic.size", traffic.size.most.into(), smallest, largest),
            ("traffic.start", traffic.start, 0, MAX_CYCLE),
        ];
        within(source, &table, &limits)?;
        if traffic.packets.is_none() && self.cycles.is_none() {
            return refuse("traffic", "this would never end; set `packets` here or `cycles` above");
        }
        if traffic.gbps.is_some_and(|gbps| !(0.001..=1e6).contains(&gbps)) {
            return refuse("traffic.gbps", "`gbps` must be from 0.001 to 1000000");
        }
        let tuple = Tuple::generated_for(&tenant.rule);
        if !tenant.rule.matches(&tuple) {
            return refuse("match", "`traffic` is UDP over IPv4, which this rule does not match");
        }
        match self.tenants[..index].iter().find(|other| other.rule.matches(&tuple)) {
            Some(other) => {
                let cause = format!("{:?} comes first and would take this traffic", other.name);
                refuse("match", &format!("{cause}; narrow its `match`, or put it later"))
            }
            None => Ok(()),
        }
    }
}
