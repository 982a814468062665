//! The `[network]` table: each variant of the data plane is a value here.

use offpath_sched::Policy;
use offpath_wire::ChannelKind;
use offpath_wire::Pci;
use serde::{Deserialize, Serialize};

use crate::resolve::within;
use crate::{Cpus, Problem};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Network {
    pub fabric: FabricKind,
    pub channel: ChannelKind,
    pub mode: Mode,
    pub transfer: Transfer,
    pub scheduler: Policy,
    pub local_calls: LocalCalls,
    pub wait: WaitPolicy,
    /// Those of each node's engine.
    #[serde(default, skip_serializing_if = "Cpus::is_empty")]
    pub cpus: Cpus,
    /// How many threads each engine has. The first routes and schedules; the rest divide the links.
    pub cores: u16,
    /// The RDMA device. Empty means whichever has a usable port.
    pub device: String,
    /// Connected ahead of time, for each tenant and peer.
    pub queue_pairs: u16,
    /// How many of a node's may have payloads in flight at once.
    pub active_queue_pairs: u16,
    #[serde(skip_serializing_if = "PoolImport::is_auto")]
    pub pool_import: PoolImport,
    /// The BlueField as its host sees it, and as it sees itself. `None` means the fabric's card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_pci: Option<Pci>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dpu_pci: Option<Pci>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            fabric: FabricKind::default(),
            channel: ChannelKind::default(),
            mode: Mode::default(),
            transfer: Transfer::default(),
            scheduler: Policy::default(),
            local_calls: LocalCalls::default(),
            wait: WaitPolicy::default(),
            cpus: Cpus::default(),
            cores: 1,
            device: String::new(),
            queue_pairs: 2,
            active_queue_pairs: 64,
            pool_import: PoolImport::Auto,
            host_pci: None,
            dpu_pci: None,
        }
    }
}

impl Network {
    /// The same network for the gateway's own node, which has a plain RNIC and no DPU.
    pub fn at_ingress(&self) -> Self {
        let fabric = if self.fabric == FabricKind::Doca { FabricKind::Verbs } else { self.fabric };
        Self { fabric, mode: Mode::OffPath, cores: 1, ..self.clone() }
    }

    /// Whether an engine on a BlueField is to choose between Comch and TCP. No ring reaches it.
    pub fn leaves_channel_open(&self) -> bool {
        (self.fabric, self.channel) == (FabricKind::Doca, ChannelKind::Ring)
    }

    /// How many threads an engine has besides its first. Each needs a link of its own.
    pub fn link_threads(&self, nodes: usize) -> usize {
        usize::from(self.cores - 1).min(nodes)
    }

    pub(crate) fn check(&self) -> Result<(), Problem> {
        within(&["network", "cores"], self.cores, 1..=16)?;
        within(&["network", "queue_pairs"], self.queue_pairs, 1..=16)?;
        within(&["network", "active_queue_pairs"], self.active_queue_pairs, 1..=4096)?;
        let can_write = matches!(self.fabric, FabricKind::Soft | FabricKind::Verbs);
        if self.transfer != Transfer::Send && !can_write {
            let cause = "one-sided writes need the `soft` or `verbs` fabric; this one has `send`";
            return Err(Problem::at(&["network", "transfer"], cause));
        }
        if (self.mode, self.pool_import) == (Mode::OnPath, PoolImport::Alias) {
            let cause = "`on-path` copies with DOCA's DMA, which cannot use an alias key";
            return Err(Problem::at(&["network", "pool_import"], cause));
        }
        Ok(())
    }
}

/// How an engine on a BlueField gets a key for its host's pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolImport {
    /// The first of the others that works.
    Auto,
    Doca,
    Alias,
}

impl PoolImport {
    fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FabricKind {
    #[default]
    Soft,
    Tcp,
    Verbs,
    Doca,
}

/// Whether payloads pass through the engine's own memory (NADINO, Figure 2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    OffPath,
    OnPath,
}

/// How a payload gets into a buffer on another node (NADINO, Figure 3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transfer {
    /// Two-sided, into a buffer that the receiver has posted.
    #[default]
    Send,
    /// A one-sided write to memory kept for that, and a copy by the receiver.
    WriteCopy,
    /// The same, with the copy made from main memory instead of the cache.
    WriteCopyCold,
    /// A one-sided write straight into the pool, under a lock that the receiver grants.
    WriteLock,
}

/// How a descriptor gets to another function of the same tenant and node. Neither way copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LocalCalls {
    #[default]
    Direct,
    Engine,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WaitPolicy {
    /// Spin if there is a core for every process, else yield.
    #[default]
    Auto,
    Sleep,
    Yield,
    Spin,
    Poll,
}
