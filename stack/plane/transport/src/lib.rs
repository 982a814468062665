//! Credits and tenant scheduling on top of a fabric: the half of an engine that a gateway has too.
//!
//! A payload waits for a credit from its receiver, then for its tenant's turn at the NIC's port and
//! on the link. A tenant that stops receiving earns no credits, and so holds up only its callers.
#![forbid(unsafe_code)]

mod endpoint;
mod homes;
mod inlet;
mod outlet;
mod port;

pub use endpoint::{Delivery, Endpoint};
use std::sync::Arc;

use homes::Homes;
use inlet::Inlet;
pub use inlet::Stock;
use offpath_control::trace::{self, Step};
use offpath_fabric::{Completion, Fabric, Gauges, Span, fabric_for};
use offpath_manifest::{Class, Plan};
use offpath_metrics::{Metric, Page};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos};
use offpath_os::poll::Event;
use offpath_wire::{
    BufferRef, Error, FunctionId, Header, Kind, Layout, Mark, NodeId, TenantId, Ttl,
};
use outlet::{Outgoing, Outlet};
use port::Port;

/// How often to look for finished sends and expired messages while there may be any. A wake-up for
/// each would double the doorbells; a period above the kernel's tick needs no timer of its own.
const TICK: Nanos = 10 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// If the header has a payload, `header.buffer` is now the local buffer that holds it.
    Message { peer: NodeId, header: Header },
    /// A buffer that was given to [`Transport::send`] is the caller's again.
    Returned { tenant: TenantId, buffer: BufferRef },
    /// Whatever was on its way to or from this peer may be lost.
    Disconnected(NodeId),
}

fn class_of(kind: Kind) -> Class {
    if kind == Kind::Reply { Class::Reply } else { Class::Request }
}

pub struct Transport {
    /// An engine with more than two cores has several, which divide the links.
    fabrics: Vec<Box<dyn Fabric>>,
    /// By tenant.
    layouts: Vec<Layout>,
    /// By tenant, and then by fabric.
    inlets: Vec<Inlet>,
    /// The inlets that have changed since the last flush.
    changed: Vec<usize>,
    /// Only where several tenants could compete through several links.
    port: Option<Port>,
    /// By peer.
    outlets: Vec<Outlet>,
    /// The peers that may have something ready to go.
    backlogged: Vec<NodeId>,
    node: NodeId,
    homes: Homes,
    completions: Vec<Completion>,
    returned: Vec<Arrival>,
    next_tick: Nanos,
}

impl Transport {
    pub fn new(plan: &Plan, node: NodeId, fabrics: Vec<Box<dyn Fabric>>) -> Self {
        let weights: Vec<_> = plan.tenants.iter().map(|tenant| tenant.weight).collect();
        let (policy, nodes, count) = (plan.network.scheduler, plan.nodes.len(), fabrics.len());
        let fabric_of = move |peer| fabric_for(peer, node, nodes, count);
        let has_port = fabrics[0].shares_a_port() && nodes > 2 && plan.pools_on(node).count() > 1;
        let inlets_of = |tenant| {
            (0..count).map(move |it| Inlet::new(plan, tenant, node, |peer| fabric_of(peer) == it))
        };
        let outlet = |peer| {
            let mut outlet =
                Outlet::new(policy, &weights, plan.needs_link(node, peer), fabric_of(peer));
            outlet.for_port = (has_port && peer != node).then(Vec::new);
            for (tenant, _) in plan.pools_on(peer) {
                outlet.set_floor(tenant, Inlet::new(plan, tenant, peer, |_| true).lending_floor());
            }
            outlet
        };
        Self {
            fabrics,
            port: has_port.then(|| Port::new(policy, &weights, nodes)),
            layouts: plan.tenants.iter().map(|tenant| tenant.layout).collect(),
            inlets: (0..weights.len() as TenantId).flat_map(inlets_of).collect(),
            changed: Vec::with_capacity(weights.len()),
            outlets: (0..nodes as NodeId).map(outlet).collect(),
            backlogged: Vec::new(),
            node,
            homes: Homes::new(plan, node),
            completions: Vec::new(),
            returned: Vec::new(),
            next_tick: 0,
        }
    }

    pub fn is_on_sockets(&self) -> bool {
        self.fabrics.iter().any(|it| it.is_on_sockets())
    }

