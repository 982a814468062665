//! A QP set on loan. INIT keeps the lease until the child has ended; the child uses its own copy.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use offpath_os::shm;
use offpath_os::socket::Connection;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::pool::Shared;
use crate::qp_set::QpSet;
use crate::{Done, Region, Welcome, Work};

/// How long a wait in INIT polls before it sleeps. An RNIC answers well within it.
const SPIN: Duration = Duration::from_micros(50);

/// How a handler's requests reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// From the process that opened it.
    Own,
    /// From a child, through the queues that it has inherited.
    Inherited,
    /// From a child, through its QP set's worker.
    Relayed,
}

/// What a child asks of its QP set's worker. Each is answered with a `Result<_, String>`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Errand {
    Post(usize, Work),
    Wait(usize, Duration),
    /// With the memory's descriptor.
    Register(usize),
}

pub(crate) struct Offer {
    pub qp_set: Arc<QpSet>,
    /// To the worker.
    pub line: Connection,
}

impl Offer {
    /// Closing would not do, since children have inherited the descriptor.
    pub fn hang_up(self) {
        // The worker's must be the last reference, so that its thread calls the verbs.
        drop(self.qp_set);
        let _ = rustix::net::shutdown(&self.line, rustix::net::Shutdown::Both);
    }
}

/// One of a lease's queue pairs.
pub struct Pair {
    /// Its row in the QP table.
    pub id: usize,
    /// The device's own name for it.
    pub number: u32,
    pub peer: SocketAddr,
    pub welcome: Option<Welcome>,
}

pub struct Lease {
    pool: Arc<Shared>,
    row: usize,
    offer: Option<Offer>,
    path: Path,
    /// Held from a question to its answer.
    turn: Mutex<()>,
}

impl Lease {
    pub(crate) fn new(pool: Arc<Shared>, row: usize, offer: Offer, path: Path) -> Self {
        Self { pool, row, offer: Some(offer), path, turn: Mutex::new(()) }
    }

    fn offer(&self) -> &Offer {
        self.offer.as_ref().expect("it is there until the lease is dropped")
    }

    /// In INIT, after the fork. Only now is the pool refilled, so that the child need not wait.
    pub fn assign(&self, child: u32) {
        self.pool.state().tables.assign(self.row, child);
        self.pool.refill(0);
    }

    /// Whether INIT posts and polls for the child, because the driver would not serve it.
    pub fn is_relayed(&self) -> bool {
        self.path == Path::Relayed
    }

    /// The QP set's region, and its memory to map.
    pub fn region(&self) -> (Region, BorrowedFd<'_>) {
        (self.offer().qp_set.region, self.offer().qp_set.memory.as_fd())
    }

    /// The pair that leads to the peer at `index` in the settings.
    pub fn pair(&self, index: usize) -> Option<Pair> {
        let links = &self.offer().qp_set.links;
        let (id, link) = (self.row * links.len() + index, links.get(index)?);
        Some(Pair { id, number: link.number, peer: link.peer, welcome: link.welcome })
    }

    fn ask<T: DeserializeOwned>(&self, errand: &Errand, fds: &[BorrowedFd]) -> io::Result<T> {
        let (_turn, line) = (self.turn.lock(), &self.offer().line);
        line.send(errand, fds)?;
        line.recv::<Result<T, String>>()?.0.map_err(io::Error::other)
    }

    /// Posts to [`pair`](Self::pair)`(index)`.
    pub fn post(&self, index: usize, work: Work) -> io::Result<()> {
        match self.path {
            Path::Own | Path::Inherited => self.offer().qp_set.link(index)?.post(work),
            Path::Relayed => self.ask(&Errand::Post(index, work), &[]),
        }
    }

    /// That pair's next completion, if one comes within `timeout`.
    pub fn wait(&self, index: usize, timeout: Duration) -> io::Result<Option<Done>> {
        if self.is_relayed() {
            return self.ask(&Errand::Wait(index, timeout), &[]);
        }
        let (link, began) = (self.offer().qp_set.link(index)?, Instant::now());
        loop {
            let (done, spent) = (link.poll()?, began.elapsed());
            if done.is_some() || spent >= timeout {
                return Ok(done);
            }
            match self.path {
                _ if spent < SPIN => std::hint::spin_loop(),
                Path::Own => return link.wait(timeout - spent, None),
                // Sleeping takes the kernel, which serves only the process that opened the device.
                _ => std::thread::yield_now(),
            }
        }
    }

    /// Has INIT register `length` new, zeroed bytes until the lease ends. Returns them to map.
    pub fn register(&self, length: usize) -> io::Result<(Region, OwnedFd)> {
        let memory = shm::create("offpath-region", length)?;
        Ok((self.ask(&Errand::Register(length), &[memory.as_fd()])?, memory))
    }
}

/// Only in INIT: a child leaves with `_exit`.
impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(offer) = self.offer.take() {
            offer.hang_up();
        }
        self.pool.state().tables.release(self.row);
        self.pool.released.notify_all();
    }
}
