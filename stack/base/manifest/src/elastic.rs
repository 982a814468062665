//! How a function's replicas start, and how many it has.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::resolve::within;
use crate::{Function, MAX_INSTANCES, Problem, Span};

const LONGEST_KEEP: Span = Span(Duration::from_secs(24 * 3600));
const LARGEST_TARGET: u32 = offpath_wire::MAX_CALLS as u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    /// A confined process, and no container.
    #[default]
    Process,
    /// A container for each replica.
    Cold,
    /// A new process in the function's container.
    Warm,
    /// A fork of a process in that container, which has loaded the program.
    Fork,
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The `[functions.NAME.scale]` table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Scaling {
    pub min: u32,
    /// `min` or 1, unless given.
    pub max: Option<u32>,
    /// Open requests for each replica, beyond which another starts.
    pub target: u32,
    /// How long a replica stays once the load no longer needs it.
    pub keep_warm: Span,
}

impl Default for Scaling {
    fn default() -> Self {
        Self { min: 1, max: None, target: 8, keep_warm: Span(Duration::from_secs(60)) }
    }
}

impl Scaling {
    pub fn most(&self) -> u32 {
        self.max.unwrap_or(self.min.max(1))
    }
}

impl Function {
    /// Its `scale`, or the like for a fixed number of replicas.
    pub fn scaling(&self) -> Scaling {
        let (min, max) = (self.replicas, Some(self.replicas));
        self.scale.unwrap_or(Scaling { min, max, ..Scaling::default() })
    }

    /// Whether the orchestrator runs it. Then all calls to it and from it pass the engine.
    pub fn is_elastic(&self) -> bool {
        self.start != Start::Process || self.scale.is_some()
    }

    /// How each replica starts. A handler's are INITs, which fork for each request by themselves.
    pub fn replica_start(&self) -> Start {
        if self.start == Start::Fork && self.handler.is_some() { Start::Warm } else { self.start }
    }

    /// The most that it has attached at once. INIT keeps one ready for its next child.
    pub(crate) fn most_instances(&self) -> usize {
        self.scaling().most() as usize + usize::from(self.replica_start() == Start::Fork)
    }

    pub(crate) fn check_elastic(&self, name: &str) -> Result<(), Problem> {
        let Some(scaling) = self.scale else { return Ok(()) };
        if self.replicas != 1 {
            let cause = "give `replicas` or `scale`, not both";
            return Err(Problem::at(&["functions", name, "replicas"], cause));
        }
        let (at, most) = (|key| ["functions", name, "scale", key], MAX_INSTANCES as u32 - 1);
        within(&at("min"), scaling.min, 0..=most)?;
        within(&at("max"), scaling.most(), scaling.min.max(1)..=most)?;
        within(&at("target"), scaling.target, 1..=LARGEST_TARGET)?;
        within(&at("keep_warm"), scaling.keep_warm, Span(Duration::ZERO)..=LONGEST_KEEP)
    }
}
