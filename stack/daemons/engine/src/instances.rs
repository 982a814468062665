//! The functions that are attached to this engine.

use std::collections::VecDeque;
use std::io;

use offpath_channel::handshake::{offer_channel, offer_comch};
use offpath_channel::{Channel, ChannelKind, comch};
use offpath_control::Ticket;
use offpath_manifest::{MAX_INSTANCES, Plan};
use offpath_os::clock::Nanos;
use offpath_os::poll::{Poller, Token};
use offpath_os::socket::Connection;
use offpath_wire::{
    Address, CallId, Calls, FunctionId, InstanceId, Liveness, NodeId, Pin, TenantId, slot_of,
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

pub(crate) struct Instance {
    pub channel: Box<dyn Channel>,
    pub address: Address,
    /// Its name in the pool's ownership words.
    pub id: InstanceId,
    pub inbound: Calls<Caller>,
    pub liveness: Liveness,
    /// Its own open calls and the node that each went to, by slot.
    pub outbound: Vec<Option<(CallId, NodeId)>>,
}

impl Instance {
    /// When a request expires, or the agent is to hear of a silence.
    pub fn next_chore(&self) -> Nanos {
        self.inbound.next_expiry().min(self.liveness.report_at())
    }

    pub fn expect_answer(&mut self, id: CallId, from: NodeId) {
        if self.outbound.len() <= slot_of(id) {
            self.outbound.resize(slot_of(id) + 1, None);
        }
        self.outbound[slot_of(id)] = Some((id, from));
    }

    /// Whether this answer was still expected.
    pub fn accept_answer(&mut self, id: CallId, from: NodeId) -> bool {
        let call = self.outbound.get_mut(slot_of(id));
        call.is_some_and(|call| call.take_if(|call| *call == (id, from)).is_some())
    }
}

pub(crate) struct Instances {
    table: Slab<Instance>,
    /// One more than the highest place ever used.
    places: usize,
    /// The places of each function's instances that are given requests.
    by_function: Vec<Vec<usize>>,
    /// By tenant, the latest instances to leave and why. Their tickets are spent.
    departed: Vec<VecDeque<(InstanceId, String)>>,
    /// Starts at random, so that a reply meant for an earlier engine's instance matches none.
    next_epoch: u32,
    turn: usize,
}

impl Instances {
    pub fn new(plan: &Plan) -> Self {
        Self {
            table: Slab::new(),
            places: 0,
            by_function: vec![Vec::new(); plan.functions.len()],
            departed: vec![VecDeque::new(); plan.tenants.len()],
            next_epoch: u32::from_ne_bytes(offpath_os::random()),
            turn: 0,
        }
    }

    pub fn places(&self) -> usize {
        self.places
    }

    pub fn get(&mut self, place: usize) -> Option<&mut Instance> {
        self.table.get_mut(place)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.table.iter_mut().map(|(_, instance)| instance)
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
        self.by_function[usize::from(function)].iter().any(|place| self.open_at(*place) < limit)
    }

    /// Starts or stops giving requests to the instance at `place`.
    pub fn set_routed(&mut self, place: usize, is_routed: bool) {
        let function = usize::from(self.table[place].address.function);
        if let Some(places) = self.by_function.get_mut(function) {
            places.retain(|other| *other != place);
            places.extend(is_routed.then_some(place));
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
        self.iter_mut().find(|it| it.address.function == function && it.id as Pin == pin)
    }

    /// The instance of `function` that owes the fewest answers, unless it is silent. Equals take
    /// turns.
    pub fn least_busy(&mut self, function: FunctionId) -> Option<&mut Instance> {
        let place = match self.by_function.get(usize::from(function))?.as_slice() {
            [] => return None,
            [only] => *only,
            places => {
                self.turn = self.turn.wrapping_add(1);
                let (early, late) = places.split_at(self.turn % places.len());
                *late.iter().chain(early).min_by_key(|place| self.table[**place].liveness.rank())?
            }
        };
        self.get(place)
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
        self.places = self.places.max(place + 1);
        Ok(place)
    }

    pub fn remove(&mut self, place: usize, why: String) -> Instance {
        self.set_routed(place, false);
        let instance = self.table.remove(place);
        let departed = &mut self.departed[usize::from(instance.address.tenant)];
        departed.push_front((instance.id, why));
        departed.truncate(2 * MAX_INSTANCES);
        instance
    }
}
