//! An IO engine behind its AXI link. It carries one transaction at a time, to its end.

use std::collections::VecDeque;

use offpath_sched::{Policy, Rr, Scheduler, Wrr};

use crate::Cycle;
use crate::ingress::Wire;
use crate::scenario::{Fragmentation, Hardware, IoPolicy, Scenario, Tenant};

/// In the order of `enum nic_command`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    HostWrite,
    HostRead,
    Egress,
    L2,
}

impl Engine {
    pub const ALL: [Self; 4] = [Self::HostWrite, Self::HostRead, Self::Egress, Self::L2];
    pub const NAMES: [&str; 4] = ["host write", "host read", "egress", "L2 DMA"];
}

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Pu(usize),
    /// The entry at this place of the tenant's event queue.
    Event(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub tenant: usize,
    pub owner: Owner,
    pub bytes: u32,
}

pub struct Transaction {
    pub piece: Transfer,
    /// When the link can take the next.
    pub frees: Cycle,
    /// If this is a transfer's last piece, when its owner learns that.
    pub ends: Option<Cycle>,
}

pub struct Port<'a> {
    nic: &'a Hardware,
    scheduler: Box<dyn Scheduler>,
    queues: Vec<VecDeque<Transfer>>,
    /// Goes before all else.
    control: VecDeque<Transfer>,
    latency: Cycle,
    wire: Option<Wire>,
    pub is_busy: bool,
}

impl<'a> Port<'a> {
    pub fn new(scenario: &'a Scenario, engine: Engine) -> Self {
        let (nic, is_egress) = (&scenario.nic, engine == Engine::Egress);
        let weight = |tenant: &Tenant| {
            if is_egress { tenant.egress_priority } else { tenant.dma_priority }
                .unwrap_or(tenant.priority)
        };
        let weights: Vec<_> = scenario.tenants.iter().map(weight).collect();
        let clusters = nic.clusters as usize;
        Self {
            nic,
            scheduler: match nic.io_scheduler {
                IoPolicy::Clusters => Box::new(Rr::new(clusters)),
                IoPolicy::Wrr => Box::new(Wrr::new(&weights)),
                IoPolicy::Dwrr => Policy::Dwrr.build(&weights),
            },
            queues: vec![VecDeque::new(); clusters.max(weights.len())],
            control: VecDeque::new(),
            latency: match engine {
                Engine::HostWrite | Engine::HostRead => nic.host_cycles,
                Engine::Egress | Engine::L2 => nic.l2_cycles,
            },
            wire: is_egress.then(|| Wire::new(nic.link_gbps)),
            is_busy: false,
        }
    }

    pub fn submit(&mut self, transfer: Transfer, now: Cycle) {
        let queue = match (transfer.owner, self.nic.io_scheduler) {
            (Owner::Event(_), _) => return self.control.push_back(transfer),
            (Owner::Pu(pu), IoPolicy::Clusters) => pu % self.nic.clusters as usize,
            (Owner::Pu(_), _) => transfer.tenant,
        };
        self.queues[queue].push_back(transfer);
        self.scheduler.arrive(queue, now);
    }

    pub fn start(&mut self, now: Cycle) -> Option<Transaction> {
        let whole = self.control.pop_front().map(|event| (event, true));
        let (piece, is_last) = whole.or_else(|| self.next_piece(now))?;
        let mut frees = now + self.nic.handshake_cycles + self.nic.beats(piece.bytes);
        if let Some(wire) = &mut self.wire {
            wire.carry(piece.bytes, now);
            frees = frees.max(wire.free_at());
        }
        Some(Transaction { piece, frees, ends: is_last.then_some(frees + self.latency) })
    }

    fn next_piece(&mut self, now: Cycle) -> Option<(Transfer, bool)> {
        let queue = self.scheduler.pick(now)?;
        let head = self.queues[queue].front_mut()?;
        let bytes = head.bytes.min(self.nic.piece(Fragmentation::Hardware));
        head.bytes -= bytes;
        let (piece, is_last) = (Transfer { bytes, ..*head }, head.bytes == 0);
        self.scheduler.charge(queue, bytes.into(), now);
        if is_last {
            self.queues[queue].pop_front();
        } else {
            self.scheduler.arrive(queue, now);
        }
        Some((piece, is_last))
    }
}
