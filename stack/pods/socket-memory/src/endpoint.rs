//! One end's view of a connection's two byte streams.
//!
//! A stream is a chain of blocks. Its writer takes each from its record if one is free there, and
//! otherwise from the arena; its reader frees each as it passes the end. An empty stream thus
//! always has room, whatever the other connections hold.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::header::Half;
use crate::{BLOCK, End, Lease, Region, Role, Signs};

const SPAN: u64 = BLOCK as u64;

/// Callers let one thread write at a time, and one read. `ring` must wake the peer.
#[derive(Debug)]
pub struct Endpoint {
    pub(crate) region: Arc<Region>,
    pub(crate) lease: Lease,
    role: Role,
    side: u32,
}

impl Endpoint {
    /// `None` if the region has no such slot or side.
    pub fn new(region: Arc<Region>, lease: Lease, role: Role, side: u32) -> Option<Self> {
        let exists = lease.slot < region.layout().slots && side < region.layout().sides;
        exists.then_some(Self { region, lease, role, side })
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The peer's view, for whoever acts in its place.
    pub(crate) fn other(&self) -> Self {
        Self { region: self.region.clone(), role: self.role.other(), ..*self }
    }

    /// Whether both ends are sure to be on one kernel.
    #[inline]
    pub fn is_on_one_kernel(&self) -> bool {
        self.region.layout().sides == 1
    }

    /// All the bytes that it has read.
    pub fn consumed(&self) -> u64 {
        self.own().read.bytes.load(Acquire)
    }

    /// False once the broker has revoked the slot, after which nothing in it is ours.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.region.is_current(self.lease)
    }

    #[inline]
    pub fn end(&self) -> &End {
        &self.own().end
    }

    #[inline]
    pub fn signs(&self) -> &Signs {
        &self.own().signs
    }

    #[inline]
    pub fn peer_signs(&self) -> &Signs {
        &self.peer().signs
    }

    /// All the bytes that the peer has written.
    #[inline]
    pub fn arrived(&self) -> u64 {
        self.peer().written.bytes.load(SeqCst)
    }

    #[inline]
    pub fn unread(&self) -> usize {
        let unread = self.arrived().wrapping_sub(self.own().read.bytes.load(Acquire));
        // More than a stream can hold: a peer that scribbles, or another thread that read on.
        if unread > (self.region.window * BLOCK) as u64 { 0 } else { unread as usize }
    }

    pub fn unread_by_peer(&self) -> usize {
        let written = self.own().written.bytes.load(Acquire);
        written.saturating_sub(self.peer().read.bytes.load(Acquire)) as usize
    }

    /// Whether a writer should be told to go on. As with TCP, a full stream must first drain by a
    /// third, so that its writer is not woken for every block.
    pub fn has_room(&self) -> bool {
        self.is_worth_waking(self.blocks_held())
            && (self.has_record_block() || self.region.free_blocks(self.side).next().is_some())
    }

    /// Asks for a ring at the next input. Look at [`unread`](Self::unread) again afterwards.
    pub fn ask_for_data(&self) {
        self.signs().asked_data.fetch_add(1, SeqCst);
    }

    /// Likewise for [`has_room`](Self::has_room).
    pub fn ask_for_room(&self) {
        self.signs().asked_room.fetch_add(1, SeqCst);
    }

