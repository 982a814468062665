//! The sending side of one link: queues that wait for credits, then for the scheduler.

use std::collections::VecDeque;

use offpath_manifest::Class;
use offpath_metrics::{Metric, Page};
use offpath_os::clock::Nanos;
use offpath_sched::{Job, Policy, Scheduler};
use offpath_wire::{Grant, Header, Kind, TenantId};

use crate::{Arrival, class_of};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outgoing {
    pub header: Header,
    pub deadline: Nanos,
}

impl Outgoing {
    /// The deadline of one whose link has ended.
    pub const VOID: Nanos = 0;

    pub fn job(&self) -> Job {
        Job { size: u64::from(self.header.len) + Header::SIZE as u64, deadline: self.deadline }
    }

    pub fn returned(&self) -> Arrival {
        Arrival::Returned { tenant: self.header.source.tenant, buffer: self.header.buffer }
    }
}

#[derive(Default)]
struct Lane {
    credits: u32,
    /// Whether the receiver has ever given it any.
    is_in_use: bool,
    /// What it is sure of, if the receiver lends. It gives the rest back once it lies idle.
    floor: u32,
    /// Since the last look for a surplus.
    was_active: bool,
    waiting: VecDeque<Outgoing>,
}

/// Every queued payload holds a buffer of its sender's pool, which is what bounds the queues.
pub(crate) struct Outlet {
    pub connected: bool,
    /// False if the peer may be away with nothing amiss.
    pub is_needed: bool,
    /// Which of the transport's fabrics has the link.
    pub fabric: usize,
    pub disconnects: u64,
    /// Payloads and their bytes, by sending tenant.
    sent: Vec<(u64, u64)>,
    /// Headers without payload, which need neither credit nor turn.
    pub urgent: VecDeque<Header>,
    /// By receiving tenant and class.
    lanes: Vec<[Lane; 2]>,
    waiting: usize,
    pub may_have_surplus: bool,
    pub is_listed: bool,
    /// On a link that shares a port, payloads that have just got their credit. They take their turn
    /// there first.
    pub for_port: Option<Vec<Outgoing>>,
    /// Payloads that wait only for room on the link, by sending tenant.
    ready: Vec<VecDeque<Outgoing>>,
    ready_count: usize,
    scheduler: Box<dyn Scheduler>,
    /// The time of the last pick, which is all the clock that arrivals need.
    now: Nanos,
}

impl Outlet {
    pub fn new(policy: Policy, weights: &[u32], is_needed: bool, fabric: usize) -> Self {
        Self {
            connected: false,
            is_needed,
            fabric,
            for_port: None,
            disconnects: 0,
            sent: vec![(0, 0); weights.len()],
            urgent: VecDeque::new(),
            lanes: weights.iter().map(|_| Default::default()).collect(),
            waiting: 0,
            may_have_surplus: false,
            is_listed: false,
            ready: vec![VecDeque::new(); weights.len()],
            ready_count: 0,
            scheduler: policy.build(weights),
            now: 0,
        }
    }

    pub fn set_weight(&mut self, tenant: TenantId, weight: u32) {
        self.scheduler.set_weight(tenant.into(), weight);
    }

    pub fn has_ready(&self) -> bool {
        self.ready_count > 0 || !self.urgent.is_empty()
    }

    pub fn has_some_for_port(&self) -> bool {
        self.for_port.as_ref().is_some_and(|it| !it.is_empty())
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting > 0
    }

    pub fn queue(&mut self, outgoing: Outgoing) {
        let class = class_of(outgoing.header.kind);
        let lane = &mut self.lanes[usize::from(outgoing.header.destination.tenant)][class as usize];
        lane.was_active = true;
        if lane.credits > 0 {
            lane.credits -= 1;
            self.credit(outgoing);
        } else {
            lane.waiting.push_back(outgoing);
            self.waiting += 1;
        }
    }

    #[inline]
    fn credit(&mut self, outgoing: Outgoing) {
        match &mut self.for_port {
            Some(queue) => queue.push(outgoing),
            None => self.make_ready(outgoing),
        }
    }

    pub fn make_ready(&mut self, outgoing: Outgoing) {
        let flow = usize::from(outgoing.header.source.tenant);
        self.ready[flow].push_back(outgoing);
        self.ready_count += 1;
        self.scheduler.arrive_with(flow, outgoing.job(), self.now);
    }

    #[inline]
    pub fn earn(&mut self, grant: Grant) {
        if grant.replies == 0 && grant.requests == 0 {
            return;
        }
        self.add_credits(grant.tenant, Class::Reply, grant.replies);
        self.add_credits(grant.tenant, Class::Request, grant.requests);
    }

