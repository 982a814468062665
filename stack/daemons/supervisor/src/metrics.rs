//! The metrics of all this machine's processes, as one page.

use offpath_control::control_socket::Directive;
use offpath_metrics::{Metric, Page};

use crate::{Supervisor, procfs};

impl Supervisor<'_> {
    /// What a daemon that is stopped or starting would have said is left out.
    pub(crate) fn metrics(&mut self) -> String {
        let censuses = self.take_snapshot(Directive::Measure);
        let (status, mut page) = (self.summarise(&censuses), Page::default());
        censuses.iter().flatten().for_each(|snapshot| page.merge(&snapshot.metrics));
        for (tenant, weight) in &status.weights {
            page.add(Metric::TenantWeight, &[("tenant", tenant)], weight);
        }
        if let Some(gateway) = &status.gateway {
            page.add(Metric::GatewayWorkers, &[("state", "serving")], gateway.serving);
            page.add(Metric::GatewayWorkers, &[("state", "retiring")], gateway.retiring);
            page.add(Metric::GatewayReloads, &[("outcome", "applied")], self.reloads.applied);
            page.add(Metric::GatewayReloads, &[("outcome", "refused")], self.reloads.refused);
        }
        self.orchestrator.measure(&self.plan, &mut page);
        for pool in &status.pools {
            let labels = [("node", &*pool.node), ("tenant", &pool.tenant)];
            // Of a host and its DPU only one tells the size, so that sums are right.
            let total = (self.side == "host").then_some(pool.total);
            let counts = [total, pool.taken, pool.posted];
            let metrics = [Metric::PoolBuffers, Metric::PoolTaken, Metric::PoolPosted];
            for (metric, count) in metrics.into_iter().zip(counts) {
                count.into_iter().for_each(|count| page.add(metric, &labels, count));
            }
        }
        for it in &status.processes {
            let role = it.role.to_string();
            let labels =
                [("node", &*it.node), ("process", &it.name), ("role", &role), ("side", self.side)];
            page.add(Metric::ProcessUp, &labels, u8::from(it.pid.is_some()));
            page.add(Metric::Restarts, &labels, it.restarts);
            if let Some(stat) = it.pid.and_then(procfs::stat) {
                page.add(Metric::ProcessCpu, &labels, stat.cpu_seconds);
            }
        }
        page.to_string()
    }
}
