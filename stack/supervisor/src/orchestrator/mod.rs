//! Swift's orchestrator: starts each elastic function's replicas cold, warm or by fork, as many as
//! the engine wants, and ends those that it has drained.
//!
//! A container holds one function, and so never two tenants.

mod base;
mod fleet;
mod launch;
mod replica;
mod report;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleet::Fleet;
use offpath_container::{Bundle, Runtime};
use offpath_control::elastic::{Notice, ReplicaId};
use offpath_manifest::Plan;
use offpath_os::poll::Poller;
use offpath_wire::FunctionId;
use replica::Phase;
pub use report::ElasticStatus;

use crate::program::Program;

/// In the state directory.
const FOLDER: &str = "offpath-containers";

pub(crate) struct Orchestrator {
    fleets: BTreeMap<FunctionId, Fleet>,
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
        let (mut fleets, mut runtime) = (BTreeMap::new(), None);
        for (id, program) in programs {
            let function = &plan.functions[usize::from(id)];
            let contain = |view| {
                let runtime = match &mut runtime {
                    Some(runtime) => runtime,
                    none => none.insert(Runtime::open(&state_directory.join(FOLDER))?),
                };
                Bundle::write(runtime, &function.name, view)
                    .map(|it| it.within(program.control_group.clone()))
            };
            let bundle = program.container.as_ref().map(contain).transpose();
            let bundle =
                bundle.with_context(|| format!("function {} needs a container", function.name))?;
            fleets.insert(id, Fleet::new(function, program, bundle));
        }
        Ok(Self { fleets, is_released: false, _runtime: runtime })
    }

    pub fn release(&mut self) {
        self.is_released = true;
    }

    pub fn hear(&mut self, function: FunctionId, notice: Notice) {
        self.fleets.get_mut(&function).into_iter().for_each(|fleet| fleet.hear(notice));
    }

    /// A replica's name and process.
    pub fn find(&self, function: FunctionId, id: ReplicaId) -> Option<(&str, u32)> {
        self.fleets.get(&function)?.slots.iter().find_map(|slot| {
            Some((&*slot.name, slot.occupant.as_ref().filter(|it| it.id == id)?.pid()?))
        })
    }

    /// A process gets `patience` to attach.
    pub fn tend(&mut self, poller: &Poller, patience: Duration) {
        if self.is_released {
            self.fleets.values_mut().for_each(|fleet| fleet.tend(poller, patience));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.fleets.values().filter_map(Fleet::next_due).min()
    }

    /// A function that lacks its container, or some of its least replicas.
    pub fn missing(&self) -> Option<&str> {
        let is_ready = |fleet: &Fleet| {
            let serving = fleet.replicas().filter(|it| it.phase == Phase::Serving).count();
            let finished = fleet.slots.iter().filter(|it| it.is_finished).count();
            serving + finished >= fleet.function.spec.scaling().min as usize
                && fleet.base.iter().all(|it| it.occupant.as_ref().is_some_and(|it| it.is_ready))
        };
        Some(&self.fleets.values().find(|it| !is_ready(it))?.function.name)
    }

    /// A function with a process that has had this many short lives in a row.
    pub fn failing(&self, failures: u32) -> Option<&str> {
        let is_failing = |fleet: &&Fleet| {
            let base = fleet.base.iter().map(|it| it.failures);
            fleet.slots.iter().map(|it| it.failures).chain(base).any(|it| it >= failures)
        };
        Some(&self.fleets.values().find(is_failing)?.function.name)
    }

    /// Sends every replica SIGTERM, kills those that are left at `limit`, and removes the containers.
    pub fn finish_by(&mut self, limit: Instant) {
        self.fleets.values_mut().for_each(Fleet::terminate);
        self.fleets.values_mut().for_each(|fleet| fleet.kill_at(limit));
        std::mem::take(&mut self.fleets).into_values().for_each(Fleet::bury);
    }
}
