//! The turn of payloads at a NIC's port, which all of a node's links to others share.
//!
//! A NIC serves its queue pairs in turn, so a tenant would gain by sending to more peers. To
//! prevent that, all links together get the depth of one, and one scheduler fills it. A payload
//! stops counting once it is older than a port could take, so a slow peer keeps nobody waiting.

use std::collections::VecDeque;

use offpath_fabric::{SEND_BYTES, SEND_DEPTH};
use offpath_os::clock::Nanos;
use offpath_sched::{Policy, Scheduler};
use offpath_wire::{NodeId, TenantId};

use crate::outlet::Outgoing;

/// A payload counts for one to two of these. A port of 10 Gb/s sends the whole depth in one.
const PERIOD: Nanos = 200_000;

/// So that one measure stands for both the bytes and the number that a link takes.
fn room_for(len: u32) -> u64 {
    u64::from(len).max((SEND_BYTES / SEND_DEPTH) as u64)
}

/// Running totals of one link's payloads, which finish in about the order in which they start.
#[derive(Clone, Default)]
struct Link {
    started: u64,
    finished: u64,
    before_this_period: u64,
    before_last_period: u64,
}

impl Link {
    fn young(&self) -> u64 {
        self.started - self.finished.max(self.before_last_period)
    }
}

pub(crate) struct Port {
    /// Payloads that have their credit, by sending tenant.
    ready: Vec<VecDeque<(NodeId, Outgoing)>>,
    ready_count: usize,
    scheduler: Box<dyn Scheduler>,
    links: Vec<Link>,
    young: u64,
    period_ends: Nanos,
}

impl Port {
    pub fn new(policy: Policy, weights: &[u32], nodes: usize) -> Self {
        Self {
            ready: vec![VecDeque::new(); weights.len()],
            ready_count: 0,
            scheduler: policy.build(weights),
            links: vec![Link::default(); nodes],
            young: 0,
            period_ends: 0,
        }
    }

    pub fn set_weight(&mut self, tenant: TenantId, weight: u32) {
        self.scheduler.set_weight(tenant.into(), weight);
    }

    pub fn queue(&mut self, peer: NodeId, outgoing: Outgoing, now: Nanos) {
        let flow = usize::from(outgoing.header.source.tenant);
        self.ready[flow].push_back((peer, outgoing));
        self.ready_count += 1;
        self.scheduler.arrive_with(flow, outgoing.job(), now);
    }

    /// The payload whose turn it is, if there is room for one.
    pub fn pick(&mut self, now: Nanos) -> Option<(NodeId, Outgoing)> {
        if self.ready_count == 0 || self.young >= SEND_BYTES as u64 {
            return None;
        }
        let flow = self.scheduler.pick(now)?;
        let next = self.ready[flow].pop_front().expect("one arrival for each payload");
        self.ready_count -= 1;
        if next.1.deadline > now {
            self.scheduler.charge(flow, next.1.job().size, now);
        }
        self.scheduler.finish(flow, now);
        Some(next)
    }

    pub fn start(&mut self, peer: NodeId, len: u32) {
        self.links[usize::from(peer)].started += room_for(len);
        self.young += room_for(len);
    }

    pub fn finish(&mut self, peer: NodeId, len: u32) {
        let link = &mut self.links[usize::from(peer)];
        self.young -= link.young();
        link.finished += room_for(len);
        self.young += link.young();
    }

    pub fn age(&mut self, now: Nanos) {
        if now >= self.period_ends {
            self.period_ends = now + PERIOD;
            for link in &mut self.links {
                (link.before_last_period, link.before_this_period) =
                    (link.before_this_period, link.started);
            }
            self.young = self.links.iter().map(Link::young).sum();
        }
    }

    /// When a payload that waits may get room, if none finishes before.
    pub fn next_look(&self) -> Option<Nanos> {
        (self.ready_count > 0).then_some(self.period_ends)
    }

    /// Makes those for a lost link expire, as their credits are void.
    pub fn give_up(&mut self, peer: NodeId) {
        let theirs = self.ready.iter_mut().flatten().filter(|it| it.0 == peer);
        theirs.for_each(|it| it.1.deadline = Outgoing::VOID);
    }

    pub fn queued(&self, tenant: TenantId, peer: NodeId) -> usize {
        self.ready[usize::from(tenant)].iter().filter(|it| it.0 == peer).count()
    }
}
