//! The engine's part in scaling: it holds requests until a replica can take them, says how many
//! replicas there should be, and drains those that are too many.
//!
//! Only the engine gives requests to an elastic function. So once it has stopped giving them to a
//! replica, and that has answered them all, ending the replica can lose none.

use std::collections::VecDeque;

use offpath_control::Ticket;
use offpath_control::elastic::{NO_REPLICA, Notice, ReplicaId, SERIAL_BITS, STANDBY};
use offpath_manifest::{FunctionPlan, Plan};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos, SECOND};
use offpath_wire::{Address, Descriptor, Error, FunctionId, Kind, NodeId, Status, Ttl};

use crate::Engine;
use crate::demand::Demand;
use crate::instances::{Caller, Instances};

/// How often to look at held requests and draining replicas.
const TICK: Nanos = 10 * MILLISECOND;
/// How long a replica that has answered every request gets to finish its messages and own calls.
const LAST_WORK: Nanos = 60 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Serving,
    /// It gets no more requests, but has some open.
    Draining,
    /// Its instances have been sent a `Retire` with this id.
    Asked {
        id: u32,
        give_up: Nanos,
    },
    /// The supervisor has been told, so there is no way back.
    Drained,
}

struct Replica {
    id: ReplicaId,
    /// Each instance's place, and the id of the last `Retire` that it has sent back.
    instances: Vec<(usize, u32)>,
    state: State,
    /// Whether its program has asked for a request.
    has_started: bool,
}

impl Replica {
    /// Which rollout of its function's code it is from.
    fn version(&self) -> u32 {
        self.id >> SERIAL_BITS
    }

    fn open_requests(&self, instances: &Instances) -> usize {
        self.instances.iter().map(|(place, _)| instances.open_at(*place)).sum()
    }

    fn is_leaving(&self) -> bool {
        matches!(self.state, State::Draining | State::Asked { .. })
    }

    fn set_state(&mut self, state: State, instances: &mut Instances) {
        self.state = state;
        self.instances.iter().for_each(|it| instances.set_routed(it.0, state == State::Serving));
    }
}

struct Held {
    to: Address,
    caller: Caller,
    descriptor: Descriptor,
}

struct ReplicaSet {
    demand: Demand,
    /// What the agent last heard of `demand.wanted`.
    told: u32,
    replicas: Vec<Replica>,
    held: VecDeque<Held>,
    last_ask: u32,
    /// That of the replica which started last. The others make way for its kind.
    version: u32,
}

impl ReplicaSet {
    fn serving(&self) -> usize {
        self.replicas.iter().filter(|it| it.state == State::Serving).count()
    }

    /// Takes leaving replicas back, or starts to drain the least busy, until enough serve.
    fn balance(&mut self, instances: &mut Instances) {
        let (wanted, version) = (self.demand.wanted as usize, self.version);
        // New code displaces none of the old until it has shown that it starts.
        let counts = |it: &Replica| {
            it.state == State::Serving && (it.has_started || it.version() == version)
        };
        let serving = self.replicas.iter().filter(|it| counts(it)).count();
        let leaving =
            self.replicas.iter_mut().filter(|it| it.is_leaving() && it.version() == version);
        for replica in leaving.take(wanted.saturating_sub(serving)) {
            replica.set_state(State::Serving, instances);
        }
        for _ in wanted..serving {
            let may_go = |it: &&mut Replica| counts(it) && it.id != NO_REPLICA;
            // Of equals the newest goes, since the oldest has the warmest caches.
            let candidates = self.replicas.iter_mut().rev().filter(may_go);
            let worth = |it: &&mut Replica| (it.version() == version, it.open_requests(instances));
            if let Some(replica) = candidates.min_by_key(worth) {
                replica.set_state(State::Draining, instances);
            }
        }
    }

    /// Moves each leaving replica on as far as it can go.
    fn drain(&mut self, instances: &mut Instances, now: Nanos, mut tell: impl FnMut(Notice)) {
        for replica in &mut self.replicas {
            match replica.state {
                State::Draining if replica.open_requests(instances) == 0 => {
                    self.last_ask = self.last_ask.wrapping_add(1).max(1);
                    let id = self.last_ask;
                    for (place, _) in &replica.instances {
                        let instance = instances.get(*place).expect("it is attached");
                        instance.channel.send(Descriptor { id, ..Descriptor::new(Kind::Retire) });
                    }
                    replica.state = State::Asked { id, give_up: now + LAST_WORK };
                }
                State::Asked { id, give_up }
                    if now >= give_up || replica.instances.iter().all(|it| it.1 == id) =>
                {
                    replica.state = State::Drained;
                    tell(Notice::Drained(replica.id));
                }
                _ => {}
            }
        }
    }
}