    /// Appends as much as fits. Up to a block of it appears to the reader all at once.
    #[inline]
    pub fn write<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>, ring: impl Fn()) -> usize {
        let start = self.end().written.load(Relaxed);
        let (mut position, mut shown) = (start, start);
        let show = |position| {
            self.end().written.store(position, Relaxed);
            self.own().written.bytes.store(position, SeqCst);
            answer(&self.peer_signs().asked_data, &self.end().answered_data, &ring);
        };
        let mut last = &[][..];
        'parts: for mut part in parts {
            while !part.is_empty() {
                if position.wrapping_sub(shown) >= SPAN {
                    show(position);
                    shown = position;
                }
                let Some(block) = self.block_for_writing(position / SPAN) else { break 'parts };
                let offset = (position % SPAN) as usize;
                let (now, later) = part.split_at(part.len().min(BLOCK - offset));
                self.region.copy_in(block, offset, now);
                (position, last, part) = (position.wrapping_add(now.len() as u64), now, later);
            }
        }
        if position != shown {
            self.own().written.preview.offer(position.wrapping_sub(last.len() as u64), last);
            show(position);
        }
        position.wrapping_sub(start) as usize
    }

    /// Copies input from `skip` bytes in, up to the end of a block, and leaves it unread.
    #[inline]
    pub fn peek(&self, skip: usize, into: &mut [MaybeUninit<u8>]) -> usize {
        let position = self.own().read.bytes.load(Relaxed).wrapping_add(skip as u64);
        let offset = (position % SPAN) as usize;
        let len = into.len().min(self.unread().saturating_sub(skip)).min(BLOCK - offset);
        if len > 0 && !self.peer().written.preview.take(position, &mut into[..len]) {
            let block = self.block(self.role.other(), position / SPAN);
            self.region.copy_out(block, offset, &mut into[..len]);
        }
        len
    }

    /// Passes over `count` bytes of input, which have arrived.
    #[inline]
    pub fn consume(&self, count: usize, ring: impl Fn()) {
        let read = &self.own().read;
        let from = read.bytes.load(Relaxed);
        let to = from.wrapping_add(count as u64);
        if from / SPAN == to / SPAN {
            return read.bytes.store(to, Release);
        }
        for number in from / SPAN..to / SPAN {
            let block = self.block(self.role.other(), number);
            if block < self.region.layout().arena as usize {
                self.region.give_back(self.lease.slot, block);
            } else {
                read.record_blocks.fetch_add(1, Release);
            }
        }
        read.bytes.store(to, SeqCst);
        if self.is_worth_waking(self.arrived().div_ceil(SPAN).wrapping_sub(to / SPAN)) {
            answer(&self.peer_signs().asked_room, &self.end().answered_room, ring);
        }
    }

    #[inline]
    fn block_for_writing(&self, number: u64) -> Option<usize> {
        if number != self.end().blocks.load(Relaxed) {
            return Some(self.block(self.role, number));
        }
        let (end, layout) = (self.end(), self.region.layout());
        let map = self.region.block_map(self.lease.slot, self.role);
        let held = self.blocks_held();
        if held >= map.len() as u64 {
            return None;
        }
        let block = if self.has_record_block() {
            let turn = end.record_blocks.fetch_add(1, Relaxed) % u64::from(layout.record);
            layout.record_start(self.lease.slot, self.role) + turn as usize
        } else {
            self.region.borrow(self.lease.slot, self.side)?
        };
        map[(number % map.len() as u64) as usize].store(block as u32, Relaxed);
        end.blocks.store(number + 1, Relaxed);
        Some(block)
    }

    /// Whatever the map says, this is a block of the arena or of the writer's own record.
    #[inline]
    pub(crate) fn block(&self, writer: Role, number: u64) -> usize {
        let (layout, map) = (self.region.layout(), self.region.block_map(self.lease.slot, writer));
        let block = map[(number % map.len() as u64) as usize].load(Relaxed) as usize;
        let record = layout.record_start(self.lease.slot, writer);
        let is_allowed = block < layout.arena as usize
            || (record..record + layout.record as usize).contains(&block);
        if is_allowed { block } else { record }
    }

    fn blocks_held(&self) -> u64 {
        let passed = self.peer().read.bytes.load(SeqCst) / SPAN;
        self.end().blocks.load(Relaxed).saturating_sub(passed)
    }

    fn has_record_block(&self) -> bool {
        let freed = self.peer().read.record_blocks.load(Acquire);
        self.end().record_blocks.load(Relaxed).saturating_sub(freed)
            < u64::from(self.region.layout().record)
    }

    fn is_worth_waking(&self, blocks_held: u64) -> bool {
        blocks_held <= 2 * self.region.window as u64 / 3
    }

    #[inline]
    pub(crate) fn own(&self) -> &Half {
        &self.region.header(self.lease.slot).halves[self.role as usize]
    }

    #[inline]
    pub(crate) fn peer(&self) -> &Half {
        &self.region.header(self.lease.slot).halves[self.role.other() as usize]
    }
}

/// Rings once for all the requests so far. A process that is killed halfway has rung, or leaves
/// the requests standing.
#[inline]
pub(crate) fn answer(asked: &AtomicU32, answered: &AtomicU32, ring: impl Fn()) {
    let asked = asked.load(SeqCst);
    if asked != answered.load(Relaxed) {
        ring();
        answered.store(asked, Relaxed);
    }
}

#[cfg(test)]
mod tests;
