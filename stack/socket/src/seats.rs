//! The ends that are on this kernel: their bells and taps, and whether they still exist.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use offpath_os::poll::{Interest, Poller, Token};
use offpath_socket_memory::{Lease, Role, bell};
use rustix::event::epoll::{self, CreateFlags};

use crate::stalls::{Stalls, Tended};
use crate::witness::Witness;

struct Seat {
    witness: Witness,
    end: Tended,
}

struct Bench {
    lease: Lease,
    bell: OwnedFd,
    tap: OwnedFd,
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
    /// The order in which they are looked at. It may name some that have gone.
    rota: VecDeque<(Lease, Role)>,
    pub stalls: Stalls,
}

impl Seats {
    pub fn new(poller: Poller, hang_up: u32, relay: Option<u32>, stalls: Stalls) -> Self {
        let (benches, by_cookie, rota) = Default::default();
        Self { poller, hang_up, relay, benches, by_cookie, rota, stalls }
    }

    pub fn is_empty(&self) -> bool {
        self.benches.is_empty()
    }

    pub fn leases(&self) -> impl Iterator<Item = Lease> {
        self.benches.values().map(|bench| bench.lease)
    }

    pub fn add(&mut self, lease: Lease, witness: Witness, end: Tended) -> io::Result<()> {
        let (role, cookie, slot) =
            (end.endpoint.role(), end.whereabouts.cookie, lease.slot as usize);
        self.poller.add(&witness, Token::new(self.hang_up, slot), Interest::InputEdge)?;
        let seat = Some(Seat { witness, end });
        if let Some(bench) = self.benches.get_mut(&lease.slot) {
            // Both ends are here, so they ring each other.
            self.poller.remove(&bench.bell);
            bench.seats[role as usize] = seat;
        } else {
            let (bell, tap) = (bell::create()?, epoll::create(CreateFlags::CLOEXEC)?);
            let mut bench = Bench { lease, bell, tap, seats: [None, None], has_hung_up: false };
            if let Some(relay) = self.relay {
                let edge = [Interest::InputEdge, Interest::OutputEdge][role.other() as usize];
                self.poller.add(&bench.bell, Token::new(relay, slot), edge)?;
            }
            bench.seats[role as usize] = seat;
            self.benches.insert(lease.slot, bench);
        }
        self.stalls.wake(lease.slot, self.benches[&lease.slot].bell.as_fd());
        self.by_cookie.insert(cookie, (lease, role));
        self.rota.push_back((lease, role));
        Ok(())
    }

    /// Removes the end that this socket had, if it had one.
    pub fn remove(&mut self, cookie: u64) -> Option<(Lease, Role)> {
        let (lease, role) = self.by_cookie.remove(&cookie)?;
        let bench = self.benches.get_mut(&lease.slot)?;
        bench.seats[role as usize] = None;
        if bench.seats.iter().all(Option::is_none) {
            self.poller.remove(&bench.bell);
            self.stalls.forget(lease.slot, bench.bell.as_fd());
            self.benches.remove(&lease.slot);
        }
        Some((lease, role))
    }

    pub fn bell_and_tap(&self, slot: u32) -> Option<[BorrowedFd<'_>; 2]> {
        self.benches.get(&slot).map(|bench| [bench.bell.as_fd(), bench.tap.as_fd()])
    }

    /// Wakes the ends of a connection that are here.
    pub fn ring(&self, slot: u32) {
        if let Some(bench) = self.benches.get(&slot) {
            let here = Role::BOTH.into_iter().filter(|&role| bench.seats[role as usize].is_some());
            here.for_each(|role| bell::ring(&bench.bell, role));
        }
    }

    fn seat(&self, lease: Lease, role: Role) -> Option<(&Bench, &Seat)> {
        let bench = self.benches.get(&lease.slot).filter(|bench| bench.lease == lease)?;
        Some((bench, bench.seats[role as usize].as_ref()?))
    }

    /// Whether a peer may still join this end.
    pub fn is_open(&self, lease: Lease, role: Role) -> bool {
        self.seat(lease, role)
            .is_some_and(|(_, it)| !it.end.endpoint.is_returning() && it.witness.is_open())
    }

    pub fn note_hang_up(&mut self, slot: u32) {
        self.benches.entry(slot).and_modify(|bench| bench.has_hung_up = true);
    }

    /// Gives those of the next `count` ends that are gone. Asking the kernel takes microseconds, so
    /// unless it `is_thorough` it asks only after a hang-up or a return.
    pub fn sweep(&mut self, count: usize, is_thorough: bool) -> Vec<(Lease, Role)> {
        let mut gone = Vec::new();
        for _ in 0..count.min(self.rota.len()) {
            let Some((lease, role)) = self.rota.pop_front() else { break };
            let Some((bench, Seat { witness, end })) = self.seat(lease, role) else { continue };
            let may_be_gone = is_thorough || bench.has_hung_up || end.endpoint.is_returning();
            if end.endpoint.signs().has_left.is_raised() || (may_be_gone && !witness.exists()) {
                gone.extend(self.remove(end.whereabouts.cookie));
            } else {
                self.rota.push_back((lease, role));
            }
        }
        gone
    }

    /// Idle connections have been rung.
    pub fn hear_bells(&mut self) {
        for slot in self.stalls.hear() {
            if let Some(bench) = self.benches.get(&slot)
                && bench.seats.iter().flatten().any(|seat| Stalls::has_news(&seat.end))
            {
                self.stalls.wake(slot, bench.bell.as_fd());
                // A program may be waiting for its connection to return.
                if bench.seats.iter().flatten().any(|seat| seat.end.endpoint.is_returning()) {
                    self.stalls.next_round = 0;
                }
            }
        }
    }

    pub fn look_for_stalls(&mut self) {
        for slot in self.stalls.begin_round() {
            if let Some(Bench { bell, seats, .. }) = self.benches.get_mut(&slot) {
                let mut ends = Vec::from_iter(seats.iter_mut().flatten().map(|seat| &mut seat.end));
                self.stalls.tend(slot, bell.as_fd(), &mut ends);
            }
        }
    }

    pub fn clear(&mut self) {
        Vec::from_iter(self.by_cookie.keys().copied())
            .into_iter()
            .for_each(|it| _ = self.remove(it));
        self.rota.clear();
    }
}