pub(crate) struct ReplicaSets {
    /// By function. Only this node's elastic ones have one.
    all: Vec<Option<Box<ReplicaSet>>>,
    /// The functions that have held requests.
    holding: Vec<FunctionId>,
    pub review_at: Nanos,
}

impl ReplicaSets {
    pub fn new(plan: &Plan, node: NodeId) -> Self {
        let replica_set = |function: &FunctionPlan| {
            (function.nodes == [node] && function.spec.is_elastic()).then(|| {
                let demand = Demand::new(function.spec.scaling());
                let (replicas, held) = Default::default();
                Box::new(ReplicaSet {
                    told: demand.wanted,
                    demand,
                    replicas,
                    held,
                    last_ask: 0,
                    version: 0,
                })
            })
        };
        let all = plan.functions.iter().map(replica_set).collect();
        Self { all, holding: Vec::new(), review_at: NEVER }
    }

    #[inline]
    pub fn has(&self, function: FunctionId) -> bool {
        matches!(self.all.get(usize::from(function)), Some(Some(_)))
    }

    fn get(&mut self, function: FunctionId) -> Option<&mut ReplicaSet> {
        self.all.get_mut(usize::from(function))?.as_deref_mut()
    }

    pub fn held(&self, function: FunctionId) -> Option<usize> {
        Some(self.all[usize::from(function)].as_ref()?.held.len())
    }
}

