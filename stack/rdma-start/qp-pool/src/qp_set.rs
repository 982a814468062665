//! What one handler gets, and the verbs on it. They are the same whoever calls them.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use offpath_os::shm::{self, Mapping};
use offpath_verbs::cm::{Connections, Dialler};
use offpath_verbs::{
    Access, CompletionQueue, Device, Operation, QueuePair, Receive, Registered, Remote, Send, Sge,
};
use serde::{Deserialize, Serialize};

use crate::{Greeting, Key, Welcome, ready};

pub const REGION_BYTES: usize = 32 << 10;
/// The most requests, sends and receives together, that a pair may have whose end is not yet seen.
pub const DEPTH: u32 = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[repr(u32)]
pub enum Kind {
    Read,
    Write,
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[repr(C)]
pub struct Work {
    pub id: u64,
    pub kind: Kind,
    pub address: u64,
    pub length: u32,
    pub key: u32,
    /// These two matter only to a read or a write.
    pub remote_address: u64,
    pub remote_key: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Done {
    pub id: u64,
    /// For a receive, the bytes that came.
    pub outcome: Result<u32, String>,
}

/// Registered memory, as the NIC names it. The address is INIT's, wherever a child maps it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[repr(C)]
pub struct Region {
    pub address: u64,
    pub length: usize,
    pub lkey: u32,
    pub rkey: u32,
}

impl Region {
    /// Whether `work` stays within it, by its key.
    pub(crate) fn covers(&self, work: &Work) -> bool {
        let offset = work.address.checked_sub(self.address);
        let end = offset.and_then(|it| it.checked_add(work.length.into()));
        work.key == self.lkey && end.is_some_and(|it| it <= self.length as u64)
    }
}

pub(crate) fn register(
    device: &Arc<Device>,
    memory: impl AsFd,
    length: usize,
) -> io::Result<(Registered, Region)> {
    let pinned = Registered::new(device, Mapping::new(memory, length)?, length, Access::Remote)?;
    let (Remote { address, key: rkey }, lkey) = (pinned.remote(), pinned.local_key());
    Ok((pinned, Region { address, length, lkey, rkey }))
}

struct Queues {
    pair: QueuePair,
    /// Polled, but not yet asked for.
    finished: VecDeque<Done>,
    open: u32,
}

/// A connected queue pair, with a completion queue of its own.
pub(crate) struct Link {
    queues: Mutex<Queues>,
    completions: Arc<CompletionQueue>,
    pub connection: Connections,
    pub number: u32,
    pub peer: SocketAddr,
    pub welcome: Option<Welcome>,
}

impl Link {
    fn connect(device: &Arc<Device>, peer: SocketAddr, key: &Key) -> io::Result<Self> {
        let completions = CompletionQueue::new(device, DEPTH)?;
        let mut pair = QueuePair::with_own_receives(&completions, DEPTH)?;
        let (mut dialler, mtu) = (Dialler::new(device, peer)?, device.mtu()?);
        let greeting = Greeting::new(mtu, 0);
        let answer =
            dialler.call(&mut pair, &greeting.encode(key, peer), mtu).map_err(|error| {
                let hint = Greeting::hint();
                io::Error::other(format!("cannot connect to the RDMA peer {peer}: {error}; {hint}"))
            })?;
        let (number, welcome) = (pair.number(), greeting.welcome(key, &answer)?);
        if let Some(theirs) = welcome.map(|it| it.mtu).filter(|theirs| *theirs < mtu) {
            let cure = "give both ports the same";
            let problem = format!("the RDMA peer {peer} has an MTU of {theirs}, not {mtu}; {cure}");
            return Err(io::Error::other(problem));
        }
        let queues = Mutex::new(Queues { pair, finished: VecDeque::new(), open: 0 });
        Ok(Self { queues, completions, connection: dialler.finish(), number, peer, welcome })
    }

