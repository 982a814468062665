//! What the engine does with each descriptor and each arrival.

use offpath_channel::Broken;
use offpath_control::trace::Step;
use offpath_os::clock::{self, Nanos};
use offpath_transport::Arrival;
use offpath_wire::{
    Address, BufferRef, Descriptor, Error, FunctionId, GATEWAY, Header, Kind, Mark, NodeId,
    PIECE_TTL, Status, TenantId, Ttl, node_of,
};

use crate::Engine;
use crate::instances::{Caller, Outbound};

/// The most descriptors taken from one instance in a pass, so that none can monopolise the loop.
const BATCH: usize = 128;
/// More unread answers than an instance could be owed if it kept to the limit on open calls.
const MAX_BACKLOG: usize = 1 << 16;
/// More than any channel holds, so a dead instance's last words are all heard.
const LAST_WORDS: usize = 1 << 15;

/// Why an instance loses its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Departure {
    #[error(transparent)]
    Channel(#[from] Broken),
    #[error("it sent {0:?}, which functions may not")]
    Forbidden(Kind),
    #[error("it named bytes outside its pool")]
    OutsidePool,
    #[error("it sent a buffer that the engine already has")]
    NotItsBuffer,
    #[error("it keeps calling without reading the answers")]
    NotReading,
}

impl Engine {
    /// Handles a batch from the instance at `place`. Returns whether there was any.
    pub(crate) fn serve_instance(&mut self, place: usize) -> bool {
        self.drain(place, BATCH).unwrap_or_else(|why| {
            self.detach(place, why);
            true
        })
    }

    fn drain(&mut self, place: usize, budget: usize) -> Result<bool, Departure> {
        for handled in 0..budget {
            let Some(instance) = self.instances.peek(place) else { return Ok(false) };
            let Some(descriptor) = instance.channel.recv()? else {
                if self.now >= instance.next_chore() {
                    self.check_on(place);
                }
                return Ok(handled > 0);
            };
            if instance.channel.backlog() > MAX_BACKLOG {
                return Err(Departure::NotReading);
            }
            let source = instance.address;
            self.instances.ready.touch(place);
            self.on_descriptor(source, descriptor)?;
        }
        Ok(true)
    }

    #[cold]
    fn check_on(&mut self, place: usize) {
        let Some(instance) = self.instances.get(place) else { return };
        // Their callers keep time themselves; this only frees the slots.
        for id in instance.inbound.expired(self.now) {
            instance.inbound.close(id);
            if instance.liveness.expired(self.now) {
                instance.channel.send(Descriptor::new(Kind::Probe));
            }
        }
        if let Some(seconds) = instance.liveness.report(self.now) {
            let (peer, id, len) = (instance.address.tenant, instance.id, seconds.into());
            self.tracker.tell(Descriptor { peer, id, len, ..Descriptor::new(Kind::Silent) });
        }
    }

    fn detach(&mut self, place: usize, why: Departure) {
        let mut instance = self.instances.remove(place, why.to_string());
        let Address { tenant, function, .. } = instance.address;
        self.leave(place, function);
        self.announce(function);
        instance
            .outbound
            .iter()
            .flatten()
            .for_each(|it| self.transport.end_call(it.function, it.node));
        if why != Broken::Closed.into()
            && let Some(function) = self.plan.functions.get(usize::from(function))
        {
            tracing::warn!("the engine disconnected function {}: {why}", function.name);
        }
        for id in instance.inbound.select(|_| true) {
            let caller = instance.inbound.close(id).expect("just selected");
            self.finish(instance.address, caller, Err(Error::Lost));
        }
        self.tracker.write_off(tenant, instance.id);
    }

    fn on_descriptor(&mut self, source: Address, descriptor: Descriptor) -> Result<(), Departure> {
        let Descriptor { kind, buffer, len, .. } = descriptor;
        if kind == Kind::Piece && source.function != GATEWAY {
            return Err(Departure::Forbidden(kind));
        }
        if kind.has_payload() {
            if !self.plan.tenant(source.tenant).layout.holds(buffer.index, len) {
                return Err(Departure::OutsidePool);
            }
            if !self.tracker.accept(source.tenant, buffer) {
                return Err(Departure::NotItsBuffer);
            }
        }
        let place = source.instance as usize;
        match kind {
            Kind::Request | Kind::Message => self.on_call(source, descriptor),
            Kind::Reply | Kind::Done => self.on_answer(source, descriptor),
            Kind::Alive => self.instances.at(source).expect("it has just spoken").liveness.heard(),
            Kind::Join if self.join(place, source.function, descriptor.id) => {}
            Kind::Retire if self.hear_retire(place, source.function, descriptor.id) => {}
            Kind::Piece => self.on_call(source, descriptor),
            Kind::Trace => {
                self.traces.follow(source, descriptor.id, Mark::announced_by(descriptor))
            }
            Kind::Serving => {
                self.instances.at(source).expect("it has just spoken").liveness.batch = len;
                self.hear_serving(place);
                self.announce(source.function);
            }
            Kind::Leaving => {
                self.instances.set_routed(place, false);
                self.announce(source.function);
                let instance = self.instances.at(source).expect("it has just spoken");
                instance.channel.send(Descriptor::new(Kind::Left));
            }
            _ => return Err(Departure::Forbidden(kind)),
        }
        Ok(())
    }

