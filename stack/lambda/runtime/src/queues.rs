//! A bounded queue for each tenant, and whose turn it is.

use std::collections::VecDeque;

use offpath_os::clock::{MILLISECOND, Nanos};
use offpath_sched::{Scheduler, UnitPolicy};

use crate::Set;
use crate::cooldowns::Cooldowns;
use crate::job::{Job, Origin};
use crate::shares::{PARTS, Shares};

/// The requests that a tenant may have waiting, for their turn or for a service.
pub const MAX_OPEN: usize = 1024;
/// Their bytes.
pub const MAX_OPEN_BYTES: usize = 64 << 20;

/// Holds a frame. Buffers of this size are used again.
const BUFFER: usize = 2048;
/// WLBVT ranks a tenant by its whole past. Among many cores its cap limits the harm, but on one a
/// tenant that has long been alone would be shut out for as long. So it forgets at this interval,
const WLBVT_MEMORY: Nanos = 100 * MILLISECOND;
/// or after this many times the longest turn, since forgetting forgives up to one turn.
const WLBVT_TURNS: Nanos = 32;

pub(crate) struct Tenant {
    pub name: String,
    weight: u32,
    /// What `weight` is multiplied by on this core, and the time since that was last set.
    parts: u32,
    used: Nanos,
    waiting: VecDeque<Job>,
    pub open: usize,
    bytes: usize,
    /// Whether the current set gives it a lambda.
    pub is_present: bool,
}

impl Tenant {
    fn local_weight(&self) -> u32 {
        self.weight.saturating_mul(self.parts)
    }
}

pub(crate) struct Queues {
    /// With several cores.
    shares: Option<Shares>,
    /// A tenant keeps its place across swaps.
    pub tenants: Vec<Tenant>,
    policy: UnitPolicy,
    scheduler: Box<dyn Scheduler>,
    cooldowns: Cooldowns,
    /// The tenant of each turn that the scheduler gave, and that a rest has put off.
    put_off: Vec<usize>,
    waiting: usize,
    /// When the scheduler was built, and the longest turn since.
    renewed: Nanos,
    longest: Nanos,
    spare: Vec<Vec<u8>>,
}

impl Default for Queues {
    fn default() -> Self {
        let policy = UnitPolicy::Dwrr;
        let scheduler = policy.build(&[], 1);
        let (tenants, cooldowns, put_off, waiting, renewed, longest, spare) = Default::default();
        Self {
            shares: None,
            tenants,
            policy,
            scheduler,
            cooldowns,
            put_off,
            waiting,
            renewed,
            longest,
            spare,
        }
    }
}

impl Queues {
    pub fn find(&self, name: &str) -> Option<usize> {
        self.tenants.iter().position(|tenant| tenant.name == name)
    }

    pub fn arrange(&mut self, set: &Set, now: Nanos) {
        self.tenants.iter_mut().for_each(|tenant| tenant.is_present = false);
        for name in set.members.iter().map(|member| &member.tenant) {
            let index = self.find(name).unwrap_or_else(|| {
                let (name, waiting) = (name.clone(), VecDeque::new());
                let parts = if self.shares.is_some() { PARTS } else { 1 };
                let tenant = Tenant {
                    name,
                    weight: 1,
                    parts,
                    used: 0,
                    waiting,
                    open: 0,
                    bytes: 0,
                    is_present: true,
                };
                self.tenants.push(tenant);
                self.tenants.len() - 1
            });
            self.tenants[index].is_present = true;
            self.tenants[index].weight = set.weights.get(name).copied().unwrap_or(1);
        }
        self.policy = set.policy;
        self.renew(now);
    }

    /// Starts the scheduler afresh, with what is waiting.
    fn renew(&mut self, now: Nanos) {
        let weights = Vec::from_iter(self.tenants.iter().map(Tenant::local_weight));
        self.scheduler = self.policy.build(&weights, 1);
        (self.renewed, self.longest) = (now, 0);
        self.cooldowns.resize(weights.len());
        self.put_off.clear();
        for (flow, tenant) in self.tenants.iter().enumerate() {
            tenant.waiting.iter().for_each(|_| self.scheduler.arrive(flow, now));
        }
    }

    pub fn set_weight(&mut self, name: &str, weight: u32) {
        if let Some(flow) = self.find(name) {
            self.tenants[flow].weight = weight;
            self.scheduler.set_weight(flow, self.tenants[flow].local_weight());
        }
    }

    pub fn share_with(&mut self, shares: Shares) {
        self.shares = Some(shares);
    }