    /// How long the fabrics' own threads have worked.
    pub fn busy(&self) -> Nanos {
        self.fabrics.iter().map(|it| it.gauges().busy).sum()
    }

    pub fn is_fully_connected(&self) -> bool {
        self.outlets.iter().all(|outlet| outlet.connected || !outlet.is_needed)
    }

    /// The node for a new call to `function`. Its load counts until [`end_call`](Self::end_call).
    #[inline]
    pub fn begin_call(&mut self, function: FunctionId) -> NodeId {
        self.homes.begin(function)
    }

    #[inline]
    pub fn end_call(&mut self, function: FunctionId, node: NodeId) {
        self.homes.end(function, node);
    }

    /// Says whether `function` serves here. Peers hear of it if it has other nodes too.
    pub fn announce(&mut self, function: FunctionId, is_serving: bool) {
        if let Some(news) = self.homes.set(function, self.node, is_serving) {
            (0..self.outlets.len() as NodeId).for_each(|peer| self.send_done(peer, news));
        }
    }

    /// For anything that may give it something to send.
    #[inline]
    fn outlet(&mut self, peer: NodeId) -> &mut Outlet {
        let outlet = &mut self.outlets[usize::from(peer)];
        if !std::mem::replace(&mut outlet.is_listed, true) {
            self.backlogged.push(peer);
        }
        outlet
    }

    /// Changes a tenant's share of every link, from its next turn on.
    pub fn set_weight(&mut self, tenant: TenantId, weight: u32) {
        self.outlets.iter_mut().for_each(|outlet| outlet.set_weight(tenant, weight));
        self.port.iter_mut().for_each(|port| port.set_weight(tenant, weight));
    }

