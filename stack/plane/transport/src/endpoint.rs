//! A fabric node whose pools are its own memory, as the gateway's and the lambda runtime's are.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use offpath_control::control_socket::{Boot, Snapshot};
use offpath_fabric::{Memory, Region, Setup};
use offpath_manifest::{Manifest, Plan};
use offpath_os::clock::Nanos;
use offpath_os::poll::Poller;
use offpath_pool::{Buffer, ENGINE, Holder, Pool};
use offpath_wire::{Error, Header, NodeId, Status, TenantId};

use crate::{Arrival, Transport};

pub enum Delivery {
    /// `payload` is `None` for a `Done` that reports success.
    Message { peer: NodeId, header: Header, payload: Result<Option<Buffer>, Error> },
    /// Whatever was on its way to or from this peer may be lost.
    Disconnected(NodeId),
}

pub struct Endpoint {
    pub transport: Transport,
    /// For its own calls' source. It keeps out replies that were meant for a predecessor.
    pub epoch: u32,
    /// By tenant; `None` for those with no pool here.
    holders: Vec<Option<Holder>>,
    arrivals: Vec<Arrival>,
}

impl Endpoint {
    /// Events of `class` must then be passed to [`Transport::notify`].
    pub fn open(
        plan: &Plan,
        boot: &Boot<Manifest>,
        listener: Option<OwnedFd>,
        poller: Poller,
        class: u32,
    ) -> io::Result<Self> {
        let mut holders: Vec<_> = plan.tenants.iter().map(|_| None).collect();
        let mut regions = Vec::new();
        for (id, tenant) in plan.pools_on(boot.node) {
            let pool = Pool::create(&tenant.name, tenant.layout, tenant.hugepages)?;
            let memory = Memory::Shared(pool.as_fd().try_clone_to_owned()?);
            regions.push(Region { tenant: id, layout: tenant.layout, memory });
            holders[usize::from(id)] = Some(Holder::new(pool.clone(), pool.admit()));
        }
        let setup = Setup {
            node: boot.node,
            nodes: plan.nodes.len(),
            addresses: boot.addresses.iter().map(|node| node.fabric.clone()).collect(),
            listener,
            key: boot.key.clone(),
            regions,
            largest_payload: plan.largest_payload(),
            poller,
            class,
            share: Default::default(),
        };
        let fabric = offpath_fabric::open(&plan.network.at_ingress(), setup)?;
        Ok(Self {
            transport: Transport::new(plan, boot.node, vec![fabric]),
            epoch: u32::from_ne_bytes(offpath_os::random()),
            holders,
            arrivals: Vec::new(),
        })
    }

    fn holder(&self, tenant: TenantId) -> &Holder {
        self.holders[usize::from(tenant)].as_ref().expect("only tenants with a pool have traffic")
    }

    /// Posts receive buffers while the tenant is short of them and has any.
    fn restock(&mut self, tenant: TenantId) {
        while self.transport.stock(tenant).is_short()
            && let Some(Ok(buffer)) = self.holders[usize::from(tenant)].as_ref().map(Holder::alloc)
        {
            self.transport.post(tenant, buffer.hand_to(ENGINE));
        }
    }

    /// Room for replies comes first, or new requests could crowd out the end of old ones.
    pub fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error> {
        self.restock(tenant);
        self.holder(tenant).alloc()
    }

    /// `payload` is of the source's tenant.
    pub fn send(
        &mut self,
        peer: NodeId,
        header: Header,
        payload: Buffer,
        deadline: Nanos,
    ) -> Status {
        let (len, buffer) = (payload.len() as u32, payload.hand_to(ENGINE));
        let sent = self.transport.send(peer, Header { len, buffer, ..header }, deadline);
        sent.inspect_err(|_| drop(self.holder(header.source.tenant).claim(ENGINE, buffer, 0)))
    }

    /// Appends what has come, and frees the buffers that have gone. Returns whether either had.
    pub fn poll(&mut self, now: Nanos, deliveries: &mut Vec<Delivery>) -> bool {
        self.transport.poll(now, &mut self.arrivals);
        for arrival in &self.arrivals {
            match *arrival {
                Arrival::Message { peer, header } => {
                    let Header { kind, destination, buffer, len, status, .. } = header;
                    let payload = if kind.has_payload() {
                        let claimed = self.holder(destination.tenant).claim(ENGINE, buffer, len);
                        claimed.map(Some).ok_or(Error::Lost)
                    } else {
                        status.map(|()| None)
                    };
                    deliveries.push(Delivery::Message { peer, header, payload });
                }
                Arrival::Returned { tenant, buffer } => {
                    drop(self.holder(tenant).claim(ENGINE, buffer, 0))
                }
                Arrival::Disconnected(node) => deliveries.push(Delivery::Disconnected(node)),
            }
        }
        self.arrivals.drain(..).len() > 0
    }

    /// Gives out credits, and sends what waits.
    pub fn flush(&mut self, now: Nanos) {
        (0..self.holders.len() as TenantId).for_each(|tenant| self.restock(tenant));
        self.transport.flush(now);
    }

    pub fn snapshot(&self) -> Snapshot {
        let pools = (0..).zip(&self.holders).filter_map(|(id, it)| Some((id, it.as_ref()?.pool())));
        Snapshot {
            taken: pools.clone().map(|(id, pool)| (id, pool.taken())).collect(),
            posted: pools.map(|(id, _)| (id, self.transport.stock(id).posted)).collect(),
            ready: self.transport.is_fully_connected(),
            ..Snapshot::default()
        }
    }
}
