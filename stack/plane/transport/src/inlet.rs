//! The receiving side of flow control: one pool's posted buffers, divided among its senders.

use offpath_manifest::{Class, Plan};
use offpath_wire::{Grant, NodeId, TenantId};

/// The receive buffers of one pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stock {
    pub posted: u32,
    /// Enough to back every credit: a quarter of the pool.
    pub low: u32,
    /// What to refill to.
    pub target: u32,
    /// Above this, spare buffers go back to the pool. A request takes a buffer and its reply brings
    /// one, so with some slack either side of the target, steady traffic needs no refills.
    pub high: u32,
}

impl Stock {
    pub fn is_short(self) -> bool {
        self.posted < self.low
    }
}

#[derive(Debug)]
struct Lane {
    peer: NodeId,
    class: Class,
    connected: bool,
    /// Buffers set aside for this lane and not yet filled.
    promised: u32,
    /// Those among them that the peer has not been told of.
    untold: u32,
}

#[derive(Debug)]
pub(crate) struct Inlet {
    tenant: TenantId,
    pub stock: Stock,
    pub changed: bool,
    lanes: Vec<Lane>,
    /// The most that one lane is promised.
    window: u32,
    /// Which lane is served first when there is not enough for all.
    first: usize,
}

impl Inlet {
    pub fn new(plan: &Plan, tenant: TenantId, node: NodeId) -> Self {
        let lane = |(peer, class)| Lane { peer, class, connected: false, promised: 0, untold: 0 };
        let lanes: Vec<_> = plan.lanes(tenant, node).into_iter().map(lane).collect();
        let count = lanes.len() as u32;
        let window = (plan.tenant(tenant).layout.buffers / 4 / count.max(1)).max(1);
        let low = window * count;
        let stock = Stock { posted: 0, low, target: low + low / 3, high: low + 2 * low / 3 };
        Self { tenant, stock, changed: false, lanes, window, first: 0 }
    }

    /// Credits do not outlive a link.
    pub fn set_connected(&mut self, peer: NodeId, connected: bool) {
        for lane in self.lanes.iter_mut().filter(|lane| lane.peer == peer) {
            *lane = Lane { connected, promised: 0, untold: 0, ..*lane };
        }
    }

    pub fn spend(&mut self, peer: NodeId, class: Class) {
        if let Some(lane) = self.lanes.iter_mut().find(|it| it.peer == peer && it.class == class) {
            lane.promised = lane.promised.saturating_sub(1);
        }
    }

    /// Promises the posted buffers that are still unspoken for. Replies come first: they end calls
    /// and so free buffers, whereas a request may need more buffers before it frees its own.
    pub fn share_out(&mut self) {
        let promised: u32 = self.lanes.iter().map(|lane| lane.promised).sum();
        let mut spare = self.stock.posted.saturating_sub(promised);
        let count = self.lanes.len();
        for class in [Class::Reply, Class::Request] {
            for index in (self.first..count).chain(0..self.first) {
                let lane = &mut self.lanes[index];
                if lane.connected && lane.class == class {
                    let more = spare.min(self.window - lane.promised);
                    lane.promised += more;
                    lane.untold += more;
                    spare -= more;
                }
            }
        }
        self.first = if self.first + 1 < count { self.first + 1 } else { 0 };
    }

    /// A peer that has untold credits and knows of no more than half its window.
    pub fn starving_peer(&self) -> Option<NodeId> {
        let starves = |it: &&Lane| it.untold > 0 && it.promised <= it.untold + self.window / 2;
        self.lanes.iter().find(starves).map(|lane| lane.peer)
    }

    pub fn take_grant(&mut self, peer: NodeId) -> Grant {
        let mut grant = Grant { tenant: self.tenant, ..Grant::default() };
        for lane in self.lanes.iter_mut().filter(|lane| lane.peer == peer) {
            let untold = std::mem::take(&mut lane.untold) as u16;
            match lane.class {
                Class::Reply => grant.replies = untold,
                Class::Request => grant.requests = untold,
            }
        }
        grant
    }
}
