//! A pair of single-producer rings in shared words, and the protocol that decides when to ring a
//! doorbell: only when the other side sleeps, and never too late.
//!
//! ```
//! use std::sync::{Arc, atomic::AtomicU64};
//! use offpath_ring::{Duplex, Side, words_needed};
//!
//! let words: Arc<[AtomicU64]> = (0..words_needed(2, 8)).map(|_| AtomicU64::new(0)).collect();
//! let mut left = Duplex::<_, 2>::new(words.clone(), 8, Side::First);
//! let mut right = Duplex::<_, 2>::new(words, 8, Side::Second);
//!
//! assert!(right.arm(false), "nothing to read, so it may sleep");
//! assert!(left.push([1, 2]));
//! assert!(left.flush(), "it sleeps, so ring its doorbell");
//! assert_eq!(right.pop(), Some([1, 2]));
//! ```
//!
//! Each side keeps its own positions in private memory. Whatever the other side writes to the
//! shared words, it can only make up entries or make the ring look full.
#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU64, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, fence};

/// Words between fields that different cores write: two cache lines, as prefetchers work in pairs.
const APART: usize = 16;
/// How far each side has read, then what each side waits for.
const CONTROL_WORDS: usize = 4 * APART;

const WAITS_FOR_ENTRY: u64 = 1;
const WAITS_FOR_PROGRESS: u64 = 2;

/// A slot is a stamp and an entry. With the stamp beside the entry, and no shared tail, a message
/// costs the reader one cache miss instead of two.
const fn slot_words(entry_words: usize) -> usize {
    (entry_words + 1).next_power_of_two()
}

/// The zeroed words that a [`Duplex`] with `capacity` entries each way needs.
pub const fn words_needed(entry_words: usize, capacity: usize) -> usize {
    CONTROL_WORDS + 2 * capacity * slot_words(entry_words)
}

/// The two users of one memory must take different sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    First,
    Second,
    /// Reads what it writes.
    Loopback,
}

/// One side's view of both rings. Entries are `N` words.
#[derive(Debug)]
pub struct Duplex<M, const N: usize> {
    memory: M,
    capacity: u64,
    ours: usize,
    theirs: usize,
    pushed: u64,
    popped: u64,
    /// How many of our entries the peer had read when we last looked.
    consumed: u64,
    /// What has happened since the last flush that a sleeping peer may be waiting for.
    news: u64,
    armed: bool,
}

impl<M: Deref<Target = [AtomicU64]>, const N: usize> Duplex<M, N> {
    /// # Panics
    /// If `capacity` is not a power of two or `memory` is too short for it.
    pub fn new(memory: M, capacity: usize, side: Side) -> Self {
        assert!(capacity.is_power_of_two() && memory.len() >= words_needed(N, capacity));
        let (ours, theirs) = match side {
            Side::First => (0, 1),
            Side::Second => (1, 0),
            Side::Loopback => (0, 0),
        };
        let capacity = capacity as u64;
        Self {
            memory,
            capacity,
            ours,
            theirs,
            pushed: 0,
            popped: 0,
            consumed: 0,
            news: 0,
            armed: false,
        }
    }

    fn read_position(&self, side: usize) -> &AtomicU64 {
        &self.memory[side * APART]
    }

    fn waits_for(&self, side: usize) -> &AtomicU64 {
        &self.memory[(2 + side) * APART]
    }

    #[inline]
    fn slot(&self, writer: usize, position: u64) -> &[AtomicU64] {
        let index = writer as u64 * self.capacity + (position & (self.capacity - 1));
        &self.memory[CONTROL_WORDS + index as usize * slot_words(N)..][..=N]
    }

    /// Makes an entry visible to the peer. Returns false if the ring is full.
    #[inline]
    #[must_use]
    pub fn push(&mut self, entry: [u64; N]) -> bool {
        if self.pushed - self.consumed == self.capacity && self.unread() == self.capacity as usize {
            return false;
        }
        let slot = self.slot(self.ours, self.pushed);
        for (word, value) in slot[1..].iter().zip(entry) {
            word.store(value, Relaxed);
        }
        slot[0].store(self.pushed + 1, Release);
        self.pushed += 1;
        self.news |= WAITS_FOR_ENTRY;
        true
    }

    #[inline]
    fn has_entry(&self) -> bool {
        self.slot(self.theirs, self.popped)[0].load(Acquire) == self.popped + 1
    }

    /// Takes the next entry. The peer learns of that at the next [`flush`](Self::flush).
    #[inline]
    pub fn pop(&mut self) -> Option<[u64; N]> {
        if !self.has_entry() {
            return None;
        }
        let slot = self.slot(self.theirs, self.popped);
        let entry = std::array::from_fn(|word| slot[1 + word].load(Relaxed));
        self.popped += 1;
        self.news |= WAITS_FOR_PROGRESS;
        Some(entry)
    }

    /// How many pushed entries the peer has not yet finished with.
    #[inline]
    pub fn unread(&mut self) -> usize {
        if self.consumed != self.pushed {
            let claimed = self.read_position(self.theirs).load(Acquire);
            self.consumed = claimed.clamp(self.consumed, self.pushed);
        }
        (self.pushed - self.consumed) as usize
    }

    /// Ends a batch of pushes and pops. Returns true if the peer's doorbell must be rung, which
    /// happens at most once for each time that the peer arms.
    #[inline]
    #[must_use]
    pub fn flush(&mut self) -> bool {
        let news = std::mem::take(&mut self.news);
        if news == 0 {
            return false;
        }
        if news & WAITS_FOR_PROGRESS != 0 {
            self.read_position(self.ours).store(self.popped, Release);
        }
        // Pairs with the fence in `arm`: either we see the peer's flag or it sees our work.
        fence(SeqCst);
        let flag = self.waits_for(self.theirs);
        flag.load(Relaxed) & news != 0 && flag.swap(0, Relaxed) != 0
    }

    /// Asks for the doorbell when an entry arrives and, with `on_progress`, when the peer reads
    /// one. Returns false if that has already happened, and the caller must not sleep.
    #[inline]
    #[must_use]
    pub fn arm(&mut self, on_progress: bool) -> bool {
        let progress = if on_progress { WAITS_FOR_PROGRESS } else { 0 };
        self.waits_for(self.ours).swap(WAITS_FOR_ENTRY | progress, Relaxed);
        self.armed = true;
        fence(SeqCst);
        let before = (self.pushed - self.consumed) as usize;
        !(self.has_entry() || (on_progress && self.unread() != before))
    }

    /// Spares the peer the doorbell while we are awake.
    #[inline]
    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) && self.waits_for(self.ours).load(Relaxed) != 0 {
            self.waits_for(self.ours).swap(0, Relaxed);
        }
    }
}