    /// Adds the metrics of every link from `node`, which is this one.
    pub fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        let sum =
            |of: fn(Gauges) -> usize| self.fabrics.iter().map(|it| of(it.gauges())).sum::<usize>();
        page.add(Metric::QueuePairs, &[("state", "connected")], sum(|it| it.connected_pairs));
        page.add(Metric::QueuePairs, &[("state", "active")], sum(|it| it.active_pairs));
        for (id, outlet) in (0..).zip(&self.outlets).filter(|it| it.1.connected || it.1.is_needed) {
            let peer = ("peer", plan.node_name(id));
            page.add(Metric::LinkUp, &[peer], u8::from(outlet.connected));
            page.add(Metric::Disconnects, &[peer], outlet.disconnects);
            for (tenant, it) in plan.pools_on(node) {
                let at_port = self.port.as_ref().map_or(0, |port| port.queued(tenant, id));
                outlet.measure_sender(tenant, at_port, [("tenant", &it.name), peer], page);
            }
            for (tenant, it) in plan.pools_on(id) {
                outlet.measure_receiver(tenant, [("tenant", &it.name), peer], page);
            }
        }
    }

    /// Drops `probe` once every fabric's thread has seen it, so never if one of them hangs.
    pub fn pass_round(&self, probe: Arc<dyn Send + Sync>) {
        self.fabrics.iter().for_each(|fabric| fabric.show(probe.clone()));
    }

    /// See [`Fabric::inject_fault`].
    pub fn inject_fault(&mut self) {
        self.fabrics[0].inject_fault();
    }

    /// How many receive buffers a tenant has posted here, and how many it should have.
    #[inline]
    pub fn stock(&self, tenant: TenantId) -> Stock {
        Stock::of(self.inlets_of(tenant))
    }

    #[inline]
    fn inlets_of(&self, tenant: TenantId) -> &[Inlet] {
        &self.inlets[usize::from(tenant) * self.fabrics.len()..][..self.fabrics.len()]
    }

    /// The place of the inlet through which `peer` sends to `tenant`.
    #[inline]
    fn inlet_for(&self, tenant: TenantId, peer: NodeId) -> usize {
        usize::from(tenant) * self.fabrics.len() + self.outlets[usize::from(peer)].fabric
    }

    fn span(&self, region: TenantId, buffer: BufferRef, len: u32, peer: NodeId) -> Span {
        let offset = self.layouts[usize::from(region)].offset(buffer.index);
        Span { region, offset, len, buffer, peer }
    }

    fn change(&mut self, place: usize) -> &mut Inlet {
        let inlet = &mut self.inlets[place];
        if !std::mem::replace(&mut inlet.changed, true) {
            self.changed.push(place);
        }
        inlet
    }

    /// Posts a receive buffer.
    pub fn post(&mut self, tenant: TenantId, buffer: BufferRef) {
        let size = self.layouts[usize::from(tenant)].buffer_size;
        let (span, inlets) = (self.span(tenant, buffer, size, self.node), self.inlets_of(tenant));
        let fabric = match inlets.len() {
            1 => 0,
            count => (0..count).min_by_key(|it| inlets[*it].stock.fullness()).unwrap_or(0),
        };
        self.fabrics[fabric].post_receive(span);
        self.change(usize::from(tenant) * self.fabrics.len() + fabric).stock.posted += 1;
    }

    /// Queues a payload, which `header.buffer` names in the pool of the source's tenant. Unless
    /// this fails, the buffer comes back in an [`Arrival::Returned`].
    pub fn send(&mut self, peer: NodeId, header: Header, deadline: Nanos) -> Result<(), Error> {
        if header.len > self.layouts[usize::from(header.destination.tenant)].buffer_size {
            return Err(Error::TooLarge);
        }
        let outlet = self.outlet(peer);
        if !outlet.connected {
            return Err(Error::Unavailable);
        }
        outlet.queue(Outgoing { header, deadline });
        Ok(())
    }

    /// Queues a `Done`. If the peer is away, it has already given up on the call.
    pub fn send_done(&mut self, peer: NodeId, header: Header) {
        let outlet = self.outlet(peer);
        if outlet.connected {
            outlet.urgent.push_back(header);
        }
    }

    /// Appends what has happened. Handle all of it before sending more.
    pub fn poll(&mut self, now: Nanos, arrivals: &mut Vec<Arrival>) {
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            for peer in 0..self.outlets.len() as NodeId {
                self.outlets[usize::from(peer)].expire(now, &mut self.returned);
                self.outlet(peer).return_surplus();
            }
        }
        arrivals.append(&mut self.returned);
        let mut completions = std::mem::take(&mut self.completions);
        self.fabrics.iter_mut().for_each(|it| it.poll(&mut completions));
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(Span { region, buffer, len, peer, .. }) => {
                    if let Some(port) = self.port.as_mut().filter(|_| peer != self.node) {
                        port.finish(peer, len);
                    }
                    arrivals.push(Arrival::Returned { tenant: region, buffer });
                }
                Completion::Received { peer, header, into } => {
                    arrivals.extend(self.receive(peer, header, into));
                }
                Completion::Connected(peer) => self.set_connected(peer, true),
                Completion::Disconnected(peer) => {
                    self.outlets[usize::from(peer)].clear(arrivals);
                    self.port.iter_mut().for_each(|port| port.give_up(peer));
                    self.outlets[usize::from(peer)].disconnects += 1;
                    self.set_connected(peer, false);
                    arrivals.push(Arrival::Disconnected(peer));
                }
            }
        }
        self.completions = completions;
    }

    fn set_connected(&mut self, peer: NodeId, connected: bool) {
        self.outlets[usize::from(peer)].connected = connected;
        self.homes.forget(peer);
        Vec::from_iter(self.homes.own_news()).into_iter().for_each(|it| self.send_done(peer, it));
        for tenant in 0..self.layouts.len() as TenantId {
            self.change(self.inlet_for(tenant, peer)).set_connected(peer, connected);
        }
    }

    fn receive(&mut self, peer: NodeId, mut header: Header, into: Option<Span>) -> Option<Arrival> {
        match header.kind {
            Kind::Surplus => {
                self.change(self.inlet_for(header.grant.tenant, peer)).take_back(peer, header.grant)
            }
            Kind::Presence if peer != self.node => {
                self.homes.set(header.source.function, peer, header.id != 0);
            }
            _ => self.outlet(peer).earn(header.grant),
        }
        if !header.kind.has_payload() {
            return (header.kind == Kind::Done).then_some(Arrival::Message { peer, header });
        }
        let inlet = self.change(self.inlet_for(header.destination.tenant, peer));
        inlet.spend(peer, class_of(header.kind));
        match into {
            Some(span) => {
                inlet.stock.posted -= 1;
                header.buffer = span.buffer;
            }
            None if header.kind == Kind::Reply => {
                header = Header { kind: Kind::Done, status: Err(Error::Lost), len: 0, ..header };
            }
            None => {
                self.send_done(peer, header.done(Err(Error::Lost)));
                return None;
            }
        }
        Some(Arrival::Message { peer, header })
    }

    /// Hands out credits and sends all that can go.
    pub fn flush(&mut self, now: Nanos) {
        for place in &self.changed {
            self.inlets[*place].share_out();
        }
        self.feed_all(now);
        // Credits that no message took along go by themselves, once their lane runs low.
        while let Some(place) = self.changed.pop() {
            while let Some(peer) = self.inlets[place].starving_peer() {
                let grant = self.inlets[place].take_grant(peer);
                self.send_done(peer, Header { grant, ..Header::between_peers(Kind::Credit) });
            }
            self.inlets[place].settle();
        }
        self.feed_all(now);
        self.fabrics.iter_mut().for_each(|it| it.flush());
    }

    fn feed_all(&mut self, now: Nanos) {
        let mut peers = std::mem::take(&mut self.backlogged);
        peers.retain(|peer| {
            self.feed(*peer, now);
            let outlet = &mut self.outlets[usize::from(*peer)];
            if let (Some(port), Some(credited)) = (&mut self.port, &mut outlet.for_port) {
                credited.drain(..).for_each(|outgoing| port.queue(*peer, outgoing, now));
            }
            outlet.is_listed = outlet.has_ready();
            outlet.is_listed
        });
        self.backlogged = peers;
        self.port.iter_mut().for_each(|port| port.age(now));
        while let Some((peer, outgoing)) = self.port.as_mut().and_then(|port| port.pick(now)) {
            if outgoing.deadline == Outgoing::VOID {
                self.returned.push(outgoing.returned());
            } else {
                self.outlet(peer).make_ready(outgoing);
                self.feed(peer, now);
            }
        }
    }

    fn can_send(&self, peer: NodeId) -> bool {
        let outlet = &self.outlets[usize::from(peer)];
        outlet.has_ready() && self.fabrics[outlet.fabric].has_room(peer)
    }

    fn feed(&mut self, peer: NodeId, now: Nanos) {
        while self.can_send(peer) {
            let outlet = &mut self.outlets[usize::from(peer)];
            let fabric = outlet.fabric;
            if let Some(header) = outlet.urgent.pop_front() {
                self.fabrics[fabric].send(peer, &header, None);
            } else if let Some(next) = outlet.pick(now, &mut self.returned) {
                let Outgoing { mut header, deadline } = next;
                let tenant = header.source.tenant;
                if header.kind != Kind::Reply
                    && let Some(mark) = Mark::found_in(header.destination)
                {
                    trace::record(mark, Step::Left);
                }
                header.ttl = Ttl::from_nanos(deadline - now);
                let inlet = self.inlet_for(tenant, peer);
                header.grant = self.inlets[inlet].take_grant(peer);
                if let Some(port) = self.port.as_mut().filter(|_| peer != self.node) {
                    port.start(peer, header.len);
                }
                let payload = self.span(tenant, header.buffer, header.len, peer);
                self.fabrics[fabric].send(peer, &header, Some(payload));
            }
        }
    }

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do.
    pub fn arm(&mut self) -> Option<Nanos> {
        let has_work =
            |it: &NodeId| self.can_send(*it) || self.outlets[usize::from(*it)].has_some_for_port();
        if !self.returned.is_empty() || self.backlogged.iter().any(has_work) {
            return None;
        }
        // A pool that is short of buffers needs the sent ones back without delay.
        let on_sent = self.inlets.iter().any(|inlet| inlet.stock.is_short());
        let ticks = self.fabrics.iter().any(|it| it.has_quiet_sends())
            || self.outlets.iter().any(|it| it.has_waiting() || it.may_have_surplus);
        let port = self.port.as_ref().and_then(Port::next_look);
        let wake_at = port.unwrap_or(if ticks { self.next_tick } else { NEVER });
        self.fabrics.iter_mut().all(|it| it.arm(on_sent)).then_some(wake_at)
    }

    pub fn disarm(&mut self) {
        self.fabrics.iter_mut().for_each(|it| it.disarm());
    }

    pub fn notify(&mut self, event: Event) {
        self.fabrics.iter_mut().for_each(|it| it.notify(event));
    }
}
