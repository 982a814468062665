//! Refuses the requests that would only wait for their function until their deadline.
//!
//! The pool bounds the queue, but a queue that takes longer than the deadline is as bad as an
//! endless one: the function works flat out, and every answer comes too late. So once calls expire
//! in a function's queue, it is given only as many at a time as it answers in good time.

use std::io;

use offpath_control::assignment::WorkerId;
use offpath_control::control_socket::{Snapshot, Weight};
use offpath_manifest::{Plan, RoutePlan};
use offpath_metrics::Page;
use offpath_os::clock::{self, NEVER, Nanos};
use offpath_os::poll::Event;
use offpath_pool::Buffer;
use offpath_wire::{Error, FunctionId, Mark, NodeId, Pin, Status, TenantId};
use slab::Slab;

use crate::shares::Shares;
use crate::upstream::{Answer, LANES, Upstream};

/// A call that expires behind fewer than this says nothing of a queue.
const SHORTEST_QUEUE: u32 = 4;

#[derive(Clone, Copy)]
struct Call {
    began: Nanos,
    time_limit: Nanos,
    /// The function's open calls when this one began.
    ahead: u32,
}

/// One function's.
#[derive(Clone, Default)]
struct Gate {
    open: u32,
    limit: u32,
    /// The limit lapses once nothing has expired or been refused for the length of a deadline.
    limited_until: Nanos,
    /// When the youngest of the calls that have succeeded began.
    answered_up_to: Nanos,
    /// The shortest call since the limit was cut.
    quickest: Nanos,
    /// Until then calls may still be waiting behind expired ones.
    drained_at: Nanos,
}

impl Gate {
    fn new() -> Self {
        Self { limit: u32::MAX, ..Self::default() }
    }

    fn enter(&mut self, now: Nanos, time_limit: Nanos) -> Option<Call> {
        if self.open >= self.limit {
            if now < self.limited_until {
                self.limited_until = now + time_limit;
                return None;
            }
            self.limit = u32::MAX;
        }
        self.open += 1;
        Some(Call { began: now, time_limit, ahead: self.open - 1 })
    }

    fn leave(&mut self, call: Call, now: Nanos, status: Status) {
        self.open -= 1;
        match status {
            Ok(()) => {
                let took = now - call.began;
                self.answered_up_to = self.answered_up_to.max(call.began);
                self.quickest = self.quickest.min(took);
                let is_slow_by_nature = now > self.drained_at && took - took / 5 < self.quickest;
                // A queue twice as long as this call's would then still do.
                let has_room = took < call.time_limit / 4 || is_slow_by_nature;
                if has_room && self.limit < 2 * (call.ahead + 1) {
                    self.limit += 1;
                }
            }
            // A call that later ones have overtaken hung by itself.
            Err(Error::Deadline)
                if call.ahead >= SHORTEST_QUEUE && call.began >= self.answered_up_to =>
            {
                self.limit = self.limit.min(call.ahead / SHORTEST_QUEUE);
                (self.limited_until, self.drained_at) =
                    (now + call.time_limit, now + call.time_limit);
                self.quickest = NEVER;
            }
            Err(_) => {}
        }
    }
}

struct Open {
    /// The one that the caller gave.
    tag: u64,
    route: usize,
    tenant: TenantId,
    function: FunctionId,
    call: Call,
}

/// An upstream with a gate before each function, and a share of the pool for each route.
pub(crate) struct Gated<U> {
    inner: U,
    gates: Vec<Gate>,
    /// By tenant, with how many requests its pool can hold.
    pools: Vec<(Shares, u32)>,
    /// By the tag that `inner` knows.
    calls: Slab<Open>,
}

impl<U> Gated<U> {
    pub fn new(inner: U, plan: &Plan) -> Self {
        // A quarter of each is posted for receive.
        let room = |buffers| buffers - buffers / 4;
        let pools = plan.tenants.iter().map(|it| (Shares::default(), room(it.layout.buffers)));
        let gates = vec![Gate::new(); plan.functions.len()];
        Self { inner, gates, pools: pools.collect(), calls: Slab::new() }
    }

