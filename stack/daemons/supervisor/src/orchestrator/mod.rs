//! Swift's orchestrator: starts each elastic function's replicas cold, warm or by fork, as many as
//! the engine wants, and ends those that it has drained.
//!
//! A container holds one function, and so never two tenants.

mod base;
mod launch;
mod replica;
mod replica_set;
mod report;
mod succession;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use offpath_container::{Bundle, Runtime};
use offpath_control::elastic::{Notice, ReplicaId};
use offpath_manifest::Plan;
use offpath_os::poll::Poller;
use offpath_wire::FunctionId;
use replica::Phase;
use replica_set::ReplicaSet;
pub use report::ElasticStatus;

use crate::program::Program;

/// In the state directory.
const FOLDER: &str = "offpath-containers";

pub(crate) struct Orchestrator {
    replica_sets: BTreeMap<FunctionId, ReplicaSet>,
    /// With new code that is on trial, and with old code that is finishing its work.
    successors: BTreeMap<FunctionId, ReplicaSet>,
    predecessors: Vec<(FunctionId, ReplicaSet)>,
    /// Nothing starts before the agents have their engines.
    is_released: bool,
    _runtime: Option<Runtime>,
}

impl Orchestrator {
    /// `programs` are those of this machine's elastic functions.
    pub fn new(
        plan: &Plan,
        programs: Vec<(FunctionId, Program)>,
        state_directory: &Path,
    ) -> Result<Self> {
        let (mut replica_sets, mut runtime) = (BTreeMap::new(), None);
        for (id, program) in programs {
            let function = &plan.functions[usize::from(id)];
            let contain = |view| {
                let runtime = match &mut runtime {
                    Some(runtime) => runtime,
                    none => none.insert(Runtime::open(&state_directory.join(FOLDER))?),
                };
                Bundle::write(runtime, &function.name, view)
                    .map(|it| it.within(program.control_group.clone()).into())
            };
            let bundle = program.container.as_ref().map(contain).transpose();
            let bundle =
                bundle.with_context(|| format!("function {} needs a container", function.name))?;
            replica_sets.insert(id, ReplicaSet::new(function, program, bundle));
        }
        let (successors, predecessors) = Default::default();
        Ok(Self { replica_sets, successors, predecessors, is_released: false, _runtime: runtime })
    }

    pub fn release(&mut self) {
        self.is_released = true;
    }

    pub fn hear(&mut self, function: FunctionId, notice: Notice) {
        self.all_sets().filter(|it| it.0 == function).for_each(|it| it.1.hear(notice));
        // Its trial needs one, however little load there is.
        self.successors.values_mut().for_each(|it| it.wanted = it.wanted.max(1));
    }

    /// A replica's name and process.
    pub fn find(&self, function: FunctionId, id: ReplicaId) -> Option<(&str, u32)> {
        self.replica_sets.get(&function)?.slots.iter().find_map(|slot| {
            Some((&*slot.name, slot.occupant.as_ref().filter(|it| it.id == id)?.pid()?))
        })
    }

    /// A process gets `time_limit` to attach.
    pub fn supervise(&mut self, poller: &Poller, time_limit: Duration) {
        if self.is_released {
            self.all_sets().for_each(|it| it.1.supervise(poller, time_limit));
            let emptied = self.predecessors.extract_if(.., |it| it.1.replicas().next().is_none());
            emptied.for_each(|it| succession::end(it.1));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.replica_sets.values().filter_map(ReplicaSet::next_due).min()
    }

    /// A function that lacks its container, or some of its least replicas.
    pub fn missing(&self) -> Option<&str> {
        let is_ready = |replica_set: &ReplicaSet| {
            let serving = replica_set.replicas().filter(|it| it.phase == Phase::Serving).count();
            let finished = replica_set.slots.iter().filter(|it| it.is_finished).count();
            serving + finished >= replica_set.function.spec.scaling().min as usize
                && replica_set
                    .base
                    .iter()
                    .all(|it| it.occupant.as_ref().is_some_and(|it| it.is_ready))
        };
        Some(&self.replica_sets.values().find(|it| !is_ready(it))?.function.name)
    }

    /// A function with a process that has had this many short lives in a row.
    pub fn failing(&self, failures: u32) -> Option<&str> {
        let is_failing = |replica_set: &&ReplicaSet| {
            let base = replica_set.base.iter().map(|it| it.restarts.failures);
            replica_set
                .slots
                .iter()
                .map(|it| it.restarts.failures)
                .chain(base)
                .any(|it| it >= failures)
        };
        Some(&self.replica_sets.values().find(is_failing)?.function.name)
    }

    /// Sends every replica SIGTERM, kills those that are left at `limit`, and removes the
    /// containers.
    pub fn finish_by(&mut self, limit: Instant) {
        self.all_sets().for_each(|it| it.1.terminate());
        self.all_sets().for_each(|it| it.1.kill_at(limit));
        self.predecessors.drain(..).for_each(|it| it.1.reap());
        std::mem::take(&mut self.replica_sets).into_values().for_each(ReplicaSet::reap);
    }
}
