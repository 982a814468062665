//! The pools as they are exported to an engine on a BlueField.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;

use offpath_control::attach::Answer;
use offpath_fabric::host_memory::Exporter;
use offpath_manifest::{FabricKind, Plan};
use offpath_wire::TenantId;

use crate::Store;

/// They end with this process, unlike the pools.
pub(crate) struct Exports {
    _exporter: Exporter,
    by_tenant: BTreeMap<TenantId, Vec<u8>>,
    are_taken: bool,
}

impl Exports {
    /// Exports the pools of a node with a DPU, if its fabric needs that.
    pub fn open(
        plan: &Plan,
        engine: &str,
        stores: &BTreeMap<TenantId, Store>,
    ) -> io::Result<Option<Self>> {
        if plan.network.fabric != FabricKind::Doca {
            return Ok(None);
        }
        let (mut exporter, mut by_tenant) =
            (Exporter::open(&plan.network, engine)?, BTreeMap::new());
        for (id, store) in stores {
            let tenant = plan.tenant(*id);
            let export = exporter
                .export(store.holder.pool().as_fd(), tenant.layout.total_bytes() as usize)
                .map_err(|error| io::Error::other(format!("tenant {}: {error}", tenant.name)))?;
            by_tenant.insert(*id, export);
        }
        Ok(Some(Self { _exporter: exporter, by_tenant, are_taken: false }))
    }

    /// Refuses an engine that has an earlier agent's exports. It exits, and its successor is fresh.
    pub fn admit(&mut self, is_fresh: bool) -> io::Result<()> {
        self.are_taken |= is_fresh;
        let why = "the agent has restarted, so the engine must too, to import the pools afresh";
        self.are_taken.then_some(()).ok_or_else(|| io::Error::other(why))
    }

    pub fn answer(&self, tenant: TenantId) -> Answer {
        Answer::Export(tenant, self.by_tenant[&tenant].clone())
    }
}
