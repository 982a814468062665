//! The functions that are attached to this engine.

use std::collections::VecDeque;
use std::io;

use offpath_channel::handshake::{offer_channel, offer_comch};
use offpath_channel::{Channel, ChannelKind, ReadySet, comch};
use offpath_control::Ticket;
use offpath_manifest::{MAX_INSTANCES, Plan};
use offpath_os::clock::{NEVER, Nanos};
use offpath_os::poll::{Poller, Token};
use offpath_os::socket::Connection;
use offpath_wire::{
    Address, CallId, Calls, FunctionId, InstanceId, Liveness, NodeId, Pin, Replicas, TenantId,
    node_of, pin_of, slot_of,
};
use slab::Slab;

/// Where the answer to a request must go. A function sees only the id under which this is filed,
/// so it can answer nobody who has not called it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub node: NodeId,
    pub address: Address,
    pub id: CallId,
    pub deadline: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outbound {
    pub id: CallId,
    pub node: NodeId,
    /// Whose load on that node it counts as. No function has the id of a piece's.
    pub function: FunctionId,
}

pub(crate) struct Instance {
    pub channel: Box<dyn Channel>,
    pub address: Address,
    /// Its name in the pool's ownership words.
    pub id: InstanceId,
    pub inbound: Calls<Caller>,
    pub liveness: Liveness,
    /// Its own open calls, by slot.
    pub outbound: Vec<Option<Outbound>>,
}

impl Instance {
    /// When a request expires, or the agent is to hear of a silence.
    pub fn next_chore(&self) -> Nanos {
        self.inbound.next_expiry().min(self.liveness.report_at())
    }

    /// Returns the call that had the slot, if that was given up on.
    pub fn expect_answer(&mut self, call: Outbound) -> Option<Outbound> {
        if self.outbound.len() <= slot_of(call.id) {
            self.outbound.resize(slot_of(call.id) + 1, None);
        }
        self.outbound[slot_of(call.id)].replace(call)
    }

    /// The call, if its answer was still expected.
    pub fn accept_answer(&mut self, id: CallId, from: NodeId) -> Option<Outbound> {
        self.outbound.get_mut(slot_of(id))?.take_if(|it| (it.id, it.node) == (id, from))
    }
}

pub(crate) struct Instances {
    table: Slab<Instance>,
    pub ready: ReadySet,
    /// The places of each function's instances that are given requests.
    by_function: Vec<Replicas>,
    /// By tenant, the latest instances to leave and why. Their tickets are spent.
    departed: Vec<VecDeque<(InstanceId, String)>>,
    /// Starts at random, so that a reply meant for an earlier engine's instance matches none.
    next_epoch: u32,
}

impl Instances {
    pub fn new(plan: &Plan) -> Self {
        Self {
            table: Slab::new(),
            ready: ReadySet::default(),
            by_function: vec![Replicas::default(); plan.functions.len()],
            departed: vec![VecDeque::new(); plan.tenants.len()],
            next_epoch: u32::from_ne_bytes(offpath_os::random()),
        }
    }

    /// For one that is to be used.
    #[inline]
    pub fn get(&mut self, place: usize) -> Option<&mut Instance> {
        self.table.get_mut(place).inspect(|_| self.ready.touch(place))
    }

    /// For one that is only looked at.
    #[inline]
    pub fn peek(&mut self, place: usize) -> Option<&mut Instance> {
        self.table.get_mut(place)
    }

