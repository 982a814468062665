//! What `offpath status` shows.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use offpath_control::control_socket::{Directive, Snapshot};
use offpath_wire::{NodeId, TenantId};
use serde::{Deserialize, Serialize};

use crate::Supervisor;
pub use crate::orchestrator::ElasticStatus;
pub use crate::process::Role;
use crate::process::{Job, Process};

/// How long to wait for daemons, which may be stopped or starting.
const SNAPSHOT_TIME_LIMIT: Duration = Duration::from_millis(250);

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The supervisor's.
    pub pid: u32,
    pub url: Option<String>,
    /// Where Prometheus can scrape this machine's part.
    pub metrics: String,
    /// Whether every process is up and attached.
    pub ready: bool,
    pub processes: Vec<ProcessStatus>,
    pub pools: Vec<PoolStatus>,
    /// By tenant, as they are now.
    pub weights: BTreeMap<String, u32>,
    /// `None` if this machine runs none.
    pub gateway: Option<GatewayStatus>,
    /// The functions that the orchestrator runs. Their replicas are among the processes too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub elastic: Vec<ElasticStatus>,
}

/// Its workers, which are among the processes too.
#[derive(Debug, Serialize, Deserialize)]
pub struct GatewayStatus {
    pub serving: u16,
    /// Those that are passing their last connections on.
    pub retiring: u16,
    pub min: u16,
    pub max: u16,
    /// Their mean useful CPU time in the last period, as a share of a core, if they can scale.
    pub utilisation: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub name: String,
    pub role: Role,
    pub node: String,
    /// `None` between lives.
    pub pid: Option<u32>,
    pub restarts: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub tenant: String,
    pub node: String,
    pub total: u32,
    /// Neither free nor posted for receive. `None` if a daemon of the node did not answer.
    pub in_use: Option<u32>,
    /// Its two terms, of which a host knows the first and its DPU the second.
    pub taken: Option<u32>,
    pub posted: Option<u32>,
}

impl Supervisor<'_> {
    /// Each process's answer, in the order of `self.processes`.
    pub(crate) fn take_snapshot(
        &mut self,
        directive: fn(u64) -> Directive,
    ) -> Vec<Option<Snapshot>> {
        self.serial += 1;
        let (serial, limit) = (self.serial, Instant::now() + SNAPSHOT_TIME_LIMIT);
        for process in &self.processes {
            process.directive(&directive(serial), &[]);
        }
        self.processes.iter_mut().map(|process| process.await_snapshot(serial, limit)).collect()
    }

    /// The processes that are not ready.
    pub(crate) fn missing(&self, censuses: &[Option<Snapshot>]) -> Vec<usize> {
        // An instance joins its engine last, but one on a DPU is not ours to ask.
        let has_engine = self.processes.iter().any(|process| process.role == Role::Engine);
        let socket_watch = if has_engine { Role::Engine } else { Role::Agent };
        let heard = self.processes.iter().zip(censuses).filter(|(it, _)| it.role == socket_watch);
        let mut attached: Vec<_> =
            heard.flat_map(|(_, snapshot)| snapshot).flat_map(|it| &it.instances).collect();
        let mut is_ready = |process: &Process, snapshot: &Option<Snapshot>| match process.job {
            Job::Daemon { .. } => snapshot.as_ref().is_some_and(|snapshot| snapshot.ready),
            Job::Function(_) if process.pid().is_none() => process.is_finished(),
            Job::Function(id) => attached
                .iter()
                .position(|it| **it == id)
                .map(|at| attached.swap_remove(at))
                .is_some(),
        };
        (0..censuses.len()).filter(|at| !is_ready(&self.processes[*at], &censuses[*at])).collect()
    }

    fn pool(&self, censuses: &[Option<Snapshot>], tenant: TenantId, node: NodeId) -> PoolStatus {
        let on_node = self.processes.iter().zip(censuses).filter(|(it, _)| it.node == node);
        let answers = on_node.filter_map(|(_, snapshot)| snapshot.as_ref());
        let find = |counts: &[(TenantId, u32)]| Some(counts.iter().find(|it| it.0 == tenant)?.1);
        let taken = answers.clone().find_map(|snapshot| find(&snapshot.taken));
        let posted = answers.clone().find_map(|snapshot| find(&snapshot.posted));
        PoolStatus {
            tenant: self.plan.tenant(tenant).name.clone(),
            node: self.plan.node_name(node).into(),
            total: self.plan.tenant(tenant).layout.buffers,
            // Two processes count at slightly different moments, so under load this is approximate.
            in_use: taken.zip(posted).map(|(taken, posted)| taken.saturating_sub(posted)),
            taken,
            posted,
        }
    }

    pub(crate) fn status(&mut self) -> Status {
        let censuses = self.take_snapshot(Directive::Count);
        self.summarise(&censuses)
    }

    pub(crate) fn process_list(&self) -> Vec<ProcessStatus> {
        let process = |process: &Process| ProcessStatus {
            name: process.name.clone(),
            role: process.role,
            node: self.plan.node_name(process.node).into(),
            pid: process.pid(),
            restarts: process.restarts.count,
        };
        self.processes.iter().map(process).chain(self.orchestrator.processes(&self.plan)).collect()
    }

    pub(crate) fn summarise(&self, censuses: &[Option<Snapshot>]) -> Status {
        let mut pools = Vec::new();
        for node in 0..self.plan.nodes.len() as NodeId {
            if self.processes.iter().any(|process| process.node == node) {
                pools.extend(self.plan.pools_on(node).map(|it| self.pool(censuses, it.0, node)));
            }
        }
        let workers = self.processes.iter().filter(|it| it.role == Role::Gateway).count() as u16;
        let gateway = self.master.as_ref().map(|master| GatewayStatus {
            serving: master.serving,
            retiring: workers - master.serving,
            min: self.plan.gateway.workers.min,
            max: self.plan.gateway.workers.most(),
            utilisation: master.utilisation,
        });
        Status {
            gateway,
            pid: std::process::id(),
            url: self.url.clone(),
            metrics: self.metrics_url.clone(),
            ready: self.started
                && !self.watchdog.has_stopped_ones()
                && self.missing(censuses).is_empty()
                && self.orchestrator.missing().is_none(),
            elastic: self.orchestrator.functions(),
            processes: self.process_list(),
            pools,
            weights: self.plan.tenants.iter().map(|it| (it.name.clone(), it.weight)).collect(),
        }
    }
}
