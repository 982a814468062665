//! The way from the gateway to the functions.

use std::io;

use offpath_control::assignment::WorkerId;
use offpath_control::control_socket::{Snapshot, Weight};
use offpath_http::Refusal;
use offpath_manifest::{Plan, RoutePlan};
use offpath_metrics::Page;
use offpath_os::clock::Nanos;
use offpath_os::poll::Event;
use offpath_pool::Buffer;
use offpath_wire::{Error, FunctionId, Mark, NodeId, Pin, Status, TenantId};

/// The tag that a request was submitted with, and how it ended.
pub(crate) type Answer = (u64, Result<Buffer, Failure>);

/// The bits of a tag that say which call of a long body's it is. A request's has none of them.
pub(crate) const LANES: u64 = 3 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    pub hop: Hop,
}

/// Where a request has failed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hop {
    /// At or on the way to its route's function.
    First,
    Function(FunctionId),
    Link(NodeId),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, hop: Hop::First }
    }
}

pub(crate) trait Upstream {
    fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error>;

    /// Unless this fails, `poll` gives one answer for `tag` by the route's deadline. `index`
    /// tells the route from all others that the worker has had.
    fn submit(
        &mut self,
        index: usize,
        route: &RoutePlan,
        request: Buffer,
        tag: u64,
        now: Nanos,
    ) -> Status;

    /// Like `submit`, for a piece of a long body. Its request has been admitted, so it need not be.
    fn submit_piece(
        &mut self,
        route: &RoutePlan,
        pin: Pin,
        piece: Buffer,
        tag: u64,
        now: Nanos,
    ) -> Status;

    /// Traces the next request of that tenant's as a call of `parent`'s. `None` takes that back.
    fn follow(&mut self, tenant: TenantId, parent: Option<Mark>);

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()>;

    fn flush(&mut self, now: Nanos);

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do.
    fn arm(&mut self, now: Nanos) -> Option<Nanos>;

    fn notify(&mut self, event: Event);

    /// Only a gateway with links of its own has anything to schedule.
    fn weigh(&mut self, _weight: Weight) {}

    /// Says among how many workers the room on the functions' nodes is divided.
    fn share(&mut self, _serving: WorkerId) {}

    /// Adds the metrics of those links.
    fn measure(&self, _plan: &Plan, _node: NodeId, _page: &mut Page) {}

    fn is_ready(&self) -> bool;

    fn snapshot(&self) -> Snapshot;
}

pub(crate) fn refusal_for(error: Error) -> Refusal {
    let status = match error {
        Error::Deadline => 504,
        Error::Unavailable | Error::Overloaded | Error::Exhausted | Error::Downstream => 503,
        _ => 502,
    };
    Refusal { status, cause: error.to_string().into(), header: None }
}
