//! The channel made of rings in shared memory.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use offpath_os::poll::Event;
use offpath_os::shm::{self, Mapping};
use offpath_ring::{Duplex, Side, words_needed};
use offpath_wire::Descriptor;

use crate::{Broken, Channel, Doorbell};

/// Small enough to stay in cache; a burst beyond it waits in the sender's backlog.
const CAPACITY: usize = 256;
const BYTES: usize = 8 * words_needed(2, CAPACITY);

pub(crate) fn create_memory() -> io::Result<OwnedFd> {
    shm::create("offpath-ring", BYTES)
}

pub(crate) struct RingChannel {
    rings: Duplex<Mapping, 2>,
    bell: Doorbell,
    backlog: VecDeque<[u64; 2]>,
}

impl RingChannel {
    pub fn new(bell: Doorbell, memory: OwnedFd, side: Side) -> io::Result<Self> {
        let rings = Duplex::new(Mapping::new(memory, BYTES)?, CAPACITY, side);
        Ok(Self { rings, bell, backlog: VecDeque::new() })
    }
}

impl Channel for RingChannel {
    fn send(&mut self, descriptor: Descriptor) {
        let entry = descriptor.encode().map(u64::to_le);
        if !(self.backlog.is_empty() && self.rings.push(entry)) {
            self.backlog.push_back(entry);
        }
    }

    fn flush(&mut self) {
        while self.backlog.pop_front_if(|entry| self.rings.push(*entry)).is_some() {}
        if self.rings.flush() {
            self.bell.ring();
        }
    }

    fn recv(&mut self) -> Result<Option<Descriptor>, Broken> {
        match self.rings.pop() {
            Some(entry) => Ok(Some(Descriptor::decode(entry.map(u64::from_le))?)),
            None if self.bell.is_closed() => Err(Broken::Closed),
            None => Ok(None),
        }
    }

    fn backlog(&self) -> usize {
        self.backlog.len()
    }

    fn arm(&mut self) -> bool {
        let wants_room = !self.backlog.is_empty();
        self.rings.arm(wants_room)
            && !self.bell.is_closed()
            && !(wants_room && self.rings.unread() < CAPACITY)
    }

    fn disarm(&mut self) {
        self.rings.disarm();
    }

    fn notify(&mut self, event: Event) {
        self.bell.notify(event);
    }
}
