//! The engine's private record of the buffers that pass through it, and its dealings with the
//! agent.
//!
//! A buffer that a function sent becomes a receive buffer once it has gone, so the agent hears from
//! the engine only when traffic is lopsided or somebody has died.

use std::io;

use offpath_channel::handshake::Dial;
use offpath_channel::{Channel, End};
use offpath_control::Proof;
use offpath_control::attach::Credential;
use offpath_control::control_socket::Boot;
use offpath_manifest::{Manifest, Plan};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Event, Poller, Token};
use offpath_transport::Transport;
use offpath_wire::{BufferRef, Descriptor, InstanceId, Kind, TenantId};

const TOKEN: Token = Token::new(crate::AGENT, 0);
const RETRY: Nanos = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    NeverSeen,
    /// Queued, in flight or posted.
    Here,
    /// Sent to an instance, which may not have claimed it yet.
    Delivered(InstanceId),
    /// Sent to the agent, which may have died before freeing it.
    Released,
}

#[derive(Default)]
struct TenantRecord {
    /// Each buffer's place and the generation that it had there.
    buffers: Vec<(Place, u16)>,
    /// Asked of the agent and not yet posted.
    wanted: u32,
}

enum Agent {
    Linked(Box<dyn Channel>),
    Dialling(Dial),
    Away { retry_at: Nanos },
}

pub(crate) struct Tracker {
    /// By tenant.
    tenant_records: Vec<TenantRecord>,
    agent: Agent,
    address: String,
    proof: Proof,
    poller: Poller,
}

impl Tracker {
    pub fn open(
        plan: &Plan,
        boot: &Boot<Manifest>,
        agent: End,
        poller: Poller,
    ) -> io::Result<Self> {
        let mut tenant_records: Vec<_> =
            plan.tenants.iter().map(|_| TenantRecord::default()).collect();
        for (id, tenant) in plan.pools_on(boot.node) {
            let buffers = vec![(Place::NeverSeen, 0); tenant.layout.buffers as usize];
            tenant_records[usize::from(id)].buffers = buffers;
        }
        Ok(Self {
            tenant_records,
            agent: Agent::Linked(agent.open(&poller, TOKEN)?),
            address: boot.addresses[usize::from(boot.node)].agent.clone(),
            proof: boot.key.engine_proof(boot.node),
            poller,
        })
    }

    fn entry(&mut self, tenant: TenantId, buffer: BufferRef) -> &mut (Place, u16) {
        &mut self.tenant_records[usize::from(tenant)].buffers[usize::from(buffer.index)]
    }

    /// Records a buffer as the engine's. Returns false if it already is.
    pub fn accept(&mut self, tenant: TenantId, buffer: BufferRef) -> bool {
        let entry = self.entry(tenant, buffer);
        let is_new = entry.0 != Place::Here;
        if is_new {
            *entry = (Place::Here, buffer.generation);
        }
        is_new
    }

    pub fn deliver(&mut self, tenant: TenantId, buffer: BufferRef, to: InstanceId) {
        self.entry(tenant, buffer).0 = Place::Delivered(to);
    }

    /// Finds a use for a buffer whose contents are no longer needed.
    pub fn recycle(&mut self, transport: &mut Transport, tenant: TenantId, buffer: BufferRef) {
        let stock = transport.stock(tenant);
        if stock.posted < stock.high {
            transport.post(tenant, buffer);
        } else {
            self.release(tenant, buffer);
        }
    }

    fn release(&mut self, tenant: TenantId, buffer: BufferRef) {
        *self.entry(tenant, buffer) = (Place::Released, buffer.generation);
        self.tell_release(tenant, buffer);
    }

    fn tell_release(&mut self, tenant: TenantId, buffer: BufferRef) {
        self.tell(Descriptor { peer: tenant, buffer, ..Descriptor::new(Kind::Release) });
    }

    /// An agent that is away hears nothing.
    pub fn tell(&mut self, descriptor: Descriptor) {
        if let Agent::Linked(channel) = &mut self.agent {
            channel.send(descriptor);
        }
    }