    fn add_credits(&mut self, tenant: TenantId, class: Class, credits: u16) {
        for left in (1..=u32::from(credits)).rev() {
            let lane = &mut self.lanes[usize::from(tenant)][class as usize];
            let Some(outgoing) = lane.waiting.pop_front() else {
                lane.credits += left;
                lane.is_in_use = true;
                self.may_have_surplus |= lane.floor > 0 && lane.credits > lane.floor;
                return;
            };
            self.waiting -= 1;
            self.credit(outgoing);
        }
    }

    /// The payload whose turn it is. One that has expired goes to `returned` instead.
    pub fn pick(&mut self, now: Nanos, returned: &mut Vec<Arrival>) -> Option<Outgoing> {
        self.now = now;
        let flow = self.scheduler.pick(now)?;
        let outgoing = self.ready[flow].pop_front().expect("one arrival for each payload");
        self.ready_count -= 1;
        let (header, in_time) = (&outgoing.header, outgoing.deadline > now);
        if in_time {
            let (messages, bytes) = &mut self.sent[flow];
            (*messages, *bytes) = (*messages + 1, *bytes + u64::from(header.len));
            self.scheduler.charge(flow, outgoing.job().size, now);
        } else {
            returned.push(outgoing.returned());
            self.add_credits(header.destination.tenant, class_of(header.kind), 1);
        }
        self.scheduler.finish(flow, now);
        in_time.then_some(outgoing)
    }

    /// Gives up on the payloads that are still without credit at their deadline. Their callers keep
    /// time themselves.
    pub fn expire(&mut self, now: Nanos, returned: &mut Vec<Arrival>) {
        if self.has_waiting() {
            let before = returned.len();
            for lane in self.lanes.iter_mut().flatten() {
                let late = lane.waiting.iter().filter(|outgoing| outgoing.deadline <= now);
                returned.extend(late.map(Outgoing::returned));
                lane.waiting.retain(|outgoing| outgoing.deadline > now);
            }
            self.waiting -= returned.len() - before;
        }
    }

    pub fn set_floor(&mut self, tenant: TenantId, floor: u32) {
        self.lanes[usize::from(tenant)].iter_mut().for_each(|lane| lane.floor = floor);
    }

    /// Gives back what has been lent to lanes that have sent nothing since the last time.
    pub fn return_surplus(&mut self) {
        if !std::mem::take(&mut self.may_have_surplus) {
            return;
        }
        for (tenant, lanes) in (0..).zip(&mut self.lanes).filter(|it| it.1[0].floor > 0) {
            let [replies, requests] = lanes.each_mut().map(|lane| {
                let is_idle = !std::mem::take(&mut lane.was_active);
                let surplus = if is_idle { lane.credits.saturating_sub(lane.floor) } else { 0 };
                lane.credits -= surplus;
                self.may_have_surplus |= lane.credits > lane.floor;
                surplus as u16
            });
            if replies + requests > 0 {
                let grant = Grant { tenant, requests, replies };
                self.urgent.push_back(Header { grant, ..Header::between_peers(Kind::Surplus) });
            }
        }
    }

    /// Adds what this link has sent for a tenant.
    pub fn measure_sender(
        &self,
        tenant: TenantId,
        at_port: usize,
        labels: [(&str, &str); 2],
        page: &mut Page,
    ) {
        let ([name, peer], (messages, bytes)) = (labels, self.sent[usize::from(tenant)]);
        page.add(Metric::SentMessages, &labels, messages);
        page.add(Metric::SentBytes, &labels, bytes);
        let queued = at_port + self.ready[usize::from(tenant)].len();
        page.add(Metric::Queued, &[name, peer, ("awaiting", "turn")], queued);
    }

    /// Adds how much more a tenant's pool on the peer can take, and what waits for it.
    pub fn measure_receiver(&self, tenant: TenantId, labels: [(&str, &str); 2], page: &mut Page) {
        let ([name, peer], lanes) = (labels, &self.lanes[usize::from(tenant)]);
        for (class, word) in [(Class::Request, "request"), (Class::Reply, "reply")] {
            // Or a lane that nothing can use would look like a receiver that is behind.
            if let Lane { credits, is_in_use: true, .. } = lanes[class as usize] {
                page.add(Metric::Credits, &[name, peer, ("class", word)], credits);
            }
        }
        let queued: usize = lanes.iter().map(|lane| lane.waiting.len()).sum();
        page.add(Metric::Queued, &[name, peer, ("awaiting", "credit")], queued);
    }

    /// Gives up on everything, credits included.
    pub fn clear(&mut self, returned: &mut Vec<Arrival>) {
        self.expire(Nanos::MAX, returned);
        while let Some(flow) = self.scheduler.pick(self.now) {
            returned.extend(self.ready[flow].pop_front().as_ref().map(Outgoing::returned));
            self.scheduler.finish(flow, self.now);
        }
        returned
            .extend(self.for_port.iter_mut().flat_map(|it| it.drain(..)).map(|it| it.returned()));
        self.ready_count = 0;
        self.urgent.clear();
        self.lanes.iter_mut().flatten().for_each(|lane| lane.credits = 0);
    }
}
