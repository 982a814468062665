//! What is said about the replicas of an elastic function.
//!
//! ```text
//! engine ── Notice ──▶ agent ── Notice ──▶ supervisor ── ForkRequest ──▶ INIT
//! ```
//!
//! The engine sees every request, so it decides how many replicas there should be and which may go.
//! The supervisor starts and ends them. Notices pass through the agent because the engine may be on
//! a DPU, and are all repeated to an agent that has restarted.

use offpath_wire::{Descriptor, FunctionId, Kind};
use serde::{Deserialize, Serialize};

/// The supervisor's name for one life of one replica. All its instances give the engine the same.
pub type ReplicaId = u32;

/// Of an instance that no supervisor has started.
pub const NO_REPLICA: ReplicaId = 0;
/// Of an instance that INIT keeps ready for its next child. It gets no requests before its `Join`.
pub const STANDBY: ReplicaId = ReplicaId::MAX;

/// The bits of a [`ReplicaId`] below those that count its function's rollouts.
pub const SERIAL_BITS: u32 = 24;

/// The variable that holds a process's [`ReplicaId`].
pub const REPLICA_VARIABLE: &str = "OFFPATH_REPLICA";
/// Set while new code is on trial. One that knows that it cannot serve should then exit.
pub const TRIAL_VARIABLE: &str = "OFFPATH_ON_TRIAL";
/// Set for a program that is to become INIT. Its standard input then leads to the supervisor.
pub const INIT_VARIABLE: &str = "OFFPATH_INIT";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The function should have this many replicas.
    Wanted(u32),
    /// It takes requests.
    Joined(ReplicaId),
    /// Its last instance has detached or died.
    Left(ReplicaId),
    /// It has finished its work and will get no more, so it should be ended.
    Drained(ReplicaId),
    /// Its program has got as far as asking for a request. Only an agent says so.
    Serving(ReplicaId),
}

impl Notice {
    pub fn encode(self, function: FunctionId) -> Descriptor {
        let (kind, id) = match self {
            Self::Wanted(count) => (Kind::Scale, count),
            Self::Joined(replica) => (Kind::Join, replica),
            Self::Left(replica) => (Kind::Leave, replica),
            Self::Drained(replica) => (Kind::Retire, replica),
            Self::Serving(replica) => (Kind::Serving, replica),
        };
        Descriptor { id, peer: function, ..Descriptor::new(kind) }
    }

    pub fn decode(Descriptor { kind, id, .. }: Descriptor) -> Option<Self> {
        Some(match kind {
            Kind::Scale => Self::Wanted(id),
            Kind::Join => Self::Joined(id),
            Kind::Leave => Self::Left(id),
            Kind::Retire => Self::Drained(id),
            _ => return None,
        })
    }
}

/// Supervisor to INIT: start this replica. INIT exits when the supervisor hangs up.
#[derive(Serialize, Deserialize)]
pub struct ForkRequest(pub ReplicaId);

/// INIT to supervisor.
#[derive(Serialize, Deserialize)]
pub enum ForkReport {
    /// The program has loaded.
    Ready,
    /// It has loaded, and holds what its children cannot have their own of. INIT then exits.
    Unfit(String),
    /// With the child's pidfd.
    Forked(ReplicaId),
    Failed(ReplicaId, String),
    /// With the status from `waitpid`.
    Ended(ReplicaId, i32),
}
