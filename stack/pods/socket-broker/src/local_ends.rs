//! The ends that are on this kernel: their bells and taps, and whether they still exist.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use offpath_os::poll::{Interest, Poller, Token};
use offpath_socket_memory::{Lease, Role, bell};
use rustix::event::epoll::{self, CreateFlags};

use crate::socket_watch::SocketWatch;
use crate::stalls::{Stalls, Tended};

struct LocalEnd {
    socket_watch: SocketWatch,
    end: Tended,
}

struct Bench {
    lease: Lease,
    bell: OwnedFd,
    tap: OwnedFd,
    local_ends: [Option<LocalEnd>; 2],
    has_hung_up: bool,
}

pub struct LocalEnds {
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

impl LocalEnds {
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

    pub fn add(&mut self, lease: Lease, socket_watch: SocketWatch, end: Tended) -> io::Result<()> {
        let (role, cookie, slot) =
            (end.endpoint.role(), end.whereabouts.cookie, lease.slot as usize);
        self.poller.add(&socket_watch, Token::new(self.hang_up, slot), Interest::InputEdge)?;
        let local_end = Some(LocalEnd { socket_watch, end });
        if let Some(bench) = self.benches.get_mut(&lease.slot) {
            // Both ends are here, so they ring each other.
            self.poller.remove(&bench.bell);
            bench.local_ends[role as usize] = local_end;
        } else {
            let (bell, tap) = (bell::create()?, epoll::create(CreateFlags::CLOEXEC)?);
            let mut bench =
                Bench { lease, bell, tap, local_ends: [None, None], has_hung_up: false };
            if let Some(relay) = self.relay {
                let edge = [Interest::InputEdge, Interest::OutputEdge][role.other() as usize];
                self.poller.add(&bench.bell, Token::new(relay, slot), edge)?;
            }
            bench.local_ends[role as usize] = local_end;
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
        bench.local_ends[role as usize] = None;
        if bench.local_ends.iter().all(Option::is_none) {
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
            let here =
                Role::BOTH.into_iter().filter(|&role| bench.local_ends[role as usize].is_some());
            here.for_each(|role| bell::ring(&bench.bell, role));
        }
    }

    pub fn has_both(&self, slot: u32) -> bool {
        self.benches.get(&slot).is_some_and(|bench| bench.local_ends.iter().all(Option::is_some))
    }

    /// Looks at a connection at once, as a program may be waiting for it to return.
    pub fn hasten(&mut self, slot: u32) {
        if let Some(bench) = self.benches.get(&slot) {
            self.stalls.wake(slot, bench.bell.as_fd());
            self.stalls.next_round = 0;
        }
    }

    fn local_end(&self, lease: Lease, role: Role) -> Option<(&Bench, &LocalEnd)> {
        let bench = self.benches.get(&lease.slot).filter(|bench| bench.lease == lease)?;
        Some((bench, bench.local_ends[role as usize].as_ref()?))
    }

    /// Whether a peer may still join this end.
    pub fn is_open(&self, lease: Lease, role: Role) -> bool {
        self.local_end(lease, role)
            .is_some_and(|(_, it)| !it.end.endpoint.is_returning() && it.socket_watch.is_open())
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
            let Some((bench, LocalEnd { socket_watch, end })) = self.local_end(lease, role) else {
                continue;
            };
            let may_be_gone = is_thorough || bench.has_hung_up || end.endpoint.is_returning();
            if end.endpoint.signs().has_left.is_raised() || (may_be_gone && !socket_watch.exists())
            {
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
                && bench
                    .local_ends
                    .iter()
                    .flatten()
                    .any(|local_end| Stalls::has_news(&local_end.end))
            {
                self.stalls.wake(slot, bench.bell.as_fd());
                // A program may be waiting for its connection to return.
                if bench
                    .local_ends
                    .iter()
                    .flatten()
                    .any(|local_end| local_end.end.endpoint.is_returning())
                {
                    self.stalls.next_round = 0;
                }
            }
        }
    }

    pub fn look_for_stalls(&mut self) {
        for slot in self.stalls.begin_round() {
            if let Some(Bench { bell, local_ends, .. }) = self.benches.get_mut(&slot) {
                let mut ends = Vec::from_iter(
                    local_ends.iter_mut().flatten().map(|local_end| &mut local_end.end),
                );
                self.stalls.maintain(slot, bell.as_fd(), &mut ends);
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