    #[cold]
    fn rebalance(&mut self, now: Nanos) {
        let used = Vec::from_iter(self.tenants.iter().map(|it| (&*it.name, it.used)));
        let parts = self.shares.as_mut().and_then(|it| it.divide(&used, now));
        for (flow, (tenant, parts)) in
            self.tenants.iter_mut().zip(parts.unwrap_or_default()).enumerate()
        {
            (tenant.parts, tenant.used) = (parts, 0);
            self.scheduler.set_weight(flow, tenant.local_weight());
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    #[inline]
    pub fn has_room(&self, tenant: usize, bytes: usize) -> bool {
        let tenant = &self.tenants[tenant];
        tenant.open < MAX_OPEN && tenant.bytes + bytes <= MAX_OPEN_BYTES
    }

    /// Whether this call to the lambda in `slot` is waiting for its turn.
    pub fn holds(&self, tenant: usize, slot: usize, call: u64) -> bool {
        self.tenants[tenant].waiting.iter().any(|job| {
            job.slot == slot && matches!(&job.origin, Origin::Call(_, it) if it.call() == call)
        })
    }

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        if bytes.len() > BUFFER {
            return bytes.into();
        }
        let mut buffer = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(BUFFER));
        buffer.extend_from_slice(bytes);
        buffer
    }

    #[inline]
    pub fn open(&mut self, job: Job, now: Nanos) {
        let tenant = &mut self.tenants[job.tenant];
        tenant.open += 1;
        tenant.bytes += job.bytes.len();
        self.push(job, now);
    }

    /// Gives an open request a further turn.
    #[inline]
    pub fn push(&mut self, job: Job, now: Nanos) {
        self.scheduler.arrive(job.tenant, now);
        self.waiting += 1;
        self.tenants[job.tenant].waiting.push_back(job);
    }

    #[inline]
    fn must_rest(&self, tenant: usize, now: Nanos) -> bool {
        self.cooldowns.holds(tenant, now, |other| !self.tenants[other].waiting.is_empty())
    }

    /// Gives the scheduler back the turns of the tenants whose rest is over.
    #[cold]
    fn end_cooldowns(&mut self, now: Nanos) {
        let mut put_off = std::mem::take(&mut self.put_off);
        put_off.retain(|tenant| {
            let must_rest = self.must_rest(*tenant, now);
            if !must_rest {
                self.scheduler.arrive(*tenant, now);
            }
            must_rest
        });
        self.put_off = put_off;
    }

    /// Even with requests waiting there may be none for a moment, while their tenants rest.
    #[inline]
    pub fn pick(&mut self, now: Nanos) -> Option<Job> {
        if !self.put_off.is_empty() {
            self.end_cooldowns(now);
        }
        loop {
            let flow = self.scheduler.pick(now)?;
            if !self.must_rest(flow, now) {
                self.waiting -= 1;
                return self.tenants[flow].waiting.pop_front();
            }
            self.scheduler.finish(flow, now);
            self.put_off.push(flow);
        }
    }

    /// The slot of the tenant's request that has `ahead` others before it.
    #[inline]
    pub fn peek(&self, tenant: usize, ahead: usize) -> Option<usize> {
        Some(self.tenants[tenant].waiting.get(ahead)?.slot)
    }

    /// Ends the turn that [`pick`](Self::pick) began.
    #[inline]
    pub fn charge(&mut self, tenant: usize, nanos: Nanos, now: Nanos) {
        self.scheduler.charge(tenant, nanos, now);
        self.scheduler.finish(tenant, now);
        if matches!(self.policy, UnitPolicy::Dwrr | UnitPolicy::Wlbvt) {
            self.cooldowns.end_turn(tenant, nanos, now, |other| self.tenants[other].local_weight());
            self.tenants[tenant].used += nanos;
            if self.shares.as_ref().is_some_and(|it| it.is_due(now)) {
                self.rebalance(now);
            }
        }
        if self.policy == UnitPolicy::Wlbvt {
            self.longest = self.longest.max(nanos);
            if now - self.renewed >= WLBVT_MEMORY.max(WLBVT_TURNS * self.longest) {
                self.renew(now);
            }
        }
    }

