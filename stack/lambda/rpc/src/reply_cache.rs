//! The latest calls and their replies, in bounded memory.
//!
//! Entries are numbered in order from a random start, and the oldest is overwritten. A request
//! carries a *stamp*: a number that the reply cache had reached before the request was first sent.
//! Any earlier run of it has an entry at or after its stamp. So while the reply cache reaches back
//! that far, a request that is not in it has never run; once it does not, the request is refused.
//! This needs no clock and no bound on a packet's life, and a new process honours no stamp of an
//! old one.

use std::hash::{BuildHasher, RandomState};

use crate::Failure;

/// A lambda and a call.
pub(crate) type Key = (u32, u64);

#[derive(Clone, Copy, Debug)]
enum State {
    Running,
    /// `at` counts every byte that has ever been kept.
    Replied {
        at: u64,
        len: u32,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    key: Key,
    /// The number of the entry before it in its bucket. A chain ends where the reply cache does, so
    /// nothing ever has to be unlinked.
    previous: u64,
    state: State,
}

#[derive(Debug)]
pub(crate) struct ReplyCache {
    first: u64,
    next: u64,
    entries: Vec<Entry>,
    /// The newest entry of each; as many as there can be entries, and a power of two.
    buckets: Vec<u64>,
    hasher: RandomState,
    replies: Vec<u8>,
    room: u64,
    written: u64,
}

impl ReplyCache {
    /// Memory is reserved now, and touched only as it is used.
    pub fn new(calls: usize, reply_bytes: usize) -> Self {
        let (calls, room) = (calls.next_power_of_two(), reply_bytes.max(1));
        let first = (u64::from_le_bytes(offpath_os::random()) >> 1) + 1;
        Self {
            first,
            next: first,
            entries: Vec::with_capacity(calls),
            buckets: vec![0; calls],
            hasher: RandomState::new(),
            replies: vec![0; room],
            room: room as u64,
            written: 0,
        }
    }

    #[inline]
    pub fn stamp(&self) -> u64 {
        self.next
    }

    /// Whether every entry since `stamp` is still here.
    #[inline]
    pub fn reaches(&self, stamp: u64) -> bool {
        (self.next - self.entries.len() as u64..=self.next).contains(&stamp)
    }

    fn slot(&self, number: u64) -> Option<usize> {
        let is_here = self.reaches(number) && number != self.next;
        is_here.then(|| (number - self.first) as usize & (self.buckets.len() - 1))
    }

    fn bucket(&self, key: Key) -> usize {
        self.hasher.hash_one(key) as usize & (self.buckets.len() - 1)
    }

    pub fn find(&self, key: Key) -> Option<u64> {
        let mut number = self.buckets[self.bucket(key)];
        loop {
            let entry = &self.entries[self.slot(number)?];
            if entry.key == key {
                return Some(number);
            }
            number = entry.previous;
        }
    }

    pub fn open(&mut self, key: Key) -> u64 {
        let (number, bucket) = (self.next, self.bucket(key));
        let previous = std::mem::replace(&mut self.buckets[bucket], number);
        let entry = Entry { key, previous, state: State::Running };
        let slot = (number - self.first) as usize & (self.buckets.len() - 1);
        match self.entries.get_mut(slot) {
            Some(oldest) => *oldest = entry,
            None => self.entries.push(entry),
        }
        self.next += 1;
        number
    }

    pub fn close(&mut self, number: u64, outcome: Result<&[u8], Failure>) {
        let Some(slot) = self.slot(number) else { return };
        self.entries[slot].state = outcome.map_or_else(State::Failed, |reply| self.keep(reply));
    }

    fn keep(&mut self, reply: &[u8]) -> State {
        let len = reply.len() as u64;
        if len > self.room {
            return State::Failed(Failure::Forgotten);
        }
        if self.written % self.room + len > self.room {
            self.written = self.written.next_multiple_of(self.room);
        }
        let at = self.written;
        self.replies[(at % self.room) as usize..][..reply.len()].copy_from_slice(reply);
        self.written += len;
        State::Replied { at, len: len as u32 }
    }

    /// `None` while the call is running.
    pub fn outcome(&self, number: u64, key: Key) -> Option<Result<&[u8], Failure>> {
        let entry = self.slot(number).map(|slot| &self.entries[slot]);
        match entry.filter(|entry| entry.key == key).map(|entry| entry.state) {
            Some(State::Running) => None,
            Some(State::Failed(failure)) => Some(Err(failure)),
            Some(State::Replied { at, len }) if self.written - at <= self.room => {
                Some(Ok(&self.replies[(at % self.room) as usize..][..len as usize]))
            }
            _ => Some(Err(Failure::Forgotten)),
        }
    }
}
