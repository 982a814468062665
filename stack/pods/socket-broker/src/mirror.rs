//! Keeps this side's copy of the region in step with the other's, over RDMA.

use std::collections::{BTreeSet, HashMap};
use std::io;

use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_socket_memory::{Endpoint, Lease, Role, Snapshot};

use crate::local_ends::LocalEnds;
use crate::rdma::{Note, Rdma};

enum Message {
    /// Of the end with that role, and the number of the other's question that it answers.
    State(Lease, Role, Snapshot, u32),
    /// The sender has written its last to that slot. The host says so first.
    Closed(Lease),
}

impl Message {
    const CLOSED: u64 = 2;

    fn encode(&self) -> Note {
        let head = |lease: &Lease, kind: u64| kind << 32 | u64::from(lease.slot);
        match self {
            Self::Closed(lease) => [head(lease, Self::CLOSED), lease.generation, 0, 0, 0, 0, 0, 0],
            Self::State(lease, role, it, answer) => {
                let numbers = u64::from(it.question) << 32 | u64::from(*answer);
                let head = head(lease, *role as u64);
                [
                    head,
                    lease.generation,
                    numbers,
                    it.flags,
                    it.kernel_sent,
                    it.written,
                    it.read,
                    it.taken,
                ]
            }
        }
    }

    fn decode([head, generation, numbers, flags, kernel_sent, written, read, taken]: Note) -> Self {
        let (lease, question) = (Lease { slot: head as u32, generation }, (numbers >> 32) as u32);
        let snapshot = Snapshot { flags, kernel_sent, written, read, taken, question };
        match Role::BOTH.get((head >> 32) as usize) {
            Some(role) => Self::State(lease, *role, snapshot, numbers as u32),
            None => Self::Closed(lease),
        }
    }
}

/// It stays until its slot is closed, as a program may have gone before its last bytes.
struct NearEnd {
    lease: Lease,
    endpoint: Endpoint,
    sent: Snapshot,
    /// The far end's last question, and the last that has been answered.
    heard: u32,
    answered: u32,
}

pub struct Mirror {
    rdma: Option<Rdma>,
    ends: HashMap<u32, NearEnd>,
    /// The slots that are looked at without being rung for, until the broker sleeps.
    hot: BTreeSet<u32>,
    /// Where to go on when the NIC has room again, so that every slot gets its turn.
    next: u32,
    pacer: Pacer,
    /// Those of which the other side has said [`Message::Closed`].
    pub closed: Vec<Lease>,
}

impl Mirror {
    pub fn new() -> Self {
        let (rdma, ends, hot, next, closed) = Default::default();
        Self { rdma, ends, hot, next, pacer: Pacer::new(Wait::Yield, false), closed }
    }

    pub fn connect(&mut self, rdma: Rdma) {
        self.rdma = Some(rdma);
    }

    /// Gives the connections that may have an end on the other side.
    pub fn disconnect(&mut self) -> Vec<Lease> {
        self.rdma = None;
        self.closed.clear();
        self.ends.drain().filter(|it| it.1.endpoint.is_mirrored()).map(|it| it.1.lease).collect()
    }

    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.ends.keys().copied()
    }

    pub fn add(&mut self, lease: Lease, endpoint: Endpoint, is_peer_here: bool) {
        if is_peer_here {
            endpoint.stop_mirroring();
        }
        // What the far end has sent so far has found nobody here.
        endpoint.ask_other_side();
        let (sent, heard, answered) = Default::default();
        self.ends.insert(lease.slot, NearEnd { lease, endpoint, sent, heard, answered });
        self.wake(lease.slot);
    }

    pub fn wake(&mut self, slot: u32) {
        self.hot.insert(slot);
    }

    /// Returns whether the other side could be told.
    pub fn close(&mut self, lease: Lease) -> bool {
        if self.ends.get(&lease.slot).is_some_and(|it| it.lease == lease) {
            self.ends.remove(&lease.slot);
        }
        self.rdma.as_mut().map(|it| it.send(Message::Closed(lease).encode())).is_some()
    }

    pub fn acknowledge(&self) {
        self.rdma.iter().for_each(Rdma::acknowledge);
    }

    /// Works for up to a millisecond. Returns whether the broker may sleep.
    pub fn run(&mut self, local_ends: &mut LocalEnds) -> io::Result<bool> {
        while let Some(rdma) = &self.rdma {
            if !self.closed.is_empty() {
                return Ok(false);
            }
            let is_busy = rdma.is_busy();
            let worked = self.step(local_ends)?;
            match self.pacer.next(clock::now(), worked) {
                Pace::Continue => {}
                Pace::Peek => return Ok(false),
                Pace::Sleep => {
                    let hot = self.hot.iter().filter_map(|slot| self.ends.get(slot));
                    hot.for_each(|it| it.endpoint.watch_for_peer());
                    self.rdma.iter().try_for_each(Rdma::arm)?;
                    let is_idle = !self.step(local_ends)?;
                    self.hot.retain(|_| is_busy || !is_idle);
                    return Ok(is_idle);
                }
            }
        }
        Ok(true)
    }

    fn step(&mut self, local_ends: &mut LocalEnds) -> io::Result<bool> {
        let (Some(rdma), mut notes) = (&mut self.rdma, Vec::new()) else { return Ok(false) };
        let mut worked = rdma.poll(&mut notes)?;
        for message in notes.into_iter().map(Message::decode) {
            let (lease, role, theirs, answer) = match message {
                Message::State(lease, role, theirs, answer) => (lease, role, theirs, answer),
                Message::Closed(lease) => {
                    self.closed.push(lease);
                    continue;
                }
            };
            let is_its_peer = |it: &&mut NearEnd| it.lease == lease && it.endpoint.role() != role;
            // An end that comes later asks for all of this again.
            if let Some(end) = self.ends.get_mut(&lease.slot).filter(is_its_peer) {
                if end.endpoint.apply(&theirs, || local_ends.ring(lease.slot)) {
                    local_ends.hasten(lease.slot);
                }
                end.endpoint.note_answer(answer);
                end.heard = theirs.question;
                self.hot.insert(lease.slot);
            }
        }
        for slot in Vec::from_iter(self.hot.range(self.next..).chain(self.hot.range(..self.next))) {
            if rdma.is_busy() {
                self.next = *slot;
                break;
            }
            worked |= self.ends.get_mut(slot).is_some_and(|end| end.send_news(rdma));
        }
        rdma.flush().map(|()| worked)
    }
}

impl NearEnd {
    fn send_news(&mut self, rdma: &mut Rdma) -> bool {
        let (it, now) = (&self.endpoint, self.endpoint.snapshot());
        let has_news = now.is_news_since(&self.sent) || self.heard != self.answered;
        if !has_news || !it.is_mirrored() || !it.is_current() {
            return false;
        }
        it.places_of(self.sent.written..now.written, |place| rdma.write(place));
        rdma.send(Message::State(self.lease, it.role(), now, self.heard).encode());
        (self.sent, self.answered) = (now, self.heard);
        true
    }
}
