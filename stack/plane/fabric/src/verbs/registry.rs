//! The receive-buffer registry (NADINO §3.5.2): which buffer each posted receive stands for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use offpath_verbs::{Completion, Receive};
use offpath_wire::{Header, Malformed};

use super::nic::{MARK_BYTES, Nic};
use crate::Span;

/// Marks the id of a receive, which is its header's slot. A failed completion has no opcode.
const IS_RECEIVE: u64 = 1 << 63;

pub(super) struct Received {
    pub header: Result<Header, Malformed>,
    pub into: Option<Span>,
    pub len: u32,
}

#[derive(Default)]
struct Stock {
    vacant: Vec<usize>,
    /// Buffers that wait for a flush, or for a slot.
    unposted: Vec<Span>,
}

pub(super) struct Registry {
    nic: Arc<Nic>,
    /// By slot. The control lane's receives have no buffer.
    posted: Vec<Option<Span>>,
    /// By queue.
    stocks: Vec<Stock>,
    /// The queues that may have something to post.
    changed: Vec<usize>,
    batch: Vec<Receive>,
}

impl Registry {
    pub fn new(nic: Arc<Nic>) -> Self {
        let slots = nic.queues.iter().map(|queue| queue.slots.clone());
        let stocks = slots.clone().map(|it| Stock { vacant: it.collect(), ..Stock::default() });
        let posted = vec![None; slots.map(|slots| slots.end).max().unwrap_or(0)];
        Self { posted, stocks: stocks.collect(), changed: vec![0], batch: Vec::new(), nic }
    }

    fn change(&mut self, queue: usize) -> &mut Stock {
        if self.changed.last() != Some(&queue) {
            self.changed.push(queue);
        }
        &mut self.stocks[queue]
    }

    pub fn post(&mut self, span: Span) {
        self.change(self.nic.queue_of(Some(span.region))).unposted.push(span);
    }

    /// If `done` is a receive, even one that failed, frees its slot and returns what it held.
    pub fn take(&mut self, done: &Completion) -> Option<Received> {
        let slot = (done.id & IS_RECEIVE != 0).then_some((done.id ^ IS_RECEIVE) as usize)?;
        let (into, len) = (self.vacate(slot), done.len.saturating_sub(MARK_BYTES));
        Some(Received { header: self.nic.read_header(slot), into, len })
    }

    fn vacate(&mut self, slot: usize) -> Option<Span> {
        let into = self.posted[slot].take();
        self.change(self.nic.queue_of(into.map(|span| span.region))).vacant.push(slot);
        into
    }

    /// Posts again the buffers that a link had begun to fill. Its queue pairs must be destroyed,
    /// and their completions taken. Soft-RoCE in Linux 6.12 never flushes such a receive.
    pub fn recover(&mut self, mark: u64) {
        for slot in 0..self.posted.len() {
            if self.posted[slot].is_some() && self.nic.mark(slot).load(Relaxed) == mark {
                self.vacate(slot).into_iter().for_each(|span| self.post(span));
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        for place in self.changed.drain(..) {
            let (queue, stock) = (&self.nic.queues[place], &mut self.stocks[place]);
            while (queue.lane.is_none() || !stock.unposted.is_empty())
                && let Some(slot) = stock.vacant.pop()
            {
                self.posted[slot] = stock.unposted.pop();
                self.nic.mark(slot).store(0, Relaxed);
                let parts = [self.nic.header_range(slot), self.nic.range(self.posted[slot])];
                self.batch.push(Receive { id: IS_RECEIVE | slot as u64, parts });
            }
            queue.receives.post(&self.batch)?;
            self.batch.clear();
        }
        Ok(())
    }
}
