//! The ends that are on this kernel: their bells, and whether they still exist.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use offpath_os::poll::{Interest, Poller, Token};
use offpath_socket_memory::{Lease, Role, bell};
use rustix::net::sockopt::socket_cookie;

use crate::witness::Witness;

struct Seat {
    witness: Witness,
    cookie: u64,
}

struct Bench {
    lease: Lease,
    bell: OwnedFd,
    seats: [Option<Seat>; 2],
    has_hung_up: bool,
}

pub struct Seats {
    poller: Poller,
    /// The classes of the events for a hang-up, and for a ring that the partner must pass on.
    hang_up: u32,
    relay: Option<u32>,
    benches: HashMap<u32, Bench>,
    by_cookie: HashMap<u64, (Lease, Role)>,
    /// The order in which they are looked at.
    rota: VecDeque<(Lease, Role)>,
}

impl Seats {
    pub fn new(poller: Poller, hang_up: u32, relay: Option<u32>) -> Self {
        let (benches, by_cookie, rota) = Default::default();
        Self { poller, hang_up, relay, benches, by_cookie, rota }
    }

    pub fn count(&self) -> usize {
        self.rota.len()
    }

    pub fn leases(&self) -> impl Iterator<Item = Lease> {
        self.benches.values().map(|bench| bench.lease)
    }

    pub fn add(&mut self, lease: Lease, role: Role, socket: OwnedFd) -> io::Result<()> {
        let (cookie, witness) = (socket_cookie(&socket)?, Witness::of(socket)?);
        self.poller.add(
            &witness,
            Token::new(self.hang_up, lease.slot as usize),
            Interest::InputEdge,
        )?;
        let seat = Some(Seat { witness, cookie });
        if let Some(bench) = self.benches.get_mut(&lease.slot) {
            // Both ends are here, so they ring each other.
            self.poller.remove(&bench.bell);
            bench.seats[role as usize] = seat;
        } else {
            let mut bench =
                Bench { lease, bell: bell::create()?, seats: [None, None], has_hung_up: false };
            if let Some(relay) = self.relay {
                let edge = [Interest::InputEdge, Interest::OutputEdge][role.other() as usize];
                self.poller.add(&bench.bell, Token::new(relay, lease.slot as usize), edge)?;
            }
            bench.seats[role as usize] = seat;
            self.benches.insert(lease.slot, bench);
        }
        self.by_cookie.insert(cookie, (lease, role));
        self.rota.push_back((lease, role));
        Ok(())
    }

    pub fn find(&self, socket: &OwnedFd) -> Option<(Lease, Role)> {
        self.by_cookie.get(&socket_cookie(socket).ok()?).copied()
    }

    pub fn bell(&self, slot: u32) -> Option<BorrowedFd<'_>> {
        Some(self.benches.get(&slot)?.bell.as_fd())
    }

    /// Wakes the ends of a connection that are here.
    pub fn ring(&self, slot: u32) {
        if let Some(bench) = self.benches.get(&slot) {
            let here = Role::BOTH.into_iter().filter(|&role| bench.seats[role as usize].is_some());
            here.for_each(|role| bell::ring(&bench.bell, role));
        }
    }

    pub fn is_open(&self, lease: Lease, role: Role) -> bool {
        let bench = self.benches.get(&lease.slot).filter(|bench| bench.lease == lease);
        let seat = bench.and_then(|bench| bench.seats[role as usize].as_ref());
        seat.is_some_and(|seat| seat.witness.is_open())
    }

    pub fn note_hang_up(&mut self, slot: u32) {
        self.benches.entry(slot).and_modify(|bench| bench.has_hung_up = true);
    }

    /// Gives those of the next `count` ends that are gone. Asking the kernel takes microseconds, so
    /// it is asked only after a hang-up, or about a slot that `is_suspect`.
    pub fn sweep(&mut self, count: usize, is_suspect: impl Fn(u32) -> bool) -> Vec<(Lease, Role)> {
        let mut gone = Vec::new();
        for _ in 0..count.min(self.rota.len()) {
            let Some((lease, role)) = self.rota.pop_front() else { break };
            let Some(bench) = self.benches.get_mut(&lease.slot) else { continue };
            let may_be_gone = bench.has_hung_up || is_suspect(lease.slot);
            let Some(seat) =
                bench.seats[role as usize].take_if(|it| may_be_gone && !it.witness.exists())
            else {
                self.rota.push_back((lease, role));
                continue;
            };
            self.by_cookie.remove(&seat.cookie);
            if bench.seats.iter().all(Option::is_none) {
                self.poller.remove(&bench.bell);
                self.benches.remove(&lease.slot);
            }
            gone.push((lease, role));
        }
        gone
    }

    pub fn clear(&mut self) {
        self.benches.drain().for_each(|(_, bench)| self.poller.remove(&bench.bell));
        self.by_cookie.clear();
        self.rota.clear();
    }
}
