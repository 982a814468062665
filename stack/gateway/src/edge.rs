//! The gateway as a fabric endpoint.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use offpath_control::duty::WorkerId;
use offpath_control::lifeline::{Boot, Census, Weight};
use offpath_fabric::{Memory, Region, Setup};
use offpath_manifest::{Manifest, Plan, RoutePlan};
use offpath_metrics::Page;
use offpath_os::clock::{self, Nanos};
use offpath_os::poll::{Event, Poller};
use offpath_pool::{Buffer, ENGINE, Holder, Pool};
use offpath_transport::{Arrival, Transport};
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

/// One tenant's pool and calls.
struct Entrance {
    holder: Holder,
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

impl Entrance {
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
    transport: Transport,
    /// By tenant; `None` for those that no route leads to.
    entrances: Vec<Option<Entrance>>,
    /// By function.
    nodes: Vec<NodeId>,
    /// Keeps out replies that were meant for a predecessor.
    epoch: u32,
    serving: u32,
    arrivals: Vec<Arrival>,
    failed: Vec<Answer>,
}

impl Edge {
    pub fn connect(plan: &Plan, boot: &Boot<Manifest>, poller: Poller) -> io::Result<Self> {
        let mut entrances: Vec<_> = plan.tenants.iter().map(|_| None).collect();
        let mut regions = Vec::new();
        for (id, tenant) in plan.pools_on(boot.node) {
            let pool = Pool::create(&tenant.name, tenant.layout, tenant.hugepages)?;
            let memory = Memory::Shared(pool.as_fd().try_clone_to_owned()?);
            regions.push(Region { tenant: id, layout: tenant.layout, memory });
            entrances[usize::from(id)] = Some(Entrance {
                holder: Holder::new(pool.clone(), pool.admit()),
                calls: Calls::default(),
                queues: Vec::new(),
                turns: VecDeque::new(),
                admitted: Shares::default(),
                room: tenant.layout.buffers / 4,
            });
        }
        let setup = Setup {
            node: boot.node,
            nodes: plan.nodes.len(),
            addresses: boot.addresses.iter().map(|node| node.fabric.clone()).collect(),
            listener: None,
            key: boot.key.clone(),
            regions,
            largest_payload: plan.largest_payload(),
            poller,
            class: crate::UPSTREAM,
        };
        let fabric = offpath_fabric::open(&plan.network.at_ingress(), setup)?;
        Ok(Self {
            transport: Transport::new(plan, boot.node, fabric),
            entrances,
            nodes: plan.functions.iter().map(|function| function.node).collect(),
            epoch: u32::from_ne_bytes(offpath_os::random()),
            serving: 1,
            arrivals: Vec::new(),
            failed: Vec::new(),
        })
    }

    fn entrance(&mut self, tenant: TenantId) -> &mut Entrance {
        self.entrances[usize::from(tenant)].as_mut().expect("only routed tenants have traffic")
    }

    fn tenants(&self) -> impl Iterator<Item = (TenantId, &Entrance)> {
        (0..).zip(&self.entrances).filter_map(|(id, entrance)| Some((id, entrance.as_ref()?)))
    }

    fn restock(&mut self, tenant: TenantId) {
        while self.transport.stock(tenant).is_short()
            && let Ok(buffer) = self.entrance(tenant).holder.alloc()
        {
            self.transport.post(tenant, buffer.hand_to(ENGINE));
        }
    }

    fn admit(&mut self, tenant: TenantId) {
        let Some(entrance) = &mut self.entrances[usize::from(tenant)] else { return };
        let source = Address { tenant, function: GATEWAY, instance: 0, epoch: self.epoch };
        while let Some(id) = entrance.admit((entrance.room / self.serving).max(1)) {
            let call = entrance.calls.get(id).expect("expired calls leave the queue");
            let request = call.unsent.take().expect("queued calls are unsent");
            let (len, buffer) = (request.len() as u32, request.hand_to(ENGINE));
            let header = Header::new(Kind::Request, source, call.destination, id);
            let sent =
                self.transport.send(call.node, Header { len, buffer, ..header }, call.deadline);
            if let Err(error) = sent {
                drop(entrance.holder.claim(ENGINE, buffer, 0));
                entrance.end(id, Err(error), &mut self.failed);
            }
        }
    }

    fn on_arrival(&mut self, arrival: Arrival, answers: &mut Vec<Answer>) {
        match arrival {
            Arrival::Message { header, .. } => {
                let is_ours = header.destination.epoch == self.epoch;
                let entrance = self.entrance(header.destination.tenant);
                let result = match header.kind {
                    Kind::Done => header.status.map(|()| Buffer::empty()),
                    _ => {
                        entrance.holder.claim(ENGINE, header.buffer, header.len).ok_or(Error::Lost)
                    }
                };
                if is_ours && entrance.calls.get(header.id).is_some_and(|it| it.unsent.is_none()) {
                    entrance.end(header.id, result, answers);
                }
            }
            Arrival::Returned { tenant, buffer } => {
                drop(self.entrance(tenant).holder.claim(ENGINE, buffer, 0));
            }
            Arrival::Disconnected(node) => {
                for entrance in self.entrances.iter_mut().flatten() {
                    for id in entrance.calls.select(|it| it.node == node && it.unsent.is_none()) {
                        entrance.end(id, Err(Error::Lost), answers);
                    }
                }
            }
        }
    }
}

impl Upstream for Edge {
    fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error> {
        // Room for replies comes first, or new requests could crowd out the end of old ones.
        self.restock(tenant);
        self.entrance(tenant).holder.alloc()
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
        let entrance = self.entrance(tenant);
        let id = entrance.calls.open(call, deadline).ok_or(Error::Overloaded)?;
        entrance.enqueue(index, id);
        Ok(())
    }

    fn poll(&mut self, now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        self.transport.disarm();
        answers.append(&mut self.failed);
        let mut arrivals = std::mem::take(&mut self.arrivals);
        self.transport.poll(now, &mut arrivals);
        arrivals.drain(..).for_each(|arrival| self.on_arrival(arrival, answers));
        self.arrivals = arrivals;
        self.entrances.iter_mut().flatten().for_each(|entrance| entrance.expire(now, answers));
        Ok(())
    }

    fn flush(&mut self, now: Nanos) {
        for tenant in 0..self.entrances.len() as TenantId {
            self.restock(tenant);
            self.admit(tenant);
        }
        self.transport.flush(now);
    }

    fn arm(&mut self, _now: Nanos) -> Option<Nanos> {
        let wake_at = self.transport.arm().filter(|_| self.failed.is_empty())?;
        Some(self.tenants().map(|(_, it)| it.calls.next_expiry()).fold(wake_at, Nanos::min))
    }

    fn notify(&mut self, event: Event) {
        self.transport.notify(event);
    }

    fn weigh(&mut self, Weight { tenant, weight }: Weight) {
        self.transport.set_weight(tenant, weight);
    }

    fn share(&mut self, serving: WorkerId) {
        self.serving = serving.into();
    }

    fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        self.transport.measure(plan, node, page);
    }

    fn is_ready(&self) -> bool {
        self.transport.is_fully_connected()
    }

    fn census(&self) -> Census {
        Census {
            taken: self.tenants().map(|(id, it)| (id, it.holder.pool().taken())).collect(),
            posted: self.tenants().map(|(id, _)| (id, self.transport.stock(id).posted)).collect(),
            ready: self.is_ready(),
            ..Census::default()
        }
    }
}