    /// Returns its buffer, unless that is one of the small ones that are kept here.
    #[inline]
    pub fn close(&mut self, job: Job) -> Option<Vec<u8>> {
        let (tenant, mut bytes) = (&mut self.tenants[job.tenant], job.bytes);
        tenant.open -= 1;
        tenant.bytes -= bytes.len();
        if bytes.capacity() == BUFFER && self.spare.len() < 4 * MAX_OPEN {
            bytes.clear();
            self.spare.push(bytes);
            return None;
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use offpath_os::clock::SECOND;

    use super::*;

    /// Tenants that never run out of requests, on a made-up clock.
    struct Core {
        queues: Queues,
        now: Nanos,
    }

    impl Core {
        fn new(policy: UnitPolicy, weights: [u32; 2]) -> Self {
            let tenant = |at: usize| {
                let (name, (used, waiting, open, bytes)) = (at.to_string(), Default::default());
                Tenant {
                    name,
                    weight: weights[at],
                    parts: 1,
                    used,
                    waiting,
                    open,
                    bytes,
                    is_present: true,
                }
            };
            let mut queues =
                Queues { policy, tenants: [0, 1].map(tenant).into(), ..Queues::default() };
            queues.renew(0);
            Self { queues, now: 0 }
        }

        fn join(&mut self, tenant: usize) {
            for _ in 0..2 {
                let job = Job::new(0, tenant, Origin::Answered, false, Vec::new());
                self.queues.open(job, self.now);
            }
        }

        /// The first tenant's share of the next `span`.
        fn share(&mut self, costs: [Nanos; 2], span: Nanos) -> f64 {
            let (began, mut held) = (self.now, [0; 2]);
            while self.now < began + span {
                let job = self.queues.pick(self.now).unwrap();
                let cost = costs[job.tenant];
                self.now += cost;
                held[job.tenant] += cost;
                self.queues.charge(job.tenant, cost, self.now);
                self.queues.push(job, self.now);
            }
            held[0] as f64 / (self.now - began) as f64
        }
    }

    const FAIR: [UnitPolicy; 2] = [UnitPolicy::Dwrr, UnitPolicy::Wlbvt];

    #[test]
    fn time_goes_by_weight_whatever_a_request_costs() {
        let cases = [
            ([200_000, 100_000], 1),
            ([1_500_000, 750_000], 2),
            ([2_000_000, 5_000_000], 5),
            ([50 * MILLISECOND, 100_000], 10),
        ];
        for (policy, (costs, seconds)) in FAIR.iter().flat_map(|it| cases.map(|case| (*it, case))) {
            for (weights, fair) in [([1, 1], 0.5), ([3, 1], 0.75)] {
                let mut core = Core::new(policy, weights);
                (0..2).for_each(|tenant| core.join(tenant));
                let share = core.share(costs, seconds * SECOND);
                assert!((share - fair).abs() < 0.02, "{policy:?} {costs:?} {weights:?}: {share}");
            }
        }
    }

    #[test]
    fn shares_hold_across_cores_wherever_the_flows_land() {
        // For each core, the tenants that have a flow there.
        let cases: [(&[&[usize]], _, _); 4] = [
            (&[&[0, 1], &[0, 1]], [3, 1], 0.75),
            (&[&[0, 1], &[1]], [1, 1], 0.5),
            (&[&[0, 1], &[1]], [1, 3], 0.25),
            (&[&[0, 1], &[0, 1], &[1], &[1]], [1, 2], 1.0 / 3.0),
        ];
        for (policy, (flows, weights, fair)) in
            FAIR.iter().flat_map(|it| cases.map(|case| (*it, case)))
        {
            let mut cores = Vec::new();
            for (tenants, shares) in flows.iter().zip(Shares::among(flows.len())) {
                let mut core = Core::new(policy, weights);
                core.queues.share_with(shares);
                tenants.iter().for_each(|it| core.join(*it));
                cores.push(core);
            }
            let mut step =
                || cores.iter_mut().map(|it| it.share([100_000, 50_000], 2 * MILLISECOND)).sum();
            let rounds: Vec<f64> = (0..1500).map(|_| step()).collect();
            let share = rounds[500..].iter().sum::<f64>() / (1000 * flows.len()) as f64;
            assert!((share / fair - 1.0).abs() < 0.05, "{policy:?} {flows:?} {weights:?}: {share}");
        }
    }

    /// The share of a second that a looping tenant gets beside one whose client has one request
    /// open at a time, and takes `pause` to send the next.
    fn looping_share(policy: UnitPolicy, weights: [u32; 2], pause: Nanos) -> f64 {
        let (mut core, mut held, mut next) = (Core::new(policy, weights), 0, 0);
        core.join(0);
        while core.now < SECOND {
            if core.now >= next {
                let job = Job::new(0, 1, Origin::Answered, false, Vec::new());
                core.queues.open(job, core.now);
                next = Nanos::MAX;
            }
            let Some(job) = core.queues.pick(core.now) else {
                core.now += 1000;
                continue;
            };
            let cost = [8 * MILLISECOND, 2000][job.tenant];
            core.now += cost;
            core.queues.charge(job.tenant, cost, core.now);
            if job.tenant == 0 {
                held += cost;
                core.queues.push(job, core.now);
            } else {
                next = core.now + pause;
                core.queues.close(job);
            }
        }
        held as f64 / core.now as f64
    }

    #[test]
    fn a_looping_tenant_leaves_its_share_to_one_that_has_one_request_open_at_a_time() {
        for policy in FAIR {
            for (weights, fair) in [([1, 1], 0.5), ([1, 3], 0.25)] {
                let share = looping_share(policy, weights, 60_000);
                assert!((share - fair).abs() < 0.03, "{policy:?} {weights:?}: {share}");
            }
            let share = looping_share(policy, [1, 1], 100 * MILLISECOND);
            assert!(share > 0.98, "{policy:?} kept the core idle for a rare caller: {share}");
        }
    }

    #[test]
    fn having_been_alone_is_not_held_against_a_tenant() {
        for policy in FAIR {
            let mut core = Core::new(policy, [1, 1]);
            core.join(0);
            core.share([MILLISECOND; 2], 60 * SECOND);
            core.join(1);
            let share = core.share([MILLISECOND; 2], SECOND);
            assert!((share - 0.5).abs() < 0.05, "{policy:?}: {share}");
        }
    }
}
