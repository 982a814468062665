//! Credits and tenant scheduling on top of a fabric: the half of an engine that a gateway has too.
//!
//! A payload waits for a credit from its receiver, then for its tenant's turn on the link. A tenant
//! that stops receiving earns no credits, and so holds up nobody but its own callers.
#![forbid(unsafe_code)]

mod endpoint;
mod homes;
mod inlet;
mod outlet;

pub use endpoint::{Delivery, Endpoint};
use homes::Homes;
use inlet::Inlet;
pub use inlet::Stock;
use offpath_control::trace::{self, Step};
use offpath_fabric::{Completion, Fabric, Span};
use offpath_manifest::{Class, Plan};
use offpath_metrics::{Metric, Page};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos};
use offpath_os::poll::Event;
use offpath_wire::{
    BufferRef, Error, FunctionId, Header, Kind, Layout, Mark, NodeId, TenantId, Ttl,
};
use outlet::{Outgoing, Outlet};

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
    fabric: Box<dyn Fabric>,
    /// By tenant.
    layouts: Vec<Layout>,
    inlets: Vec<Inlet>,
    /// The tenants whose inlet has changed since the last flush.
    changed: Vec<TenantId>,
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
    pub fn new(plan: &Plan, node: NodeId, fabric: Box<dyn Fabric>) -> Self {
        let weights: Vec<_> = plan.tenants.iter().map(|tenant| tenant.weight).collect();
        let outlet = |peer| {
            let mut outlet =
                Outlet::new(plan.network.scheduler, &weights, plan.needs_link(node, peer));
            for (tenant, _) in plan.pools_on(peer) {
                outlet.set_floor(tenant, Inlet::new(plan, tenant, peer).lending_floor());
            }
            outlet
        };
        Self {
            fabric,
            layouts: plan.tenants.iter().map(|tenant| tenant.layout).collect(),
            inlets: (0..weights.len() as TenantId).map(|id| Inlet::new(plan, id, node)).collect(),
            changed: Vec::with_capacity(weights.len()),
            outlets: (0..plan.nodes.len() as NodeId).map(outlet).collect(),
            backlogged: Vec::new(),
            node,
            homes: Homes::new(plan, node),
            completions: Vec::new(),
            returned: Vec::new(),
            next_tick: 0,
        }
    }

    pub fn is_on_sockets(&self) -> bool {
        self.fabric.is_on_sockets()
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
    }

    /// Adds the metrics of every link from `node`, which is this one.
    pub fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        let pairs = self.fabric.queue_pairs();
        page.add(Metric::QueuePairs, &[("state", "connected")], pairs.connected);
        page.add(Metric::QueuePairs, &[("state", "active")], pairs.active);
        for (id, outlet) in (0..).zip(&self.outlets).filter(|it| it.1.connected || it.1.is_needed) {
            let peer = ("peer", plan.node_name(id));
            page.add(Metric::LinkUp, &[peer], u8::from(outlet.connected));
            page.add(Metric::Disconnects, &[peer], outlet.disconnects);
            for (tenant, it) in plan.pools_on(node) {
                outlet.measure_sender(tenant, [("tenant", &it.name), peer], page);
            }
            for (tenant, it) in plan.pools_on(id) {
                outlet.measure_receiver(tenant, [("tenant", &it.name), peer], page);
            }
        }
    }

    /// See [`Fabric::inject_fault`].
    pub fn inject_fault(&mut self) {
        self.fabric.inject_fault();
    }

    /// How many receive buffers a tenant has posted here, and how many it should have.
    #[inline]
    pub fn stock(&self, tenant: TenantId) -> Stock {
        self.inlets[usize::from(tenant)].stock
    }

    fn span(&self, region: TenantId, buffer: BufferRef, len: u32) -> Span {
        Span { region, offset: self.layouts[usize::from(region)].offset(buffer.index), len, buffer }
    }

    fn change(&mut self, tenant: TenantId) -> &mut Inlet {
        let inlet = &mut self.inlets[usize::from(tenant)];
        if !std::mem::replace(&mut inlet.changed, true) {
            self.changed.push(tenant);
        }
        inlet
    }

    /// Posts a receive buffer.
    pub fn post(&mut self, tenant: TenantId, buffer: BufferRef) {
        let size = self.layouts[usize::from(tenant)].buffer_size;
        self.fabric.post_receive(self.span(tenant, buffer, size));
        self.change(tenant).stock.posted += 1;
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
        self.fabric.poll(&mut completions);
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(Span { region, buffer, .. }) => {
                    arrivals.push(Arrival::Returned { tenant: region, buffer });
                }
                Completion::Received { peer, header, into } => {
                    arrivals.extend(self.receive(peer, header, into));
                }
                Completion::Connected(peer) => self.set_connected(peer, true),
                Completion::Disconnected(peer) => {
                    self.outlets[usize::from(peer)].clear(arrivals);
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
        for tenant in 0..self.inlets.len() as TenantId {
            self.change(tenant).set_connected(peer, connected);
        }
    }

    fn receive(&mut self, peer: NodeId, mut header: Header, into: Option<Span>) -> Option<Arrival> {
        match header.kind {
            Kind::Surplus => self.change(header.grant.tenant).take_back(peer, header.grant),
            Kind::Presence if peer != self.node => {
                self.homes.set(header.source.function, peer, header.id != 0);
            }
            _ => self.outlet(peer).earn(header.grant),
        }
        if !header.kind.has_payload() {
            return (header.kind == Kind::Done).then_some(Arrival::Message { peer, header });
        }
        let inlet = self.change(header.destination.tenant);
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
        for tenant in &self.changed {
            self.inlets[usize::from(*tenant)].share_out();
        }
        self.feed_all(now);
        // Credits that no message took along go by themselves, once their lane runs low.
        while let Some(tenant) = self.changed.pop() {
            while let Some(peer) = self.inlets[usize::from(tenant)].starving_peer() {
                let grant = self.inlets[usize::from(tenant)].take_grant(peer);
                self.send_done(peer, Header { grant, ..Header::between_peers(Kind::Credit) });
            }
            self.inlets[usize::from(tenant)].settle();
        }
        self.feed_all(now);
        self.fabric.flush();
    }

    fn feed_all(&mut self, now: Nanos) {
        let mut peers = std::mem::take(&mut self.backlogged);
        peers.retain(|peer| {
            self.feed(*peer, now);
            let outlet = &mut self.outlets[usize::from(*peer)];
            outlet.is_listed = outlet.has_ready();
            outlet.is_listed
        });
        self.backlogged = peers;
    }

    fn feed(&mut self, peer: NodeId, now: Nanos) {
        while self.outlets[usize::from(peer)].has_ready() && self.fabric.has_room(peer) {
            let outlet = &mut self.outlets[usize::from(peer)];
            if let Some(header) = outlet.urgent.pop_front() {
                self.fabric.send(peer, &header, None);
            } else if let Some(next) = outlet.pick(now, &mut self.returned) {
                let Outgoing { mut header, deadline } = next;
                let tenant = header.source.tenant;
                if header.kind != Kind::Reply
                    && let Some(mark) = Mark::found_in(header.destination)
                {
                    trace::record(mark, Step::Left);
                }
                header.ttl = Ttl::from_nanos(deadline - now);
                header.grant = self.inlets[usize::from(tenant)].take_grant(peer);
                self.fabric.send(peer, &header, Some(self.span(tenant, header.buffer, header.len)));
            }
        }
    }

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do.
    pub fn arm(&mut self) -> Option<Nanos> {
        let can_send =
            |it: &NodeId| self.outlets[usize::from(*it)].has_ready() && self.fabric.has_room(*it);
        if !self.returned.is_empty() || self.backlogged.iter().any(can_send) {
            return None;
        }
        // A pool that is short of buffers needs the sent ones back without delay.
        let on_sent = self.inlets.iter().any(|inlet| inlet.stock.is_short());
        let ticks = self.fabric.has_quiet_sends()
            || self.outlets.iter().any(|it| it.has_waiting() || it.may_have_surplus);
        self.fabric.arm(on_sent).then_some(if ticks { self.next_tick } else { NEVER })
    }

    pub fn disarm(&mut self) {
        self.fabric.disarm();
    }

    pub fn notify(&mut self, event: Event) {
        self.fabric.notify(event);
    }
}
