//! A receive queue for each lane, and the buffers that wait to be posted to it.

use std::collections::BTreeMap;
use std::io;

use offpath_doca::Device;
use offpath_doca::rdma::{Capacity, Nic, Path, Queue};
use offpath_wire::TenantId;

use super::regions::Regions;
use crate::rdma::Lane;
use crate::{SEND_DEPTH, Setup, Span};

/// What a posted receive stands for. The control lane's have room for a header alone.
pub(super) type Posted = (Lane, Option<Span>);

struct Stock {
    queue: Queue<Posted>,
    unposted: Vec<Option<Span>>,
    is_changed: bool,
}

pub(super) struct Queues {
    pub nic: Nic<Posted>,
    pub regions: Regions,
    stocks: BTreeMap<Lane, Stock>,
    /// The lanes that have something to post, or sends to flush.
    changed: Vec<Lane>,
    connections: u16,
    sends: u32,
}

impl Queues {
    pub fn open(device: &Device, path: Path, queue_pairs: u16, setup: &Setup) -> io::Result<Self> {
        // The link to this node itself has both its ends here, and DOCA may still be taking down
        // a link while its successor comes up.
        let connections = 2 * (setup.nodes + 1) * usize::from(queue_pairs);
        let mut queues = Self {
            nic: Nic::new(device, path)?,
            regions: Regions::open(device, &setup.regions)?,
            stocks: BTreeMap::new(),
            changed: Vec::new(),
            connections: u16::try_from(connections).unwrap_or(u16::MAX),
            sends: (2 * setup.nodes * SEND_DEPTH) as u32,
        };
        queues.add(None, setup.nodes * SEND_DEPTH)?;
        (0..setup.nodes * SEND_DEPTH).for_each(|_| queues.post((None, None)));
        for region in &setup.regions {
            // The transport posts less than half of a pool.
            queues
                .add(Some(region.tenant), (region.layout.buffers as usize / 2).max(SEND_DEPTH))?;
        }
        Ok(queues)
    }

    fn add(&mut self, lane: Lane, receives: usize) -> io::Result<()> {
        let Self { connections, sends, .. } = *self;
        let capacity = Capacity { connections, sends, receives: receives as u32 };
        let queue = Queue::start(&self.nic, capacity)?;
        self.stocks.insert(lane, Stock { queue, unposted: Vec::new(), is_changed: false });
        Ok(())
    }

    /// Those that have a queue so far.
    pub fn tenants(&self) -> Vec<TenantId> {
        self.stocks.keys().flatten().copied().collect()
    }

    /// The queue for a lane's connections. A tenant with no pool here gets one only to send on.
    pub fn of(&mut self, lane: Lane) -> io::Result<&Queue<Posted>> {
        if !self.stocks.contains_key(&lane) {
            self.add(lane, 1)?;
        }
        Ok(&self.stocks[&lane].queue)
    }

    fn change(&mut self, lane: Lane) -> &mut Stock {
        let stock = self.stocks.get_mut(&lane).expect("every lane in use has a queue");
        if !std::mem::replace(&mut stock.is_changed, true) {
            self.changed.push(lane);
        }
        stock
    }

    /// Has the next flush ring a lane's doorbell, and post what was waiting for room on it.
    pub fn touch(&mut self, lane: Lane) {
        self.change(lane);
    }

    pub fn post(&mut self, (lane, span): Posted) {
        self.change(lane).unposted.push(span);
    }

    pub fn post_span(&mut self, span: Span) {
        self.post((Some(span.region), Some(span)));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        // The control lane goes last, since its sends may carry credits for the others' buffers.
        self.changed.sort_unstable();
        while let Some(lane) = self.changed.pop() {
            let stock = self.stocks.get_mut(&lane).expect("only lanes with a queue are listed");
            while let Some(&span) = stock.unposted.last()
                && stock.queue.receive(span.map(|span| self.regions.range(span)), (lane, span))?
            {
                stock.unposted.pop();
            }
            stock.queue.flush();
            stock.is_changed = false;
        }
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.stocks.values().any(|stock| stock.queue.has_failed())
    }

    /// Starts afresh those that have failed. Their buffers come back as events.
    pub fn restart(&mut self) -> io::Result<()> {
        for lane in Vec::from_iter(self.stocks.keys().copied()) {
            if self.stocks[&lane].queue.has_failed() {
                self.change(lane).queue.restart()?;
            }
        }
        Ok(())
    }
}