    /// Wakes them all.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.table.iter_mut().inspect(|it| self.ready.touch(it.0)).map(|it| it.1)
    }

    #[inline]
    pub fn each_awake(&mut self, mut act: impl FnMut(&mut Instance)) {
        self.ready.awake().iter().for_each(|place| act(&mut self.table[*place]));
    }

    #[inline]
    pub fn park_idle(&mut self, now: Nanos) {
        self.ready.review(now, |place| {
            self.table[place].next_chore() == NEVER && self.table[place].channel.park()
        });
    }

    pub fn functions(&self) -> Vec<FunctionId> {
        self.table.iter().map(|(_, instance)| instance.address.function).collect()
    }

    /// The requests that await an answer from any instance of `function`.
    pub fn open_requests(&self, function: FunctionId) -> usize {
        let own = self.table.iter().filter(|(_, it)| it.address.function == function);
        own.map(|(_, instance)| instance.inbound.len()).sum()
    }

    pub fn open_at(&self, place: usize) -> usize {
        self.table[place].inbound.len()
    }

    /// Whether `function` can be given a request without any instance having more than `limit`.
    pub fn has_room(&self, function: FunctionId, limit: usize) -> bool {
        self.by_function[usize::from(function)]
            .places()
            .iter()
            .any(|place| self.open_at(*place) < limit)
    }

    /// Starts or stops giving requests to the instance at `place`.
    pub fn set_routed(&mut self, place: usize, is_routed: bool) {
        let function = usize::from(self.table[place].address.function);
        if let Some(replicas) = self.by_function.get_mut(function) {
            replicas.set(place, is_routed);
        }
    }

    fn of_tenant(&self, tenant: TenantId) -> impl Iterator<Item = (usize, &Instance)> {
        self.table.iter().filter(move |(_, instance)| instance.address.tenant == tenant)
    }

    pub fn find(&self, tenant: TenantId, id: InstanceId) -> Option<usize> {
        self.of_tenant(tenant).find(|(_, instance)| instance.id == id).map(|(place, _)| place)
    }

    /// The very instance that `address` names, if it is still here.
    pub fn at(&mut self, address: Address) -> Option<&mut Instance> {
        self.get(address.instance as usize).filter(|instance| instance.address == address)
    }

    /// The one that has a long body's other pieces, even if it gets no new requests.
    #[cold]
    pub fn pinned(&mut self, function: FunctionId, pin: Pin) -> Option<&mut Instance> {
        let is_it =
            |it: &Instance| it.address.function == function && pin_of(node_of(pin), it.id) == pin;
        self.get(self.table.iter().find(|it| is_it(it.1))?.0)
    }

    #[inline]
    pub fn choose(&mut self, function: FunctionId, now: Nanos) -> Option<&mut Instance> {
        let replicas = self.by_function.get_mut(usize::from(function))?;
        let place = replicas.choose(now, |place| &self.table[place].liveness)?;
        self.get(place)
    }

    pub fn is_serving(&self, function: FunctionId) -> bool {
        let places = self.by_function.get(usize::from(function)).map_or(&[][..], Replicas::places);
        places.iter().any(|place| self.table[*place].liveness.is_serving)
    }

    /// Gives the holder of a good ticket its channel, and returns its place.
    pub fn attach(
        &mut self,
        connection: &Connection,
        Ticket { tenant, function, instance: id, .. }: Ticket,
        kind: ChannelKind,
        comch: Option<&comch::Server>,
        poller: &Poller,
    ) -> io::Result<usize> {
        if let Some((_, why)) = self.departed[usize::from(tenant)].iter().find(|it| it.0 == id) {
            return Err(io::Error::other(format!("the engine dropped this instance: {why}")));
        }
        if self.find(tenant, id).is_some() {
            return Err(io::Error::other("this instance is already attached"));
        }
        if self.of_tenant(tenant).count() >= MAX_INSTANCES {
            return Err(io::Error::other(format!("the tenant has {MAX_INSTANCES} instances here")));
        }
        let place = self.table.vacant_key();
        let token = Token::new(crate::INSTANCE, place);
        let channel = match comch {
            Some(server) => offer_comch(connection, server, token)?,
            None => offer_channel(connection, kind, poller, token)?,
        };
        self.next_epoch = self.next_epoch.wrapping_add(1);
        let address = Address { tenant, function, instance: place as u32, epoch: self.next_epoch };
        let (inbound, liveness, outbound) = Default::default();
        self.table.insert(Instance { channel, address, id, inbound, liveness, outbound });
        self.ready.insert(place);
        Ok(place)
    }

    pub fn remove(&mut self, place: usize, why: String) -> Instance {
        self.set_routed(place, false);
        self.ready.remove(place);
        let instance = self.table.remove(place);
        let departed = &mut self.departed[usize::from(instance.address.tenant)];
        departed.push_front((instance.id, why));
        departed.truncate(2 * MAX_INSTANCES);
        instance
    }
}
