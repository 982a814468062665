//! This instance's traced calls, kept beside the rest so that those pay nothing.

use offpath_control::attach::FunctionReport;
use offpath_control::trace::{self, Step};
use offpath_os::socket::Connection;
use offpath_wire::{CallId, FunctionId, Mark};

use crate::links::LinkId;

/// So many fit a message.
const BATCH: usize = 16;

#[derive(Default)]
pub(crate) struct Traces {
    /// That of the request whose handler is running.
    pub current: Option<Mark>,
    /// Of requests that are next on their links.
    announced: Vec<(LinkId, CallId, Mark)>,
    calls: Vec<(CallId, Mark)>,
}

impl Traces {
    #[cold]
    pub fn announce(&mut self, link: LinkId, id: CallId, mark: Mark) {
        self.announced.retain(|it| it.0 != link);
        self.announced.push((link, id, mark));
    }

    #[inline]
    pub fn of_request(&mut self, link: LinkId, id: CallId) -> Option<Mark> {
        let place = self.announced.iter().position(|it| (it.0, it.1) == (link, id))?;
        Some(self.announced.swap_remove(place).2)
    }

    #[cold]
    pub fn begin_call(&mut self, parent: Mark, id: CallId, callee: FunctionId) -> Mark {
        let mark = trace::call(parent, callee);
        self.calls.push((id, mark));
        mark
    }

    /// Returns whether it was traced.
    #[inline]
    pub fn end_call(&mut self, id: CallId) -> bool {
        let Some(place) = self.calls.iter().position(|it| it.0 == id) else { return false };
        trace::record(self.calls.swap_remove(place).1, Step::Answered);
        true
    }
}

/// Gives the agent this thread's points. What it has no room for is lost.
#[cold]
pub(crate) fn report(agent: &Connection) {
    let batches = std::iter::from_fn(|| Some(trace::take(BATCH)).filter(|it| !it.is_empty()));
    batches.for_each(|points| _ = agent.try_send(&FunctionReport::Points(points), &[]));
}
