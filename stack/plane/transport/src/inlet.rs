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

    /// Of a pool whose buffers are posted on several fabrics. It is short if any of them is.
    #[inline]
    pub(crate) fn of(inlets: &[Inlet]) -> Self {
        if let [only] = inlets {
            return only.stock;
        }
        let sum = |of: fn(Self) -> u32| inlets.iter().map(|it| of(it.stock)).sum::<u32>();
        let is_short = inlets.iter().any(|it| it.stock.is_short());
        let stranded = if is_short { sum(|it| it.posted.saturating_sub(it.low)) } else { 0 };
        Self {
            posted: sum(|it| it.posted),
            low: sum(|it| it.low) + stranded,
            target: sum(|it| it.target) + stranded,
            high: sum(|it| it.high) + stranded,
        }
    }

    /// Lowest for the one that should get the next buffer.
    pub(crate) fn fullness(self) -> u64 {
        (u64::from(self.posted) << 32).checked_div(self.low.into()).unwrap_or(u64::MAX)
    }
}

/// Lanes with this many credits each have no need to borrow.
const PLENTY: u32 = 32;

#[derive(Debug)]
struct Lane {
    peer: NodeId,
    class: Class,
    connected: bool,
    /// Buffers set aside for this lane and not yet filled.
    promised: u32,
    /// Those among them that the peer has not been told of.
    untold: u32,
    /// From when it runs out of credits, until its sender gives the surplus back.
    is_borrowing: bool,
    is_listed: bool,
}

/// Each lane is sure of a floor of credits. Where there are many, half of the credits are instead
/// lent, in equal parts, to the lanes that are busy.
#[derive(Debug)]
pub(crate) struct Inlet {
    tenant: TenantId,
    pub stock: Stock,
    pub changed: bool,
    lanes: Vec<Lane>,
    /// By peer and class.
    places: Vec<[Option<usize>; 2]>,
    /// The lanes that may be due more, or have some to be told of. The longest waiting is first.
    listed: Vec<usize>,
    floor: u32,
    lendable: u32,
    /// Over all lanes: what is promised, what of that is above the floor, and how many borrow.
    promised: u32,
    lent: u32,
    borrowers: u32,
}

impl Inlet {
    /// For the lanes of the peers that `has`, with their part of the pool.
    pub fn new(plan: &Plan, tenant: TenantId, node: NodeId, has: impl Fn(NodeId) -> bool) -> Self {
        let (mut lanes, mut places) = (Vec::new(), vec![[None; 2]; plan.nodes.len()]);
        let all = Vec::from_iter(plan.lanes(tenant, node));
        for &(peer, class) in all.iter().filter(|it| has(it.0)) {
            places[usize::from(peer)][class as usize] = Some(lanes.len());
            let (connected, promised, untold, is_borrowing, is_listed) = Default::default();
            lanes.push(Lane { peer, class, connected, promised, untold, is_borrowing, is_listed });
        }
        let (count, quarter) = (all.len() as u32, plan.tenant(tenant).layout.buffers / 4);
        let even = (quarter / count.max(1)).max(1);
        let floor = if even >= PLENTY { even } else { even.div_ceil(2) };
        let lendable = if floor < even && count > 0 { quarter - floor * count } else { 0 };
        let lendable = lendable * lanes.len() as u32 / count.max(1);
        let low = floor * lanes.len() as u32 + lendable;
        let stock = Stock { posted: 0, low, target: low + low / 3, high: low + 2 * low / 3 };
        let (changed, listed, promised, lent, borrowers) = Default::default();
        Self {
            tenant,
            stock,
            changed,
            lanes,
            places,
            listed,
            floor,
            lendable,
            promised,
            lent,
            borrowers,
        }
    }

    /// Changes a lane, and keeps the sums in step.
    #[inline]
    fn update(&mut self, place: usize, change: impl FnOnce(&mut Lane)) {
        let lane = &mut self.lanes[place];
        let (before, was_borrowing) = (lane.promised, lane.is_borrowing);
        change(lane);
        self.promised = self.promised - before + lane.promised;
        let above = |promised: u32| promised.saturating_sub(self.floor);
        self.lent = self.lent - above(before) + above(lane.promised);
        self.borrowers = self.borrowers - u32::from(was_borrowing) + u32::from(lane.is_borrowing);
        if !std::mem::replace(&mut lane.is_listed, true) {
            self.listed.push(place);
        }
    }

    /// Credits do not outlive a link.
    pub fn set_connected(&mut self, peer: NodeId, connected: bool) {
        for place in self.places[usize::from(peer)].into_iter().flatten() {
            self.update(place, |lane| {
                *lane = Lane { connected, promised: 0, untold: 0, is_borrowing: false, ..*lane };
            });
        }
    }

    pub fn spend(&mut self, peer: NodeId, class: Class) {
        let Some(place) = self.places[usize::from(peer)][class as usize] else { return };
        let lends = self.lendable > 0;
        self.update(place, |lane| {
            lane.promised = lane.promised.saturating_sub(1);
            lane.is_borrowing |= lends && lane.promised <= lane.untold;
        });
    }

    /// Takes back credits that a lane had no use for.
    pub fn take_back(&mut self, peer: NodeId, grant: Grant) {
        for (class, count) in [(Class::Reply, grant.replies), (Class::Request, grant.requests)] {
            let place = self.places[usize::from(peer)][class as usize];
            let Some(place) = place.filter(|_| count > 0) else { continue };
            self.update(place, |lane| {
                lane.promised = lane.promised.saturating_sub(u32::from(count) + lane.untold);
                (lane.untold, lane.is_borrowing) = (0, false);
            });
        }
    }

