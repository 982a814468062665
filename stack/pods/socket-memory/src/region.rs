//! A pod's shared memory: the arena's owner table, the slots' headers, then all the blocks.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use offpath_os::shm::Mapping;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};

use crate::header::Header;
use crate::{Role, Signs};

/// The unit of records and of the arena, in bytes.
pub const BLOCK: usize = 32 << 10;

/// Sizes are in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// How many connections it holds.
    pub slots: u32,
    /// What each direction of a connection has to itself. At least two.
    pub record: u32,
    pub arena: u32,
    /// How much of the arena one direction may hold.
    pub quota: u32,
    /// How many kernels share it. Their atomics need not work on each other, so each allocates
    /// from its own share of the arena.
    pub sides: u32,
    /// Whether each side has a copy of its own, which the brokers keep in step.
    pub is_mirrored: bool,
}

impl Layout {
    /// The most blocks that one direction can hold.
    fn window(&self) -> usize {
        self.record as usize + self.quota.min(self.arena / self.sides) as usize
    }

    fn header_size(&self) -> usize {
        let maps = 2 * self.window() * size_of::<u32>();
        (size_of::<Header>() + maps).next_multiple_of(align_of::<Header>())
    }

    fn header_at(&self, slot: u32) -> usize {
        let owners = (self.arena as usize * size_of::<u32>()).next_multiple_of(BLOCK);
        owners + slot as usize * self.header_size()
    }

    fn block_at(&self, block: usize) -> usize {
        self.header_at(self.slots).next_multiple_of(BLOCK) + block * BLOCK
    }

    /// The first block of a record. The arena's blocks come before those of all records.
    pub(crate) fn record_start(&self, slot: u32, writer: Role) -> usize {
        self.arena as usize + (2 * slot as usize + writer as usize) * self.record as usize
    }

    pub fn size(&self) -> usize {
        self.block_at(self.record_start(self.slots, Role::Client))
    }

    pub fn arena_bytes(&self) -> Range<usize> {
        self.block_at(0)..self.block_at(self.arena as usize)
    }

    /// Both of a slot's records.
    pub fn record_bytes(&self, slot: u32) -> Range<usize> {
        let start = |slot| self.block_at(self.record_start(slot, Role::Client));
        start(slot)..start(slot + 1)
    }
}

/// One connection's right to a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub slot: u32,
    pub generation: u64,
}

#[derive(Debug)]
pub struct Region {
    memory: Mapping,
    layout: Layout,
    // Worked out once, as every read and write needs them.
    headers: usize,
    header_size: usize,
    blocks: usize,
    pub(crate) window: usize,
}

