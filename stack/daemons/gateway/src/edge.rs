//! The gateway as a fabric endpoint.

use std::collections::VecDeque;
use std::io;

use offpath_control::assignment::WorkerId;
use offpath_control::control_socket::{Boot, Snapshot, Weight};
use offpath_control::trace::{self, Step};
use offpath_manifest::{Manifest, Plan, RoutePlan, TenantPlan};
use offpath_metrics::Page;
use offpath_os::clock::{self, Nanos};
use offpath_os::poll::{Event, Poller};
use offpath_pool::Buffer;
use offpath_transport::{Delivery, Endpoint};
use offpath_wire::{
    Address, CallId, Calls, Error, FunctionId, GATEWAY, Header, Kind, Mark, NodeId, PIECE_TTL, Pin,
    Status, TenantId, node_of,
};

use crate::shares::Shares;
use crate::upstream::{Answer, Failure, Hop, LANES, Upstream};

struct Call {
    tag: u64,
    route: usize,
    destination: Address,
    /// Chosen when it is admitted.
    node: NodeId,
    deadline: Nanos,
    /// The request, until it has been admitted.
    unsent: Option<Buffer>,
}

/// One tenant's calls.
struct TenantQueue {
    calls: Calls<Call>,
    /// By route, the calls that wait for admission. They hold buffers, so overload ends in an
    /// exhausted pool.
    queues: Vec<VecDeque<CallId>>,
    /// The routes that have any, in the order of their turns.
    turns: VecDeque<usize>,
    admitted: Shares,
    /// How many all the gateway's workers may admit together. The functions' pools must keep room
    /// for the calls that admitted requests go on to make. So it is a quarter of a pool for each
    /// node of the function that has the fewest.
    room: u32,
    /// Where calls have ended since the transport was last told.
    ended: Vec<(FunctionId, NodeId)>,
}

impl TenantQueue {
    fn end(&mut self, id: CallId, result: Result<Buffer, Failure>, answers: &mut Vec<Answer>) {
        if let Some(call) = self.calls.close(id) {
            if let Some(mark) = Mark::found_in(call.destination) {
                trace::record(mark, Step::Answered);
            }
            if call.unsent.is_none() && call.tag & LANES == 0 {
                self.admitted.give_back(call.route);
            }
            if call.unsent.is_none() && call.destination.pin().is_none() {
                self.ended.push((call.destination.function, call.node));
            }
            answers.push((call.tag, result));
        }
    }

    fn enqueue(&mut self, route: usize, id: CallId) {
        if route >= self.queues.len() {
            self.queues.resize(route + 1, VecDeque::new());
        }
        if self.queues[route].is_empty() {
            self.turns.push_back(route);
        }
        self.queues[route].push_back(id);
    }

    /// The oldest call of the next route that may have one more of `room` places.
    fn admit(&mut self, room: u32) -> Option<CallId> {
        let turn = self.turns.iter().position(|route| self.admitted.take(*route, room))?;
        let route = self.turns.remove(turn)?;
        let id = self.queues[route].pop_front();
        self.turns.extend((!self.queues[route].is_empty()).then_some(route));
        id
    }

    fn expire(&mut self, now: Nanos, answers: &mut Vec<Answer>) {
        let expired = self.calls.expired(now);
        expired.iter().for_each(|id| self.end(*id, Err(Error::Deadline.into()), answers));
        if !expired.is_empty() {
            self.turns.retain(|route| {
                self.queues[*route].retain(|id| self.calls.get(*id).is_some());
                !self.queues[*route].is_empty()
            });
        }
    }
}

pub(crate) struct Edge {
    endpoint: Endpoint,
    /// By tenant.
    tenant_queues: Vec<TenantQueue>,
    homes: Vec<Vec<NodeId>>,
    serving: u32,
    deliveries: Vec<Delivery>,
    failed: Vec<Answer>,
    traced: Option<Mark>,
}

impl Edge {
    pub fn connect(plan: &Plan, boot: &Boot<Manifest>, poller: Poller) -> io::Result<Self> {
        let spread = |tenant| {
            let own = plan.functions.iter().filter(|it| it.tenant == tenant);
            own.map(|it| it.nodes.len()).min().unwrap_or(1)
        };
        let tenant_queue = |(id, tenant): (TenantId, &TenantPlan)| TenantQueue {
            calls: Calls::default(),
            queues: Vec::new(),
            turns: VecDeque::new(),
            admitted: Shares::default(),
            room: tenant.layout.buffers / 4 * spread(id) as u32,
            ended: Vec::new(),
        };
        Ok(Self {
            endpoint: Endpoint::open(plan, boot, None, poller, crate::UPSTREAM)?,
            tenant_queues: (0..).zip(&plan.tenants).map(tenant_queue).collect(),
            homes: plan.tenants.iter().map(|it| it.homes.clone()).collect(),
            serving: 1,
            deliveries: Vec::new(),
            failed: Vec::new(),
            traced: None,
        })
    }

