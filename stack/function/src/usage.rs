//! Counts this instance's calls, and tells its agent now and then.
//!
//! Calls within a pool pass no daemon, so only the caller can count them all. It has read the clock
//! at both ends of a call anyway.

use offpath_control::attach::FunctionReport;
use offpath_metrics::Calls;
use offpath_os::clock::{NEVER, Nanos, SECOND};
use offpath_os::socket::Connection;
use offpath_wire::FunctionId;

const INTERVAL: Nanos = SECOND;

pub(crate) struct Tally {
    /// By callee, since the last report.
    calls: Vec<Calls>,
    /// Never, while there is nothing to report, so that an idle function sleeps on.
    pub report_at: Nanos,
}

impl Tally {
    pub fn new(functions: usize) -> Self {
        Self { calls: vec![Calls::default(); functions], report_at: NEVER }
    }

    #[inline]
    pub fn record(&mut self, callee: FunctionId, began: Nanos, now: Nanos, is_error: bool) {
        if let Some(calls) = self.calls.get_mut(usize::from(callee)) {
            calls.record(now.saturating_sub(began), is_error);
            self.report_at = self.report_at.min(now + INTERVAL);
        }
    }

    /// For when a traced call has passed.
    #[cold]
    pub fn hasten(&mut self, now: Nanos) {
        self.report_at = self.report_at.min(now + INTERVAL / 100);
    }

    /// What a busy or restarting agent does not take now, it gets next time.
    #[cold]
    pub fn report(&mut self, agent: &Connection, now: Nanos) {
        self.report_at = NEVER;
        crate::traces::report(agent);
        for (callee, calls) in (0..).zip(&mut self.calls).filter(|it| !it.1.latency.is_empty()) {
            let usage = FunctionReport::Usage { callee, calls: calls.clone().into() };
            if agent.try_send(&usage, &[]).is_err() {
                return self.report_at = now + INTERVAL;
            }
            *calls = Calls::default();
        }
    }
}
