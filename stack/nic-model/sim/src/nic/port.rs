//! An IO engine behind its AXI link. It carries one transaction at a time, to its end.

use std::collections::VecDeque;
use std::ops::Range;

use offpath_sched::{Policy, Rr, Scheduler, Wrr};

use crate::Cycle;
use crate::ingress::Wire;
use crate::scenario::{Hardware, IoPolicy, Scenario, Tenant};

/// In the order of `enum nic_command`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    HostWrite,
    HostRead,
    Egress,
    L2,
}

impl Transfer {
    pub fn new(tenant: usize, owner: Owner, bytes: u32) -> Self {
        Self { tenant, owner, bytes, whole: bytes }
    }
}

impl Engine {
    pub const ALL: [Self; 4] = [Self::HostWrite, Self::HostRead, Self::Egress, Self::L2];
    pub const NAMES: [&str; 4] = ["host write", "host read", "egress", "L2 DMA"];
}

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    /// The kernel of the packet in this slot.
    Kernel(usize),
    /// The entry at this place of the tenant's event queue.
    Event(usize),
    /// A packet's way into L1, for this slot.
    Fetch(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub tenant: usize,
    pub owner: Owner,
    pub bytes: u32,
    /// With those of its other fragments.
    pub whole: u32,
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
    piece: u32,
    reads_l1: bool,
    wire: Option<Wire>,
    pub is_busy: bool,
    /// When its latest transaction has the link.
    pub latest: Range<Cycle>,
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
                IoPolicy::Fifo => Box::new(Rr::new(1)),
                IoPolicy::Wrr => Box::new(Wrr::new(&weights)),
                IoPolicy::Dwrr => Policy::Dwrr.build(&weights),
            },
            queues: vec![VecDeque::new(); clusters.max(weights.len())],
            control: VecDeque::new(),
            latency: match engine {
                Engine::HostWrite | Engine::HostRead => nic.host_cycles,
                Engine::Egress => nic.egress_cycles,
                Engine::L2 => nic.copy_cycles,
            },
            piece: nic.hardware_piece(engine),
            wire: is_egress.then(|| Wire::new(nic.link_gbps)),
            reads_l1: is_egress || engine == Engine::HostWrite,
            is_busy: false,
            latest: 0..0,
        }
    }

    pub fn submit(&mut self, transfer: Transfer, now: Cycle) {
        let queue = match (transfer.owner, self.nic.io_scheduler) {
            (Owner::Event(_), _) => return self.control.push_back(transfer),
            (_, IoPolicy::Fifo) => 0,
            (Owner::Kernel(place) | Owner::Fetch(place), IoPolicy::Clusters) => {
                place % self.nic.clusters as usize
            }
            _ => transfer.tenant,
        };
        self.queues[queue].push_back(transfer);
        self.scheduler.arrive(queue, now);
    }

    /// `out_of_l1` is when the one way out of the clusters is free. Host writes and sends share it.
    pub fn start(&mut self, now: Cycle, out_of_l1: &mut Cycle) -> Option<Transaction> {
        let whole = self.control.pop_front().map(|event| (event, true));
        let (piece, is_last) = whole.or_else(|| self.next_piece(now))?;
        let is_fetch = matches!(piece.owner, Owner::Fetch(_));
        let handshake = if is_fetch { 0 } else { self.nic.handshake_cycles };
        let starts = if self.reads_l1 { now.max(*out_of_l1) } else { now };
        let mut frees = starts + handshake + self.nic.beats(piece.bytes);
        if self.reads_l1 {
            *out_of_l1 = frees;
        }
        let mut ends = frees + if is_fetch { self.nic.fetch_cycles } else { self.latency };
        match &mut self.wire {
            // Whole packets queue for the link, and each counts as sent when its turn comes.
            Some(wire) if self.nic.io_scheduler == IoPolicy::Fifo => {
                ends = wire.free_at().max(frees) + self.latency;
                is_last.then(|| wire.carry(piece.whole, frees));
            }
            Some(wire) => {
                wire.carry(piece.bytes, starts);
                frees = frees.max(wire.free_at());
                ends = frees + self.latency;
            }
            None => {}
        }
        self.latest = starts..frees;
        Some(Transaction { piece, frees, ends: is_last.then_some(ends) })
    }

    fn next_piece(&mut self, now: Cycle) -> Option<(Transfer, bool)> {
        let queue = self.scheduler.pick(now)?;
        let head = self.queues[queue].front_mut()?;
        let is_fetch = matches!(head.owner, Owner::Fetch(_));
        let bytes = if is_fetch { head.bytes } else { head.bytes.min(self.piece) };
        head.bytes -= bytes;
        let (piece, is_last) = (Transfer { bytes, ..*head }, head.bytes == 0);
        self.scheduler.charge(queue, bytes.into(), now);
        if is_last {
            self.queues[queue].pop_front();
        } else {
            self.queues[queue].rotate_left((self.nic.io_scheduler == IoPolicy::Fifo).into());
            self.scheduler.arrive(queue, now);
        }
        Some((piece, is_last))
    }
}