    fn admit(&mut self, tenant: TenantId) {
        let tenant_queue = &mut self.tenant_queues[usize::from(tenant)];
        let source = Address { tenant, function: GATEWAY, instance: 0, epoch: self.endpoint.epoch };
        for (function, node) in tenant_queue.ended.drain(..) {
            self.endpoint.transport.end_call(function, node);
        }
        while let Some(id) = tenant_queue.admit((tenant_queue.room / self.serving).max(1)) {
            let call = tenant_queue.calls.get(id).expect("expired calls leave the queue");
            let request = call.unsent.take().expect("queued calls are unsent");
            call.node = self.endpoint.transport.begin_call(call.destination.function);
            let header = Header::new(Kind::Request, source, call.destination, id);
            if let Err(error) = self.endpoint.send(call.node, header, request, call.deadline) {
                tenant_queue.end(id, Err(error.into()), &mut self.failed);
            }
        }
    }
}

impl Upstream for Edge {
    fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error> {
        self.endpoint.alloc(tenant)
    }

    fn submit(
        &mut self,
        index: usize,
        route: &RoutePlan,
        request: Buffer,
        tag: u64,
        now: Nanos,
    ) -> Status {
        let RoutePlan { tenant, function, .. } = *route;
        let deadline = now + clock::nanos(route.deadline);
        let mut destination = Address { tenant, function, ..Address::default() };
        if let Some(parent) = self.traced {
            destination = trace::call(parent, function).put_in(destination);
        }
        let call =
            Call { tag, route: index, destination, node: 0, deadline, unsent: Some(request) };
        let tenant_queue = &mut self.tenant_queues[usize::from(tenant)];
        let id = tenant_queue.calls.open(call, deadline).ok_or(Error::Overloaded)?;
        tenant_queue.enqueue(index, id);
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
        let RoutePlan { tenant, function, .. } = *route;
        // The pin is the function's own word.
        let node = Some(node_of(pin)).filter(|it| self.homes[usize::from(tenant)].contains(it));
        let (node, deadline) = (node.ok_or(Error::Lost)?, now + clock::nanos(PIECE_TTL));
        let destination = Address { tenant, function, ..Address::default() }.pinned(pin);
        let source = Address { tenant, function: GATEWAY, instance: 0, epoch: self.endpoint.epoch };
        let calls = &mut self.tenant_queues[usize::from(tenant)].calls;
        let call = Call { tag, route: 0, destination, node, deadline, unsent: None };
        let id = calls.open(call, deadline).ok_or(Error::Overloaded)?;
        let header = Header::new(Kind::Request, source, destination, id);
        self.endpoint.send(node, header, piece, deadline).inspect_err(|_| drop(calls.close(id)))
    }

    fn follow(&mut self, _tenant: TenantId, parent: Option<Mark>) {
        self.traced = parent;
    }

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        self.endpoint.transport.disarm();
        answers.append(&mut self.failed);
        self.endpoint.poll(now, &mut self.deliveries);
        for delivery in self.deliveries.drain(..) {
            match delivery {
                Delivery::Message {
                    header: Header { source, destination, id, .. },
                    payload,
                    ..
                } => {
                    let tenant_queue = &mut self.tenant_queues[usize::from(destination.tenant)];
                    let is_open = tenant_queue.calls.get(id).is_some_and(|it| it.unsent.is_none());
                    if is_open && destination.epoch == self.endpoint.epoch {
                        let reply = payload.map(|it| it.unwrap_or_else(Buffer::empty));
                        let blame = |error| Failure { error, hop: Hop::Function(source.function) };
                        tenant_queue.end(id, reply.map_err(blame), answers);
                    }
                }
                Delivery::Disconnected(node) => {
                    for tenant_queue in &mut self.tenant_queues {
                        for id in
                            tenant_queue.calls.select(|it| it.node == node && it.unsent.is_none())
                        {
                            tenant_queue.end(
                                id,
                                Err(Failure { error: Error::Lost, hop: Hop::Link(node) }),
                                answers,
                            );
                        }
                    }
                }
            }
        }
        self.tenant_queues.iter_mut().for_each(|tenant_queue| tenant_queue.expire(now, answers));
        Ok(())
    }

    fn flush(&mut self, now: Nanos) {
        (0..self.tenant_queues.len() as TenantId).for_each(|tenant| self.admit(tenant));
        self.endpoint.flush(now);
    }

    fn arm(&mut self, _now: Nanos) -> Option<Nanos> {
        let wake_at = self.endpoint.transport.arm().filter(|_| self.failed.is_empty())?;
        Some(self.tenant_queues.iter().map(|it| it.calls.next_expiry()).fold(wake_at, Nanos::min))
    }

    fn notify(&mut self, event: Event) {
        self.endpoint.transport.notify(event);
    }

    fn weigh(&mut self, Weight { tenant, weight }: Weight) {
        self.endpoint.transport.set_weight(tenant, weight);
    }

    fn share(&mut self, serving: WorkerId) {
        self.serving = serving.into();
    }

    fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        self.endpoint.transport.measure(plan, node, page);
    }

    fn is_ready(&self) -> bool {
        self.endpoint.transport.is_fully_connected()
    }

    fn snapshot(&self) -> Snapshot {
        self.endpoint.snapshot()
    }
}