impl Region {
    pub fn map(memory: impl AsFd, layout: Layout) -> io::Result<Self> {
        if layout.record < 2 || layout.sides == 0 {
            return Err(io::Error::other("a record needs two blocks, and a region a side"));
        }
        let memory = Mapping::new(memory, layout.size())?;
        let whole = memory.pointer(0, layout.size());
        // SAFETY: the advice changes no contents. A core dump would allocate every untouched page.
        let _ = unsafe { madvise(whole.cast(), layout.size(), Advice::LinuxDontDump) };
        let (headers, header_size) = (layout.header_at(0), layout.header_size());
        let (blocks, window) = (layout.block_at(0), layout.window());
        Ok(Self { memory, layout, headers, header_size, blocks, window })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Wipes memory that has outlived an earlier broker, which also ends that one's connections.
    pub fn wipe(&self) {
        let len = self.memory.len() * size_of::<u64>();
        // SAFETY: `pointer` checked the range, and nothing but atomics refers to it.
        unsafe { self.memory.pointer(0, len).write_bytes(0, len) }
    }

    #[inline]
    pub fn is_current(&self, lease: Lease) -> bool {
        lease.slot < self.layout.slots
            && self.header(lease.slot).generation.load(Acquire) == lease.generation
    }

    /// Starts a connection in a slot that has none.
    pub fn open(&self, slot: u32) -> Lease {
        let lease = Lease { slot, generation: u64::from_ne_bytes(offpath_os::random()) | 1 };
        self.open_as(lease);
        lease
    }

    /// Likewise, for one that has been started in the other side's copy.
    pub fn open_as(&self, Lease { slot, generation }: Lease) {
        let words = self.atomics::<AtomicU64>(self.header_at(slot), size_of::<Header>() / 8);
        words.iter().for_each(|word| word.store(0, Relaxed));
        self.header(slot).generation.store(generation, Release);
    }

    /// Makes the slot's ends fail from now on.
    pub fn revoke(&self, slot: u32) {
        self.header(slot).generation.store(0, SeqCst);
    }

    /// Takes back the blocks of a connection whose ends are gone, however they went.
    pub fn reclaim(&self, slot: u32) {
        self.revoke(slot);
        for owner in self.owners().iter().filter(|owner| owner.load(Relaxed) == slot + 1) {
            owner.store(0, Release);
        }
    }

    pub fn signs(&self, slot: u32, role: Role) -> &Signs {
        &self.header(slot).halves[role as usize].signs
    }

    /// The bytes that a connection has moved, in both directions.
    pub fn moved(&self, slot: u32) -> u64 {
        let written = self.header(slot).halves.iter().map(|half| half.written.bytes.load(Relaxed));
        written.fold(0, u64::wrapping_add)
    }

    /// How many blocks of the arena connections hold.
    pub fn lent(&self) -> usize {
        self.owners().iter().filter(|owner| owner.load(Relaxed) != 0).count()
    }

    /// Speculative allocation: a writer takes a block without asking the broker. The lowest free
    /// one is the likeliest to be in memory and in the cache.
    pub(crate) fn borrow(&self, slot: u32, side: u32) -> Option<usize> {
        let take = |owner: &AtomicU32| owner.compare_exchange(0, slot + 1, AcqRel, Relaxed).is_ok();
        self.free_blocks(side).find(|&block| take(&self.owners()[block]))
    }

    pub(crate) fn give_back(&self, slot: u32, block: usize) {
        if self.owners()[block].load(Relaxed) == slot + 1 {
            self.owners()[block].store(0, Release);
        }
    }

    pub(crate) fn free_blocks(&self, side: u32) -> impl Iterator<Item = usize> {
        let (owners, share) = (self.owners(), (self.layout.arena / self.layout.sides) as usize);
        let start = side as usize * share;
        (start..start + share).filter(|&block| owners[block].load(Acquire) == 0)
    }

    #[inline]
    pub(crate) fn header(&self, slot: u32) -> &Header {
        &self.atomics(self.header_at(slot), 1)[0]
    }

    /// Says which block holds each stretch of a stream: entry `n % len` is for the `n`th.
    #[inline]
    pub(crate) fn block_map(&self, slot: u32, writer: Role) -> &[AtomicU32] {
        let maps = self.atomics(self.header_at(slot) + size_of::<Header>(), 2 * self.window);
        &maps[writer as usize * self.window..][..self.window]
    }

    /// Where a block begins in the region.
    pub(crate) fn block_offset(&self, block: usize) -> usize {
        self.blocks + block * BLOCK
    }

    /// Likewise for a word of it.
    pub(crate) fn word_offset(&self, word: &AtomicU32) -> usize {
        word.as_ptr().addr() - self.memory.as_ptr().addr()
    }

    #[inline]
    pub(crate) fn copy_in(&self, block: usize, offset: usize, bytes: &[u8]) {
        let to = self.memory.pointer(self.blocks + block * BLOCK + offset, bytes.len());
        // SAFETY: `pointer` checked the range, and no reference into a block exists.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    pub(crate) fn copy_out(&self, block: usize, offset: usize, into: &mut [MaybeUninit<u8>]) {
        let from = self.memory.pointer(self.blocks + block * BLOCK + offset, into.len());
        // SAFETY: as in `copy_in`. A peer that writes meanwhile can only garble its own bytes.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr().cast(), into.len()) }
    }

    #[inline]
    fn header_at(&self, slot: u32) -> usize {
        self.headers + slot as usize * self.header_size
    }

    fn owners(&self) -> &[AtomicU32] {
        self.atomics(0, self.layout.arena as usize)
    }

    #[inline]
    fn atomics<T: Atomics>(&self, offset: usize, count: usize) -> &[T] {
        let first = self.memory.pointer(offset, count * size_of::<T>()).cast::<T>();
        assert!(first.is_aligned());
        // SAFETY: the range is mapped while `self` lives and is aligned, and `T` is `Atomics`.
        unsafe { std::slice::from_raw_parts(first, count) }
    }
}

/// # Safety
/// Every field is an atomic integer, so any bits are valid and may change at any time.
unsafe trait Atomics {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU32 {}
// SAFETY: likewise.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: so are all its fields.
unsafe impl Atomics for Header {}
