//! What status and metrics say of elastic functions.

use offpath_manifest::{Plan, Start};
use offpath_metrics::{Metric, Page};
use serde::{Deserialize, Serialize};

use super::Orchestrator;
use super::replica::Phase;
use super::replica_set::{ReplicaSet, Slot};
use crate::status::{ProcessStatus, Role};

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ElasticStatus {
    pub name: String,
    pub start: Start,
    pub min: u32,
    pub max: u32,
    /// Replicas that its load calls for.
    pub wanted: u32,
    pub starting: u32,
    pub serving: u32,
    pub stopping: u32,
    /// Since the app came up.
    pub starts: u64,
}

impl ReplicaSet {
    fn status(&self) -> ElasticStatus {
        let count = |picks: fn(Phase) -> bool| self.replicas().filter(|it| picks(it.phase)).count();
        let spec = &self.function.spec;
        ElasticStatus {
            name: self.function.name.clone(),
            start: spec.start,
            min: spec.scaling().min,
            max: spec.scaling().most(),
            wanted: self.wanted,
            starting: count(|it| matches!(it, Phase::Starting(_))) as u32,
            serving: count(|it| it == Phase::Serving) as u32,
            stopping: count(|it| matches!(it, Phase::Stopping(_) | Phase::Killed(_))) as u32,
            starts: self.starts,
        }
    }
}

impl<T> Slot<T> {
    fn status(&self, role: Role, node: &str, pid: fn(&T) -> Option<u32>) -> ProcessStatus {
        let (name, pid) = (self.name.clone(), self.occupant.as_ref().and_then(pid));
        ProcessStatus { name, role, node: node.into(), pid, restarts: self.restarts.count }
    }
}

impl Orchestrator {
    pub fn functions(&self) -> Vec<ElasticStatus> {
        self.replica_sets.values().map(ReplicaSet::status).collect()
    }

    /// A slot that is vacant because the load is low is left out.
    pub fn processes(&self, plan: &Plan) -> Vec<ProcessStatus> {
        let mut all = Vec::new();
        for replica_set in self.replica_sets.values() {
            let node = plan.node_name(replica_set.function.nodes[0]);
            let base = replica_set.base.as_ref();
            all.extend(base.map(|it| it.status(Role::Container, node, |it| it.launched.pid())));
            let mut missing =
                (replica_set.wanted as usize).saturating_sub(replica_set.replicas().count());
            for slot in &replica_set.slots {
                if slot.occupant.is_some() || missing > 0 {
                    missing -= usize::from(slot.occupant.is_none());
                    all.push(slot.status(Role::Function, node, |it| it.pid()));
                }
            }
        }
        all
    }

    pub fn measure(&self, plan: &Plan, page: &mut Page) {
        for replica_set in self.replica_sets.values() {
            let (function, status) = (&replica_set.function, replica_set.status());
            let mut own = Page::on(plan.node_name(function.nodes[0]))
                .with("tenant", &plan.tenant(function.tenant).name)
                .with("function", &function.name);
            let counts = [status.starting, status.serving, status.stopping];
            for (state, count) in ["starting", "serving", "stopping"].into_iter().zip(counts) {
                own.add(Metric::Replicas, &[("state", state)], count);
            }
            own.add(Metric::ReplicasWanted, &[], status.wanted);
            let start = [("start", &*function.spec.replica_start().to_string())];
            own.add(Metric::Starts, &start, status.starts);
            own.add_latency(Metric::StartDuration, &start, &replica_set.start_times);
            own.add(Metric::Retirements, &[], replica_set.retirements);
            page.merge(&own);
        }
    }
}