    fn end(&mut self, key: u64, now: Nanos, status: Status) -> u64 {
        let Open { tag, route, tenant, function, call } = self.calls.remove(key as usize);
        self.pools[usize::from(tenant)].0.give_back(route);
        self.gates[usize::from(function)].leave(call, now, status);
        tag
    }
}

impl<U: Upstream> Upstream for Gated<U> {
    fn submit(
        &mut self,
        index: usize,
        route: &RoutePlan,
        request: Buffer,
        tag: u64,
        now: Nanos,
    ) -> Status {
        let RoutePlan { tenant, function, deadline, .. } = *route;
        let (shares, room) = &mut self.pools[usize::from(tenant)];
        shares.take(index, *room).then_some(()).ok_or(Error::Overloaded)?;
        let Some(call) = self.gates[usize::from(function)].enter(now, clock::nanos(deadline))
        else {
            shares.give_back(index);
            return Err(Error::Overloaded);
        };
        let key = self.calls.insert(Open { tag, route: index, tenant, function, call }) as u64;
        self.inner.submit(index, route, request, key, now).inspect_err(|error| {
            self.end(key, now, Err(*error));
        })
    }

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        let known = answers.len();
        self.inner.poll(now, answers)?;
        for (tag, result) in answers[known..].iter_mut().filter(|it| it.0 & LANES == 0) {
            *tag = self.end(*tag, now, result.as_ref().map(drop).map_err(|it| it.error));
        }
        Ok(())
    }

    fn submit_piece(
        &mut self,
        route: &RoutePlan,
        pin: Pin,
        piece: Buffer,
        tag: u64,
        now: Nanos,
    ) -> Status {
        self.inner.submit_piece(route, pin, piece, tag, now)
    }

    fn follow(&mut self, tenant: TenantId, parent: Option<Mark>) {
        self.inner.follow(tenant, parent);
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

    fn snapshot(&self) -> Snapshot {
        self.inner.snapshot()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const TIME_LIMIT: Nanos = 200;

    /// Offers a call at each tick for a hundred deadlines, while the pool has room.
    /// `finish` says when the function ends one
    /// that begins now, late or not. Returns the second half's successes and expiries.
    fn offer(pool: usize, mut finish: impl FnMut(Nanos) -> Nanos) -> (u64, u64) {
        let (mut gate, mut open, mut counts) = (Gate::new(), VecDeque::new(), (0, 0));
        for now in 1..=100 * TIME_LIMIT {
            if open.len() < pool {
                open.extend(gate.enter(now, TIME_LIMIT).map(|call| (call, finish(now))));
            }
            open.retain(|(call, ends): &(Call, Nanos)| {
                let (is_done, is_late) = (*ends <= now, call.began + TIME_LIMIT <= now);
                if is_done || is_late {
                    gate.leave(*call, now, if is_done { Ok(()) } else { Err(Error::Deadline) });
                    let count = if is_done { &mut counts.0 } else { &mut counts.1 };
                    *count += u64::from(now > 50 * TIME_LIMIT);
                }
                !is_done && !is_late
            });
        }
        counts
    }

    #[test]
    fn an_overloaded_function_works_flat_out_and_answers_in_time() {
        for cost in [2, 5, 10, 20, 40] {
            let mut free_at = 0;
            let counts = offer((4 * TIME_LIMIT / cost) as usize, |now| {
                free_at = now.max(free_at) + cost;
                free_at
            });
            assert_eq!(counts, (50 * TIME_LIMIT / cost, 0), "{cost}");
        }
    }

    #[test]
    fn calls_that_hang_by_themselves_cost_the_others_nothing() {
        let counts = offer(usize::MAX, |now| if now % 100 == 0 { NEVER } else { now + 20 });
        assert_eq!(counts, (50 * TIME_LIMIT - TIME_LIMIT / 2, TIME_LIMIT / 2));
    }

    #[test]
    fn a_function_that_is_slow_by_nature_gets_all_its_load_back_after_an_outage() {
        let counts = offer(usize::MAX, |now| if now < 5 * TIME_LIMIT { NEVER } else { now + 120 });
        assert_eq!(counts, (50 * TIME_LIMIT, 0));
    }
}