impl Engine {
    /// Takes a request for an elastic function. The end of this pass delivers it if it can.
    pub(crate) fn hold(&mut self, to: Address, caller: Caller, descriptor: Descriptor) -> Status {
        let replica_set = self.replica_sets.get(to.function).ok_or(Error::Unavailable)?;
        if replica_set.demand.scaling.most() == 0 {
            return Err(Error::Unavailable);
        }
        // Each holds a buffer, and one function must not take its tenant's whole pool.
        if replica_set.held.len() >= self.plan.tenant(to.tenant).layout.buffers as usize / 2 {
            return Err(Error::Overloaded);
        }
        replica_set.held.push_back(Held { to, caller, descriptor });
        if !self.replica_sets.holding.contains(&to.function) {
            self.replica_sets.holding.push(to.function);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn serve_replica_sets(&mut self) {
        if !self.replica_sets.holding.is_empty() {
            let mut holding = std::mem::take(&mut self.replica_sets.holding);
            holding.retain(|function| self.scale(*function));
            self.replica_sets.holding = holding;
        }
        if self.now >= self.replica_sets.review_at {
            self.review();
        }
    }

    #[cold]
    fn review(&mut self) {
        self.replica_sets.review_at = NEVER;
        for function in 0..self.replica_sets.all.len() as FunctionId {
            let Some(replica_set) = self.replica_sets.get(function) else { continue };
            let (late, in_time): (VecDeque<_>, _) =
                replica_set.held.drain(..).partition(|held| held.caller.deadline <= self.now);
            replica_set.held = in_time;
            for Held { to, caller, descriptor } in late {
                self.refuse(to, caller, descriptor, Error::Deadline);
            }
            self.scale(function);
        }
    }

    /// Fits a function's replicas to its load, and gives them what they can take. Returns whether
    /// requests are still held.
    fn scale(&mut self, function: FunctionId) -> bool {
        let Self { replica_sets, instances, tracker, now, .. } = self;
        let replica_set = replica_sets.get(function).expect("it is elastic");
        let open: usize = replica_set.replicas.iter().map(|it| it.open_requests(instances)).sum();
        replica_set.demand.note_load(open + replica_set.held.len(), *now);
        let Demand { wanted, scaling, period, .. } = replica_set.demand;
        if std::mem::replace(&mut replica_set.told, wanted) != wanted {
            tracker.tell(Notice::Wanted(wanted).encode(function));
        }
        replica_set.balance(instances);
        replica_set.drain(instances, *now, |notice| tracker.tell(notice.encode(function)));
        // While more replicas are on their way, the first must not be given all that has queued.
        let limit = if replica_set.serving() < wanted as usize {
            scaling.target as usize
        } else {
            usize::MAX
        };
        self.release(function, limit);

        let replica_set = self.replica_sets.get(function).expect("it is elastic");
        let is_holding = !replica_set.held.is_empty();
        let is_busy = is_holding || replica_set.replicas.iter().any(Replica::is_leaving);
        if is_busy || wanted > scaling.min {
            let next = self.now + if is_busy { TICK } else { period };
            self.replica_sets.review_at = self.replica_sets.review_at.min(next);
        }
        is_holding
    }

    /// Delivers held requests, oldest first, to instances that have fewer than `limit` open.
    fn release(&mut self, function: FunctionId, limit: usize) {
        while self.instances.has_room(function, limit)
            && let Some(held) = self.replica_sets.get(function).and_then(|it| it.held.pop_front())
        {
            let Held { to, caller, descriptor } = held;
            let delivered = match caller.deadline.saturating_sub(self.now) {
                0 => Err(Error::Deadline),
                left => {
                    let descriptor = Descriptor { ttl: Ttl::from_nanos(left), ..descriptor };
                    self.deliver_request(to, caller, descriptor)
                }
            };
            if let Err(error) = delivered {
                self.refuse(to, caller, descriptor, error);
            }
        }
    }

    /// Starts to give a new instance requests, unless it is on standby or its replica is leaving.
    pub(crate) fn welcome(&mut self, place: usize, ticket: &Ticket) {
        if !self.replica_sets.has(ticket.function) {
            self.instances.set_routed(place, true);
        } else if ticket.replica != STANDBY {
            self.now = clock::now();
            self.join(place, ticket.function, ticket.replica);
        }
    }

    /// Counts the instance at `place` as part of a replica. Returns false if that cannot be.
    pub(crate) fn join(&mut self, place: usize, function: FunctionId, id: ReplicaId) -> bool {
        let Some(replica_set) = self.replica_sets.get(function) else { return false };
        if replica_set.replicas.iter().flat_map(|it| &it.instances).any(|it| it.0 == place) {
            return false;
        }
        match replica_set.replicas.iter_mut().find(|it| it.id == id) {
            Some(replica) => {
                replica.instances.push((place, 0));
                // The newcomer has not been asked.
                let state = if replica.is_leaving() { State::Draining } else { replica.state };
                replica.set_state(state, &mut self.instances);
            }
            None => {
                let instances = vec![(place, 0)];
                replica_set.replicas.push(Replica {
                    id,
                    instances,
                    state: State::Serving,
                    has_started: false,
                });
                self.instances.set_routed(place, true);
                // Only new code is passed over until it has started.
                if let Some(instance) = self.instances.get(place) {
                    instance.liveness.is_serving |= id >> SERIAL_BITS == replica_set.version;
                }
                // An engine that has just restarted knows of the past load only through this.
                let is_alike =
                    |it: &&Replica| it.state == State::Serving && it.version() == id >> SERIAL_BITS;
                replica_set
                    .demand
                    .need(replica_set.replicas.iter().filter(is_alike).count(), self.now);
                self.tracker.tell(Notice::Joined(id).encode(function));
            }
        }
        self.replica_sets.review_at = 0;
        true
    }

    pub(crate) fn hear_serving(&mut self, place: usize) {
        let Some(instance) = self.instances.get(place) else { return };
        instance.liveness.is_serving = true;
        let Some(replica_set) = self.replica_sets.get(instance.address.function) else { return };
        let mut replicas = replica_set.replicas.iter_mut();
        if let Some(replica) = replicas.find(|it| it.instances.iter().any(|it| it.0 == place)) {
            (replica.has_started, replica_set.version) = (true, replica.version());
            self.replica_sets.review_at = 0;
        }
    }

    /// Takes an instance's word that it is idle. Returns false if it cannot have been asked.
    pub(crate) fn hear_retire(&mut self, place: usize, function: FunctionId, id: u32) -> bool {
        let Some(replica_set) = self.replica_sets.get(function) else { return false };
        let mut instances = replica_set.replicas.iter_mut().flat_map(|it| &mut it.instances);
        let Some((_, answered)) = instances.find(|it| it.0 == place) else { return false };
        *answered = id;
        true
    }

    pub(crate) fn leave(&mut self, place: usize, function: FunctionId) {
        let Some(replica_set) = self.replica_sets.get(function) else { return };
        replica_set.replicas.retain_mut(|replica| {
            replica.instances.retain(|it| it.0 != place);
            if replica.instances.is_empty() {
                self.tracker.tell(Notice::Left(replica.id).encode(function));
            }
            !replica.instances.is_empty()
        });
        self.replica_sets.review_at = 0;
    }

    /// Says all that a new agent's predecessor may not have passed on.
    pub(crate) fn repeat_notices(&mut self) {
        for function in 0..self.replica_sets.all.len() as FunctionId {
            let Some(replica_set) = self.replica_sets.get(function) else { continue };
            let replicas = replica_set.replicas.iter().map(|replica| match replica.state {
                State::Drained => Notice::Drained(replica.id),
                _ => Notice::Joined(replica.id),
            });
            for notice in replicas.chain([Notice::Wanted(replica_set.told)]) {
                self.tracker.tell(notice.encode(function));
            }
        }
    }
}