    pub fn post(&self, work: Work) -> io::Result<()> {
        let mut queues = self.queues.lock().expect("no holder panics");
        if queues.open == DEPTH {
            let problem = format!("a queue pair takes {DEPTH} requests at a time; wait for one");
            return Err(io::Error::other(problem));
        }
        let (id, parts) =
            (work.id, [Sge::new(work.address, work.length, work.key), Sge::default()]);
        let remote = Remote { address: work.remote_address, key: work.remote_key };
        let send = |operation| [Send { id, operation, parts, signalled: true }];
        match work.kind {
            Kind::Read => queues.pair.post(&send(Operation::Read(remote))),
            Kind::Write => queues.pair.post(&send(Operation::Write(remote))),
            Kind::Send => queues.pair.post(&send(Operation::Send(0))),
            Kind::Receive => queues.pair.post_receives(&[Receive { id, parts }]),
        }?;
        queues.open += 1;
        Ok(())
    }

    /// Never blocks.
    pub fn poll(&self) -> io::Result<Option<Done>> {
        let mut queues = self.queues.lock().expect("no holder panics");
        if queues.finished.is_empty() {
            let mut polled = Vec::new();
            self.completions.poll(&mut polled)?;
            queues.finished.extend(polled.iter().map(|it| Done {
                id: it.id,
                outcome: it.outcome.map(|()| it.len).map_err(|failure| failure.to_string()),
            }));
        }
        let done = queues.finished.pop_front();
        queues.open -= u32::from(done.is_some());
        Ok(done)
    }

    /// Sleeps for a completion, but no longer than `timeout` or until `stop` is readable.
    pub fn wait(&self, timeout: Duration, stop: Option<BorrowedFd>) -> io::Result<Option<Done>> {
        let give_up = Instant::now() + timeout;
        loop {
            let left = give_up.saturating_duration_since(Instant::now());
            let done = self.poll()?;
            if done.is_some() || left.is_zero() {
                return Ok(done);
            }
            self.completions.arm()?;
            if let Some(done) = self.poll()? {
                return Ok(Some(done));
            }
            let fds = Vec::from_iter([self.completions.as_fd()].into_iter().chain(stop));
            if ready(&fds, Some(left))?[1..] == [true] {
                return Ok(None);
            }
            self.completions.acknowledge();
        }
    }
}

/// Nothing in one is ever used for a second handler, so none can see what another left: not its
/// bytes, its completions, or a transfer that was still under way.
pub(crate) struct QpSet {
    /// First, so that the NIC has stopped before the region goes.
    pub links: Vec<Link>,
    _pinned: Registered,
    pub region: Region,
    pub memory: OwnedFd,
}

impl QpSet {
    pub fn new(device: &Arc<Device>, peers: &[SocketAddr], key: &Key) -> io::Result<Self> {
        let memory = shm::create("offpath-region", REGION_BYTES)?;
        let (pinned, region) = register(device, &memory, REGION_BYTES)?;
        let links = peers.iter().map(|peer| Link::connect(device, *peer, key));
        Ok(Self { links: links.collect::<io::Result<_>>()?, _pinned: pinned, region, memory })
    }

    pub fn link(&self, index: usize) -> io::Result<&Link> {
        self.links.get(index).ok_or_else(|| io::Error::other("there is no such queue pair"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_covers_only_its_own_bytes_by_its_own_key() {
        let region = Region { address: 4096, length: 100, lkey: 7, rkey: 8 };
        let covers = |(address, length, key)| {
            let (id, kind, remote_address, remote_key) = (0, Kind::Read, 0, 0);
            region.covers(&Work { id, kind, address, length, key, remote_address, remote_key })
        };
        assert!([(4096, 100, 7), (4196, 0, 7)].into_iter().all(covers));
        assert!(
            ![(4095, 1, 7), (4097, 100, 7), (4096, 1, 8), (u64::MAX, 9, 7)].into_iter().any(covers)
        );
    }
}
