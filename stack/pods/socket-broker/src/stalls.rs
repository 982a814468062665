//! Looks out for input that nobody reads, and returns its connection to the kernel.
//!
//! The reader may be waiting or reading with system calls of its own, which the library cannot see.
//! Or it is only slow, and then its connection will come back. A connection that is in use is
//! looked at in rounds. One that is idle costs nothing until its bell rings.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Events, Interest, Poller, Token};
use offpath_os::tcp::Counters;
use offpath_socket_memory::{Endpoint, Role, bell, lock};
use rustix::net::sockopt::socket_cookie;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

const ROUND: Nanos = 25 * MILLISECOND;

/// Where an end's socket was when it asked for its slot.
#[derive(Clone, Copy)]
pub struct Whereabouts {
    pub process: Option<Pid>,
    pub fd: i32,
    pub cookie: u64,
}

impl Whereabouts {
    /// This takes the right to trace the process.
    fn fetch(&self) -> Option<OwnedFd> {
        let process = pidfd_open(self.process?, PidfdFlags::empty()).ok()?;
        let socket = pidfd_getfd(process, self.fd, PidfdGetfdFlags::empty()).ok()?;
        (socket_cookie(&socket) == Ok(self.cookie)).then_some(socket)
    }
}

/// An end on this kernel.
pub struct Tended {
    pub endpoint: Endpoint,
    pub whereabouts: Whereabouts,
    /// How much had arrived at the last look.
    arrived: u64,
    /// How much it had read when input was first seen to wait, and when that was.
    waiting: Option<(u64, Nanos)>,
}

impl Tended {
    pub fn new(endpoint: Endpoint, whereabouts: Whereabouts) -> Self {
        Self { endpoint, whereabouts, arrived: 0, waiting: None }
    }

    fn has_work(&self) -> bool {
        let it = &self.endpoint;
        let may_stall = it.unread() > 0 && !it.signs().returning.is_raised();
        it.is_current() && (may_stall || it.must_move())
    }

    /// Returns whether it is in use.
    fn maintain(&mut self, bell: BorrowedFd, now: Nanos, limit: Nanos) -> bool {
        let it = &self.endpoint;
        let has_moved = std::mem::replace(&mut self.arrived, it.arrived()) != self.arrived;
        if !self.has_work() {
            self.waiting = None;
            return has_moved;
        }
        let ring = || Role::BOTH.into_iter().for_each(|role| bell::ring(bell, role));
        self.waiting.take_if(|(consumed, _)| *consumed != it.consumed() || it.unread() == 0);
        let (_, since) = *self.waiting.get_or_insert((it.consumed(), now));
        if (now - since >= limit || it.is_returning())
            && !it.signs().returning.is_raised()
            && let Ok(_held) = lock::borrow(&it.end().read_lock)
        {
            it.signs().returning.raise();
            ring();
        }
        // The writer does this itself at its next call, but that may be long in coming.
        if it.must_move()
            && let Some(socket) = self.whereabouts.fetch()
            && Counters::of(&socket).is_some_and(|kernel| kernel.is_established())
            && let Ok(_held) = lock::borrow(&it.end().write_lock)
        {
            let before = it.unread_by_peer();
            let _ = it.move_to_kernel(socket.as_fd(), || ());
            if it.unread_by_peer() != before || !it.must_move() {
                ring();
            }
        }
        true
    }
}

pub struct Stalls {
    /// Has the bells of the idle connections.
    idle: Poller,
    /// By slot.
    busy: HashSet<u32>,
    limit: Nanos,
    pub next_round: Nanos,
}

impl Stalls {
    /// Events for `token` must be passed to [`hear`](Self::hear).
    pub fn new(limit: Duration, poller: &Poller, token: Token) -> io::Result<Self> {
        let idle = Poller::new()?;
        poller.add(&idle, token, Interest::Input)?;
        Ok(Self { idle, busy: HashSet::new(), limit: clock::nanos(limit), next_round: NEVER })
    }

    /// Looks at the connection from the next round on.
    pub fn wake(&mut self, slot: u32, bell: BorrowedFd) {
        self.idle.remove(bell);
        self.busy.insert(slot);
        self.next_round = self.next_round.min(clock::now() + ROUND);
    }

    pub fn forget(&mut self, slot: u32, bell: BorrowedFd) {
        self.idle.remove(bell);
        self.busy.remove(&slot);
    }

    /// The slots whose bells have rung.
    pub fn hear(&self) -> Vec<u32> {
        let mut events = Events::default();
        let _ = self.idle.wait(&mut events, Some(Duration::ZERO));
        std::iter::from_fn(|| events.pop()).map(|event| event.token.index).collect()
    }

    /// Whether an idle connection's ring was more than that of being added to the poller.
    pub fn has_news(end: &Tended) -> bool {
        end.endpoint.arrived() != end.arrived || end.has_work()
    }

    /// The slots that are to be given to [`maintain`](Self::maintain) now.
    pub fn begin_round(&mut self) -> Vec<u32> {
        self.next_round = NEVER;
        self.busy.drain().collect()
    }

    pub fn maintain(&mut self, slot: u32, bell: BorrowedFd, ends: &mut [&mut Tended]) {
        let now = clock::now();
        let mut is_busy = false;
        for end in ends.iter_mut() {
            is_busy |= end.maintain(bell, now, self.limit);
        }
        if !is_busy {
            // Adding the bell counts as a ring, so input that comes meanwhile is not missed.
            ends.iter()
                .filter(|it| it.endpoint.is_current())
                .for_each(|it| it.endpoint.ask_for_data());
            is_busy =
                self.idle.add(bell, Token::new(0, slot as usize), Interest::BothEdges).is_err();
        }
        if is_busy {
            self.busy.insert(slot);
            self.next_round = now + ROUND;
        }
    }
}
