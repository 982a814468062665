//! The gateway as a fabric endpoint.

use std::collections::VecDeque;
use std::io;

use offpath_control::assignment::WorkerId;
use offpath_control::control_socket::{Boot, Snapshot, Weight};
use offpath_manifest::{Manifest, Plan, RoutePlan, TenantPlan};
use offpath_metrics::Page;
use offpath_os::clock::{self, Nanos};
use offpath_os::poll::{Event, Poller};
use offpath_pool::Buffer;
use offpath_transport::{Delivery, Endpoint};
use offpath_wire::{
    Address, CallId, Calls, Error, GATEWAY, Header, Kind, NodeId, Status, TenantId,
};

use crate::shares::Shares;
use crate::upstream::{Answer, Upstream};

struct Call {
    tag: u64,
    route: usize,
    destination: Address,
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
    /// How many all the gateway's workers may admit together. The functions' pools are as large as
    /// this one, and must keep room for the calls that admitted requests go on to make.
    room: u32,
}

impl TenantQueue {
    fn end(&mut self, id: CallId, result: Result<Buffer, Error>, answers: &mut Vec<Answer>) {
        if let Some(call) = self.calls.close(id) {
            if call.unsent.is_none() {
                self.admitted.give_back(call.route);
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
        expired.iter().for_each(|id| self.end(*id, Err(Error::Deadline), answers));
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
    /// By function.
    nodes: Vec<NodeId>,
    serving: u32,
    deliveries: Vec<Delivery>,
    failed: Vec<Answer>,
}

impl Edge {
    pub fn connect(plan: &Plan, boot: &Boot<Manifest>, poller: Poller) -> io::Result<Self> {
        let tenant_queue = |tenant: &TenantPlan| TenantQueue {
            calls: Calls::default(),
            queues: Vec::new(),
            turns: VecDeque::new(),
            admitted: Shares::default(),
            room: tenant.layout.buffers / 4,
        };
        Ok(Self {
            endpoint: Endpoint::open(plan, boot, None, poller, crate::UPSTREAM)?,
            tenant_queues: plan.tenants.iter().map(tenant_queue).collect(),
            nodes: plan.functions.iter().map(|function| function.node).collect(),
            serving: 1,
            deliveries: Vec::new(),
            failed: Vec::new(),
        })
    }

    fn admit(&mut self, tenant: TenantId) {
        let tenant_queue = &mut self.tenant_queues[usize::from(tenant)];
        let source = Address { tenant, function: GATEWAY, instance: 0, epoch: self.endpoint.epoch };
        while let Some(id) = tenant_queue.admit((tenant_queue.room / self.serving).max(1)) {
            let call = tenant_queue.calls.get(id).expect("expired calls leave the queue");
            let request = call.unsent.take().expect("queued calls are unsent");
            let header = Header::new(Kind::Request, source, call.destination, id);
            if let Err(error) = self.endpoint.send(call.node, header, request, call.deadline) {
                tenant_queue.end(id, Err(error), &mut self.failed);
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
        let destination = Address { tenant, function, ..Address::default() };
        let node = self.nodes[usize::from(function)];
        let call = Call { tag, route: index, destination, node, deadline, unsent: Some(request) };
        let tenant_queue = &mut self.tenant_queues[usize::from(tenant)];
        let id = tenant_queue.calls.open(call, deadline).ok_or(Error::Overloaded)?;
        tenant_queue.enqueue(index, id);
        Ok(())
    }

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        self.endpoint.transport.disarm();
        answers.append(&mut self.failed);
        self.endpoint.poll(now, &mut self.deliveries);
        for delivery in self.deliveries.drain(..) {
            match delivery {
                Delivery::Message { header: Header { destination, id, .. }, payload, .. } => {
                    let tenant_queue = &mut self.tenant_queues[usize::from(destination.tenant)];
                    let is_open = tenant_queue.calls.get(id).is_some_and(|it| it.unsent.is_none());
                    if is_open && destination.epoch == self.endpoint.epoch {
                        tenant_queue.end(
                            id,
                            payload.map(|it| it.unwrap_or_else(Buffer::empty)),
                            answers,
                        );
                    }
                }
                Delivery::Disconnected(node) => {
                    for tenant_queue in &mut self.tenant_queues {
                        for id in
                            tenant_queue.calls.select(|it| it.node == node && it.unsent.is_none())
                        {
                            tenant_queue.end(id, Err(Error::Lost), answers);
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
