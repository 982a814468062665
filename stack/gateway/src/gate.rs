//! Refuses the requests that would only wait for their function until their deadline.
//!
//! The pool bounds the queue, but a queue that takes longer than the deadline is as bad as an
//! endless one: the function works flat out, and every answer comes too late. So once calls expire
//! in a function's queue, it is given only as many at a time as it answers in good time.

use std::io;

use offpath_control::duty::WorkerId;
use offpath_control::lifeline::{Census, Weight};
use offpath_manifest::{Plan, RoutePlan};
use offpath_metrics::Page;
use offpath_os::clock::{self, NEVER, Nanos};
use offpath_os::poll::Event;
use offpath_pool::Buffer;
use offpath_wire::{Error, FunctionId, NodeId, Status, TenantId};
use slab::Slab;

use crate::upstream::{Answer, Upstream};

/// A call that expires behind fewer than this says nothing of a queue.
const SHORTEST_QUEUE: u32 = 4;

#[derive(Clone, Copy)]
struct Call {
    began: Nanos,
    patience: Nanos,
    /// The function's open calls when this one began.
    ahead: u32,
}

/// One function's.
#[derive(Clone)]
struct Gate {
    open: u32,
    limit: u32,
    /// The limit lapses once nothing has expired or been refused for the length of a deadline.
    limited_until: Nanos,
    /// When the youngest of the calls that have succeeded began.
    answered_up_to: Nanos,
    /// The shortest call since the limit was cut.
    quickest: Nanos,
}

impl Gate {
    const OPEN: Self =
        Self { open: 0, limit: u32::MAX, limited_until: 0, answered_up_to: 0, quickest: NEVER };

    fn enter(&mut self, now: Nanos, patience: Nanos) -> Option<Call> {
        if self.open >= self.limit {
            if now < self.limited_until {
                self.limited_until = now + patience;
                return None;
            }
            self.limit = u32::MAX;
        }
        self.open += 1;
        Some(Call { began: now, patience, ahead: self.open - 1 })
    }

    fn leave(&mut self, call: Call, now: Nanos, status: Status) {
        self.open -= 1;
        match status {
            Ok(()) => {
                let took = now - call.began;
                self.answered_up_to = self.answered_up_to.max(call.began);
                self.quickest = self.quickest.min(took);
                // The limit can double before that shows. A function may also be slow by nature.
                let has_room = took < call.patience / 4 || took - took / 5 < self.quickest;
                self.limit = self.limit.saturating_add(has_room.into());
            }
            // A call that later ones have overtaken hung by itself.
            Err(Error::Deadline)
                if call.ahead >= SHORTEST_QUEUE && call.began >= self.answered_up_to =>
            {
                self.limit = self.limit.min(call.ahead / 2);
                (self.limited_until, self.quickest) = (now + call.patience, NEVER);
            }
            Err(_) => {}
        }
    }
}

/// An upstream with a gate before each function.
pub(crate) struct Gated<U> {
    inner: U,
    gates: Vec<Gate>,
    /// By the tag that `inner` knows, with the one that the caller gave.
    calls: Slab<(u64, FunctionId, Call)>,
}

impl<U> Gated<U> {
    pub fn new(inner: U, plan: &Plan) -> Self {
        Self { inner, gates: vec![Gate::OPEN; plan.functions.len()], calls: Slab::new() }
    }

    fn end(&mut self, key: u64, now: Nanos, status: Status) -> u64 {
        let (tag, function, call) = self.calls.remove(key as usize);
        self.gates[usize::from(function)].leave(call, now, status);
        tag
    }
}

impl<U: Upstream> Upstream for Gated<U> {
    fn submit(&mut self, route: &RoutePlan, request: Buffer, tag: u64, now: Nanos) -> Status {
        let gate = &mut self.gates[usize::from(route.function)];
        let call = gate.enter(now, clock::nanos(route.deadline)).ok_or(Error::Overloaded)?;
        let key = self.calls.insert((tag, route.function, call)) as u64;
        self.inner.submit(route, request, key, now).inspect_err(|error| {
            self.end(key, now, Err(*error));
        })
    }

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        let known = answers.len();
        self.inner.poll(now, answers)?;
        for (tag, result) in &mut answers[known..] {
            *tag = self.end(*tag, now, result.as_ref().map(drop).map_err(|error| *error));
        }
        Ok(())
    }

    fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error> {
        self.inner.alloc(tenant)
    }

    fn flush(&mut self, now: Nanos) {
        self.inner.flush(now);
    }

    fn arm(&mut self, now: Nanos) -> Option<Nanos> {
        self.inner.arm(now)
    }

    fn notify(&mut self, event: Event) {
        self.inner.notify(event);
    }

    fn weigh(&mut self, weight: Weight) {
        self.inner.weigh(weight);
    }

    fn share(&mut self, serving: WorkerId) {
        self.inner.share(serving);
    }

    fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        self.inner.measure(plan, node, page);
    }

    fn is_ready(&self) -> bool {
        self.inner.is_ready()
    }

    fn census(&self) -> Census {
        self.inner.census()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const PATIENCE: Nanos = 1000;

    /// Offers a call at each tick for a hundred deadlines. `finish` says when the function ends one
    /// that begins now, late or not. Returns the second half's successes and expiries.
    fn offer(mut finish: impl FnMut(Nanos) -> Nanos) -> (u64, u64) {
        let (mut gate, mut open, mut counts) = (Gate::OPEN, VecDeque::new(), (0, 0));
        for now in 1..=100 * PATIENCE {
            open.extend(gate.enter(now, PATIENCE).map(|call| (call, finish(now))));
            open.retain(|(call, ends): &(Call, Nanos)| {
                let (is_done, is_late) = (*ends <= now, call.began + PATIENCE <= now);
                if is_done || is_late {
                    gate.leave(*call, now, if is_done { Ok(()) } else { Err(Error::Deadline) });
                    let count = if is_done { &mut counts.0 } else { &mut counts.1 };
                    *count += u64::from(now > 50 * PATIENCE);
                }
                !is_done && !is_late
            });
        }
        counts
    }

    #[test]
    fn a_function_that_is_offered_ten_times_its_capacity_answers_in_time() {
        let mut free_at = 0;
        let counts = offer(|now| {
            free_at = now.max(free_at) + 10;
            free_at
        });
        assert_eq!(counts, (5 * PATIENCE, 0));
    }

    #[test]
    fn calls_that_hang_by_themselves_cost_the_others_nothing() {
        let counts = offer(|now| if now % 100 == 0 { NEVER } else { now + 50 });
        assert_eq!(counts, (50 * PATIENCE - PATIENCE / 2, PATIENCE / 2));
    }

    #[test]
    fn a_function_that_is_slow_by_nature_gets_all_its_load_back_after_an_outage() {
        let counts = offer(|now| if now < 5 * PATIENCE { NEVER } else { now + 600 });
        assert_eq!(counts, (50 * PATIENCE, 0));
    }
}