    fn announce(&mut self, function: FunctionId) {
        self.transport.announce(function, self.instances.is_serving(function));
    }

    fn on_call(&mut self, source: Address, descriptor: Descriptor) {
        if let Err(error) = self.route(source, descriptor) {
            self.recycle(source.tenant, descriptor.buffer);
            let caller = self.instances.at(source).expect("it has just spoken");
            caller.channel.send(Descriptor::done(descriptor.id, Err(error)));
        }
    }

    fn route(&mut self, source: Address, descriptor: Descriptor) -> Status {
        let Descriptor { mut kind, len, buffer, id, peer: function, mut ttl, .. } = descriptor;
        let callee =
            self.plan.functions.get(usize::from(function)).ok_or(Error::UnknownFunction)?;
        if !self.plan.may_call(source.tenant, callee.tenant) {
            return Err(Error::Denied);
        }
        let call = match kind {
            Kind::Piece if !callee.nodes.contains(&node_of(descriptor.pin())) => {
                return Err(Error::Lost);
            }
            Kind::Piece => Outbound { id, node: node_of(descriptor.pin()), function: GATEWAY },
            _ => Outbound { id, node: self.transport.begin_call(function), function },
        };
        let mut destination = Address { tenant: callee.tenant, function, ..Address::default() };
        if kind == Kind::Piece {
            (kind, ttl) = (Kind::Request, Ttl::from_nanos(clock::nanos(PIECE_TTL)));
            destination = destination.pinned(descriptor.pin());
        } else if let Some(mark) = self.traces.pass(source, id, || Step::Routed, false) {
            destination = mark.put_in(destination);
        }
        let former = self.instances.at(source).expect("it has just spoken").expect_answer(call);
        former.into_iter().for_each(|it| self.transport.end_call(it.function, it.node));
        let header = Header { len, buffer, ttl, ..Header::new(kind, source, destination, id) };
        self.forward(call.node, header, self.now + ttl.as_nanos())
    }

    fn on_answer(&mut self, source: Address, descriptor: Descriptor) {
        let Descriptor { kind, len, buffer, id, status, .. } = descriptor;
        let callee = self.instances.at(source).expect("it has just spoken");
        callee.liveness.answered(self.now);
        match (callee.inbound.close(id), kind) {
            (Some(caller), Kind::Reply) => {
                self.traces.pass(
                    caller.address,
                    caller.id,
                    || Step::Returned,
                    caller.node != self.node,
                );
                let header = Header::new(kind, source, caller.address, caller.id);
                let header = Header { len, buffer, ..header };
                if let Err(error) = self.forward(caller.node, header, caller.deadline) {
                    self.recycle(source.tenant, buffer);
                    // The function has run, so its caller must not be told that a retry is safe.
                    let error = if error == Error::Unavailable { Error::Lost } else { error };
                    self.finish(source, caller, Err(error));
                }
            }
            (Some(caller), _) => {
                let function = descriptor.culprit().unwrap_or(source.function);
                self.finish(Address { function, ..source }, caller, status);
            }
            (None, Kind::Reply) => self.recycle(source.tenant, buffer),
            (None, _) => {}
        }
    }

    /// Sends a payload on. Within one pool only the descriptor moves.
    fn forward(&mut self, node: NodeId, header: Header, deadline: Nanos) -> Status {
        if node == self.node && header.source.tenant == header.destination.tenant {
            self.deliver(node, header);
            return Ok(());
        }
        self.transport.send(node, header, deadline)
    }

    /// Ends a call without a payload.
    fn finish(&mut self, callee: Address, caller: Caller, status: Status) {
        self.traces.pass(caller.address, caller.id, || Step::Returned, caller.node != self.node);
        let header =
            Header { status, ..Header::new(Kind::Done, callee, caller.address, caller.id) };
        if caller.node == self.node {
            self.deliver(caller.node, header);
        } else {
            self.transport.send_done(caller.node, header);
        }
    }