    /// The most that a lane is promised.
    fn window(&self, lane: &Lane) -> u32 {
        self.floor + if lane.is_borrowing { self.lendable / self.borrowers } else { 0 }
    }

    /// Promises the posted buffers that are still unspoken for. Replies come first: they end calls
    /// and so free buffers, whereas a request may need more buffers before it frees its own.
    pub fn share_out(&mut self) {
        for class in [Class::Reply, Class::Request] {
            for turn in 0..self.listed.len() {
                let lane = &self.lanes[self.listed[turn]];
                if lane.connected && lane.class == class {
                    let most = lane.promised.max(self.floor) + self.lendable - self.lent;
                    let due = self.window(lane).min(most).saturating_sub(lane.promised);
                    let more = due.min(self.stock.posted.saturating_sub(self.promised));
                    self.update(self.listed[turn], |lane| {
                        lane.promised += more;
                        lane.untold += more;
                    });
                }
            }
        }
    }

    /// A peer that has untold credits and knows of no more than half its window.
    pub fn starving_peer(&self) -> Option<NodeId> {
        let starves = |it: &&Lane| it.untold > 0 && it.promised <= it.untold + self.window(it) / 2;
        self.listed.iter().map(|place| &self.lanes[*place]).find(starves).map(|lane| lane.peer)
    }

    /// Ends a round. A lane that still lacks some stays listed, and the first gives up its turn.
    pub fn settle(&mut self) {
        let mut listed = std::mem::take(&mut self.listed);
        listed.retain(|place| {
            let lane = &self.lanes[*place];
            let stays = lane.connected && lane.promised < self.window(lane);
            self.lanes[*place].is_listed = stays;
            stays
        });
        let first = listed.len().min(1);
        listed.rotate_left(first);
        (self.listed, self.changed) = (listed, false);
    }

    pub fn take_grant(&mut self, peer: NodeId) -> Grant {
        let [replies, requests] = self.places[usize::from(peer)]
            .map(|place| place.map_or(0, |it| std::mem::take(&mut self.lanes[it].untold) as u16));
        Grant { tenant: self.tenant, requests, replies }
    }

    /// What a sender keeps when it gives a surplus back, if this pool lends at all.
    pub fn lending_floor(&self) -> u32 {
        if self.lendable > 0 { self.floor } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inlet_among(nodes: u16) -> Inlet {
        let names = Vec::from_iter((0..nodes).map(|it| format!("n{it}")));
        let text =
            format!("nodes = {names:?}\nfunctions.f = {{ command = ['true'], nodes = {names:?} }}");
        let plan = offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap().plan().unwrap();
        let mut inlet = Inlet::new(&plan, 0, 0, |_| true);
        inlet.stock.posted = inlet.stock.target;
        (1..nodes).for_each(|peer| inlet.set_connected(peer, true));
        inlet
    }

    /// A sender spends what it has, and gets its next credits.
    fn round(inlet: &mut Inlet, peer: NodeId, credits: u16) -> u16 {
        (0..credits).for_each(|_| inlet.spend(peer, Class::Request));
        inlet.share_out();
        let grant = inlet.take_grant(peer);
        inlet.settle();
        assert!(inlet.promised <= inlet.stock.low);
        grant.requests
    }

    #[test]
    fn a_node_without_the_tenant_s_pool_stocks_nothing() {
        for buffers in [16, 64, 1024] {
            let text = format!(
                "nodes = ['a', 'b']\ntenants.t.buffers = {buffers}\n\
                 functions.f = {{ command = ['true'], node = 'b' }}"
            );
            let plan = offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap().plan().unwrap();
            assert_eq!(Inlet::new(&plan, 0, 0, |_| true).stock, Stock::default());
        }
    }

    #[test]
    fn buffers_on_one_fabric_do_not_hide_that_another_is_short() {
        let mut inlets = [inlet_among(2), inlet_among(2)];
        (inlets[0].stock.posted, inlets[1].stock.posted) =
            (inlets[0].stock.high, inlets[1].stock.low - 1);
        assert!(Stock::of(&inlets).is_short());
        assert!(inlets[1].stock.fullness() < inlets[0].stock.fullness());
        inlets[1].stock.posted += 1;
        assert!(!Stock::of(&inlets).is_short());
    }

    #[test]
    fn a_few_lanes_divide_everything_evenly() {
        let mut inlet = inlet_among(2);
        assert_eq!([0, 128].map(|spent| round(&mut inlet, 1, spent)), [128, 128]);
    }

    #[test]
    fn a_busy_lane_among_many_borrows_shares_and_gives_back() {
        let mut inlet = inlet_among(64);
        assert_eq!([1, 2].map(|peer| round(&mut inlet, peer, 0)), [1, 1]);
        assert_eq!(round(&mut inlet, 1, 1), 131);
        assert_eq!(round(&mut inlet, 2, 1), 1, "the floor is always there");
        assert_eq!([round(&mut inlet, 1, 131), round(&mut inlet, 2, 1)], [66, 66]);
        inlet.take_back(1, Grant { requests: 65, ..Grant::default() });
        assert_eq!(round(&mut inlet, 2, 66), 131);
    }
}
