//! What the master tells each gateway worker, and what it hears back.

use offpath_os::clock::Nanos;
use serde::{Deserialize, Serialize};

/// Counts from zero.
pub type WorkerId = u16;

/// The size of the memory that all workers share.
pub const SHARED_BYTES: usize = 64 << 10;

/// Each one replaces the last, and is answered with a [`Load`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Assignment {
    pub serial: u64,
    /// Workers with lower ids than this serve. The rest are retiring.
    pub serving: WorkerId,
    /// To whom to pass how many lively connections.
    pub give: Vec<(WorkerId, u32)>,
}

/// What a worker has done since its last [`Assignment`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    /// Of the assignment that this answers.
    pub serial: u64,
    pub elapsed: Nanos,
    /// CPU time spent on passes that found work.
    pub useful: Nanos,
    /// Connections that brought a request.
    pub lively: u32,
    /// Connections that are open, or on their way to it or from it.
    pub connections: u32,
    /// Whether it takes connections, or did until it was retired.
    pub is_open: bool,
}

impl Load {
    /// The share of a core that did useful work.
    pub fn utilisation(&self) -> f64 {
        self.useful as f64 / self.elapsed.max(1) as f64
    }
}
