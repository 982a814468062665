//! Schedulers that share one resource among weighted flows.
//!
//! A scheduler holds no jobs and reads no clock. Its user keeps a queue for each flow and reports
//! what happens, so the same code can drive an engine, a runtime or a simulator.
//!
//! ```
//! use offpath_sched::Policy;
//!
//! let mut scheduler = Policy::Dwrr.build(&[3, 1]);
//! let mut served = [0, 0];
//! for flow in [0, 1].repeat(400) {
//!     scheduler.arrive(flow, 0);
//! }
//! for now in 0..400 {
//!     let flow = scheduler.pick(now).unwrap();
//!     scheduler.charge(flow, 1024, now);
//!     scheduler.finish(flow, now);
//!     served[flow] += 1;
//! }
//! assert_eq!(served, [300, 100]);
//! ```
#![forbid(unsafe_code)]

mod dwrr;
mod edf;
mod fcfs;
mod wlbvt;
mod wrr;

pub use dwrr::Dwrr;
pub use edf::Edf;
pub use fcfs::Fcfs;
use serde::{Deserialize, Serialize};
pub use wlbvt::Wlbvt;
pub use wrr::{Rr, Wrr};

/// An index into the weights that the scheduler was built with.
pub type Flow = usize;
/// In any unit, as long as it never goes back.
pub type Time = u64;

/// What is known of a job as it arrives.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// What it will be charged.
    pub size: u64,
    pub deadline: Time,
}

pub trait Scheduler {
    /// One more job waits in `flow`.
    fn arrive(&mut self, flow: Flow, now: Time);

    /// In place of `arrive`, from a user that knows more of its jobs, as the engine does.
    fn arrive_with(&mut self, flow: Flow, _job: Job, now: Time) {
        self.arrive(flow, now);
    }

    /// The flow whose oldest job starts now. Earlier jobs need not have finished.
    fn pick(&mut self, now: Time) -> Option<Flow>;

    /// A job of `flow` has used `cost`. Call it as soon as that is known, in parts if need be.
    fn charge(&mut self, flow: Flow, cost: u64, now: Time);

    /// A job of `flow` has left the resource. Policies that count only cost ignore it.
    fn finish(&mut self, _flow: Flow, _now: Time) {}

    fn set_weight(&mut self, flow: Flow, weight: u32);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Policy {
    #[default]
    Dwrr,
    Fcfs,
    Edf,
}

impl Policy {
    /// A scheduler for costs in bytes.
    pub fn build(self, weights: &[u32]) -> Box<dyn Scheduler> {
        match self {
            Self::Dwrr => Box::new(Dwrr::new(weights, Dwrr::BYTE_QUANTUM)),
            Self::Fcfs => Box::new(Fcfs::default()),
            Self::Edf => Box::new(Edf::new(weights.len())),
        }
    }
}

/// How to share several equal units, such as cores, that each run one job to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum UnitPolicy {
    Fcfs,
    Rr,
    Wrr,
    Dwrr,
    #[default]
    Wlbvt,
}

impl UnitPolicy {
    /// About a microsecond, if time is in cycles or nanoseconds.
    const TIME_QUANTUM: u32 = 1024;

    /// A scheduler that is told of every `finish`, and charged the time for which a job ran.
    pub fn build(self, weights: &[u32], units: u32) -> Box<dyn Scheduler> {
        match self {
            Self::Fcfs => Box::new(Fcfs::default()),
            Self::Rr => Box::new(Rr::new(weights.len())),
            Self::Wrr => Box::new(Wrr::new(weights)),
            Self::Dwrr => Box::new(Dwrr::new(weights, Self::TIME_QUANTUM)),
            Self::Wlbvt => Box::new(Wlbvt::new(weights, units)),
        }
    }
}