    fn recycle(&mut self, tenant: TenantId, buffer: BufferRef) {
        self.tracker.recycle(&mut self.transport, tenant, buffer);
    }

    pub(crate) fn on_arrival(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Message { peer, header } => self.deliver(peer, header),
            Arrival::Returned { tenant, buffer } => self.recycle(tenant, buffer),
            Arrival::Disconnected(peer) => {
                for instance in self.instances.iter_mut() {
                    for call in &mut instance.outbound {
                        if let Some(Outbound { id, function, .. }) =
                            call.take_if(|it| it.node == peer)
                        {
                            self.transport.end_call(function, peer);
                            instance.channel.send(Descriptor::done(id, Err(Error::Lost)));
                        }
                    }
                }
            }
        }
    }

    fn deliver(&mut self, node: NodeId, header: Header) {
        let Header { kind, status, len, source, destination, id, ttl, buffer, .. } = header;
        let descriptor = Descriptor { kind, len, buffer, id, peer: source.function, ttl, status };
        if matches!(kind, Kind::Request | Kind::Message) {
            let caller = Caller { node, address: source, id, deadline: self.now + ttl.as_nanos() };
            if let Some(mark) = Mark::found_in(destination) {
                self.traces.follow(source, id, mark);
                self.traces.pass(source, id, || Step::Arrived, false);
            }
            let is_held =
                self.replica_sets.has(destination.function) && destination.pin().is_none();
            let taken = match is_held {
                true => self.hold(destination, caller, descriptor),
                false => self.deliver_request(destination, caller, descriptor),
            };
            if let Err(error) = taken {
                self.refuse(destination, caller, descriptor, error);
            }
        } else if let Some(caller) = self.instances.at(destination)
            && let Some(call) = caller.accept_answer(id, node)
        {
            self.transport.end_call(call.function, node);
            self.traces.pass(destination, id, || Step::Handed, true);
            if kind == Kind::Reply {
                caller.channel.send(descriptor);
                self.tracker.deliver(destination.tenant, buffer, caller.id);
            } else {
                caller.channel.send(descriptor.blaming(Some(source.function)));
            }
        } else if kind == Kind::Reply {
            self.recycle(destination.tenant, buffer);
        }
    }

    /// Ends a request that no instance has seen.
    pub(crate) fn refuse(
        &mut self,
        to: Address,
        caller: Caller,
        request: Descriptor,
        error: Error,
    ) {
        self.recycle(to.tenant, request.buffer);
        self.finish(to, caller, Err(error));
    }

    #[inline]
    pub(crate) fn deliver_request(
        &mut self,
        to: Address,
        caller: Caller,
        descriptor: Descriptor,
    ) -> Status {
        let callee = match to.pin() {
            None => self.instances.choose(to.function, self.now).ok_or(Error::Unavailable)?,
            Some(pin) => self.instances.pinned(to.function, pin).ok_or(Error::Lost)?,
        };
        // Unread requests hold buffers, and one stuck function must not take its tenant's whole
        // pool.
        let buffers = self.plan.tenant(to.tenant).layout.buffers;
        if callee.channel.backlog() > buffers as usize / 4
            || !callee.liveness.has_room(buffers, self.now)
        {
            return Err(Error::Overloaded);
        }
        let id = callee.inbound.open(caller, caller.deadline).ok_or(Error::Overloaded)?;
        callee.liveness.called(self.now);
        if let Some(mark) = self.traces.pass(caller.address, caller.id, || Step::Delivered, false) {
            callee.channel.send(mark.announce(id));
        }
        callee.channel.send(Descriptor { id, ..descriptor });
        self.tracker.deliver(to.tenant, descriptor.buffer, callee.id);
        Ok(())
    }

    /// Handles all that the agent has sent. Returns whether there was any.
    pub(crate) fn serve_agent(&mut self) -> bool {
        let mut worked = false;
        while let Some(Descriptor { kind, peer: tenant, buffer, id, .. }) = self.tracker.recv() {
            worked = true;
            if kind == Kind::Post {
                self.tracker.post(&mut self.transport, tenant, buffer);
                continue;
            }
            // The agent may learn of a death first, while the buffer still lies in the channel.
            if let Some(place) = self.instances.find(tenant, id) {
                let why = self.drain(place, LAST_WORDS).err();
                self.detach(place, why.unwrap_or(Broken::Closed.into()));
            }
            self.tracker.audit(tenant, buffer);
        }
        worked
    }
}