    fn release_all(&mut self, tenant: TenantId, picks: impl Fn(Place) -> bool) {
        for index in 0..self.tenant_records[usize::from(tenant)].buffers.len() {
            let (place, generation) = self.tenant_records[usize::from(tenant)].buffers[index];
            if picks(place) {
                self.release(tenant, BufferRef { index: index as u16, generation });
            }
        }
    }

    /// Releases all that was ever last delivered to an instance that has left. The agent will find
    /// most of it long since claimed, and free the rest.
    pub fn write_off(&mut self, tenant: TenantId, instance: InstanceId) {
        self.release_all(tenant, |place| place == Place::Delivered(instance));
    }

    pub fn post(&mut self, transport: &mut Transport, tenant: TenantId, buffer: BufferRef) {
        let tenant_record = &mut self.tenant_records[usize::from(tenant)];
        tenant_record.wanted = tenant_record.wanted.saturating_sub(1);
        if self.accept(tenant, buffer) {
            self.recycle(transport, tenant, buffer);
        }
    }

    /// Releases a buffer if its dead sender marked it but never got to send it.
    pub fn audit(&mut self, tenant: TenantId, buffer: BufferRef) {
        match *self.entry(tenant, buffer) {
            (Place::Here, _) => {}
            (Place::Delivered(_), generation) if generation == buffer.generation => {}
            // The question may be older than the tenant record's entry, which therefore stays.
            _ => self.tell_release(tenant, buffer),
        }
    }

    /// The agent's next descriptor.
    pub fn recv(&mut self) -> Option<Descriptor> {
        let Agent::Linked(channel) = &mut self.agent else { return None };
        channel.recv().unwrap_or_else(|_| {
            self.agent = Agent::Away { retry_at: 0 };
            None
        })
    }

    /// Asks for the receive buffers that are missing, or looks for an agent to ask.
    pub fn flush(&mut self, transport: &Transport, now: Nanos) {
        match &mut self.agent {
            Agent::Linked(channel) => {
                for (tenant, tenant_record) in (0..).zip(&mut self.tenant_records) {
                    let stock = transport.stock(tenant);
                    if stock.posted + tenant_record.wanted < stock.low {
                        let len = stock.target - stock.posted - tenant_record.wanted;
                        tenant_record.wanted += len;
                        channel.send(Descriptor {
                            peer: tenant,
                            len,
                            ..Descriptor::new(Kind::Want)
                        });
                    }
                }
                channel.flush();
            }
            Agent::Away { retry_at } if now >= *retry_at => {
                let credential = Credential::Engine { proof: self.proof, fresh: false };
                self.agent = Dial::start(&self.address, credential, &self.poller, TOKEN)
                    .map_or(Agent::Away { retry_at: now + RETRY }, Agent::Dialling);
            }
            _ => {}
        }
    }

    pub fn arm(&mut self) -> Option<Nanos> {
        match &mut self.agent {
            Agent::Linked(channel) => channel.arm().then_some(NEVER),
            Agent::Dialling(_) => Some(NEVER),
            Agent::Away { retry_at } => Some(*retry_at),
        }
    }

    pub fn disarm(&mut self) {
        if let Agent::Linked(channel) = &mut self.agent {
            channel.disarm();
        }
    }

    /// Returns whether a new agent has been linked.
    pub fn notify(&mut self, event: Event) -> io::Result<bool> {
        match &mut self.agent {
            Agent::Linked(channel) => channel.notify(event),
            Agent::Dialling(dial) => match dial.notify(event) {
                Ok(None) => {}
                Ok(Some(end)) => {
                    self.relink(end.open(&self.poller, TOKEN)?);
                    return Ok(true);
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                Err(_) => self.agent = Agent::Away { retry_at: clock::now() + RETRY },
            },
            Agent::Away { .. } => {}
        }
        Ok(false)
    }

    /// Repeats to a new agent whatever its predecessor may not have heard.
    fn relink(&mut self, channel: Box<dyn Channel>) {
        self.agent = Agent::Linked(channel);
        for tenant in 0..self.tenant_records.len() as TenantId {
            self.tenant_records[usize::from(tenant)].wanted = 0;
            self.release_all(tenant, |place| place == Place::Released);
        }
    }
}
