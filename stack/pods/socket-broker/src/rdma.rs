//! One reliable connection between the brokers: WRITEs from each copy of the region to the same
//! place in the other, and short notes that arrive after the WRITEs before them.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use offpath_os::shm::{self, Mapping};
use offpath_os::socket::Connection;
use offpath_verbs::cm::{Acceptor, Connections, Dialler};
use offpath_verbs::{
    Access, Completion, CompletionQueue, Device, Operation, Port, QueuePair, Receive, Registered,
    Remote, Send, Sge,
};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

const DEPTH: usize = 256;
/// Marks the id of a receive, which is its place. That of a send is how many requests it ends.
const RECEIVE: u64 = 1 << 63;

pub type Note = [u64; 8];

/// What each side tells the other over their encrypted link.
#[derive(Serialize, Deserialize)]
struct Terms {
    size: usize,
    mtu: u32,
    address: u64,
    key: u32,
    /// The host's proves it in RDMA CM, at the DPU's `acceptor`.
    secret: [u8; 16],
    acceptor: Option<SocketAddr>,
}

enum Work {
    Write(Range<usize>),
    Send(Note),
}

pub struct Rdma {
    /// First, so that the NIC has stopped before the memory goes.
    pair: QueuePair,
    _connections: Connections,
    completions: Arc<CompletionQueue>,
    region: Registered,
    /// Those that are being sent, and then those that may be received.
    notes: Registered,
    theirs: Remote,
    waiting: VecDeque<Work>,
    posted: usize,
    open: usize,
    done: Vec<Completion>,
    /// This side's copy of the region.
    pub memory: OwnedFd,
}

/// Prefers the port that the link's own address is on.
pub fn find_port(near: Option<IpAddr>) -> io::Result<Port> {
    Port::find(None, near)
        .map_err(|why| io::Error::other(format!("--rdma needs an RDMA port: {why}")))
}

fn pin(
    device: &Arc<Device>,
    memory: impl AsFd,
    size: usize,
    access: Access,
) -> io::Result<Registered> {
    Registered::new(device, Mapping::new(memory, size)?, size, access)
}

fn place(notes: &Registered, index: usize) -> [Sge; 2] {
    [notes.range((index * size_of::<Note>()) as u64, size_of::<Note>() as u32), Sge::default()]
}

fn receive(notes: &Registered, index: usize) -> Receive {
    Receive { id: RECEIVE | index as u64, parts: place(notes, index) }
}

impl Rdma {
    /// It blocks for a bounded time. The host gives its memory and that one's size, and the DPU
    /// makes a copy to match.
    pub fn connect(link: &Connection, host: Option<(OwnedFd, usize)>) -> io::Result<Self> {
        let near = SocketAddr::try_from(rustix::net::getsockname(link)?)?.ip().to_canonical();
        let device = Device::open(find_port(Some(near))?)?;
        let (memory, size, hosts) = match host {
            Some((memory, size)) => (memory, size, None),
            None => {
                let terms: Terms = link.recv()?.0;
                (shm::create("offpath-socket", terms.size)?, terms.size, Some(terms))
            }
        };
        let region = pin(&device, &memory, size, Access::RemoteWrite)?;
        let room = 2 * DEPTH * size_of::<Note>();
        let notes = pin(&device, shm::create("offpath-notes", room)?, room, Access::Local)?;
        let completions = CompletionQueue::new(&device, 2 * DEPTH as u32)?;
        let mut pair = QueuePair::with_own_receives(&completions, DEPTH as u32)?;
        let acceptor = hosts.as_ref().map(|_| Acceptor::new(&device)).transpose()?;
        let (Remote { address, key }, mtu) = (region.remote(), device.mtu()?);
        let (secret, at) = (offpath_os::random(), acceptor.as_ref().map(Acceptor::address));
        link.send(&Terms { size, mtu, address, key, secret, acceptor: at }, &[])?;
        let theirs = hosts.map_or_else(|| link.recv().map(|it| it.0), Ok)?;
        let mtu = mtu.min(theirs.mtu);
        let connections = match (acceptor, theirs.acceptor) {
            (Some(mut acceptor), _) => {
                let admits = |it: &[u8]| it.get(..16).is_some_and(|it| it.ct_eq(&secret).into());
                acceptor.accept(&mut pair, mtu, admits)?;
                acceptor.finish()?
            }
            (None, at) => {
                let mut dialler = Dialler::new(&device, at.ok_or(io::ErrorKind::InvalidData)?)?;
                dialler.connect(&mut pair, &theirs.secret, mtu)?;
                dialler.finish()
            }
        };
        pair.post_receives(&Vec::from_iter((DEPTH..2 * DEPTH).map(|it| receive(&notes, it))))?;
        let theirs = Remote { address: theirs.address, key: theirs.key };
        let (waiting, posted, open, done) = Default::default();
        Ok(Self {
            pair,
            _connections: connections,
            completions,
            region,
            notes,
            theirs,
            waiting,
            posted,
            open,
            done,
            memory,
        })
    }

    /// Whether enough waits for the NIC that more should not be added.
    pub fn is_busy(&self) -> bool {
        self.waiting.len() >= DEPTH
    }

    pub fn write(&mut self, place: Range<usize>) {
        self.waiting.push_back(Work::Write(place));
    }

    pub fn send(&mut self, note: Note) {
        self.waiting.push_back(Work::Send(note));
    }

    /// Posts what there is room for, with one doorbell.
    pub fn flush(&mut self) -> io::Result<()> {
        let count = self.waiting.len().min(DEPTH - self.open);
        let mut batch = Vec::with_capacity(count);
        for work in self.waiting.drain(..count) {
            let (operation, parts) = match work {
                Work::Write(Range { start, end }) => {
                    let there =
                        Remote { address: self.theirs.address + start as u64, ..self.theirs };
                    let here = self.region.range(start as u64, (end - start) as u32);
                    (Operation::Write(there), [here, Sge::default()])
                }
                Work::Send(note) => {
                    let words = &self.notes.mapping()[self.posted * note.len()..];
                    words.iter().zip(note).for_each(|(word, it)| word.store(it, Release));
                    (Operation::Send(0), place(&self.notes, self.posted))
                }
            };
            self.posted = (self.posted + 1) % DEPTH;
            let signalled = batch.len() + 1 == count;
            batch.push(Send { id: count as u64, operation, parts, signalled });
        }
        self.open += count;
        self.pair.post(&batch)
    }

    /// Adds the notes that have come. Returns whether anything has completed.
    pub fn poll(&mut self, notes: &mut Vec<Note>) -> io::Result<bool> {
        self.completions.poll(&mut self.done)?;
        let has_any = !self.done.is_empty();
        for Completion { id, outcome, .. } in self.done.drain(..) {
            outcome.map_err(|why| io::Error::other(why.to_string()))?;
            if id & RECEIVE == 0 {
                self.open -= id as usize;
                continue;
            }
            let index = (id & !RECEIVE) as usize;
            let words = &self.notes.mapping()[index * size_of::<Note>() / 8..];
            notes.push(std::array::from_fn(|at| words[at].load(Acquire)));
            self.pair.post_receives(&[receive(&self.notes, index)])?;
        }
        Ok(has_any)
    }

    /// Makes [`as_fd`](AsFd::as_fd) readable at the next completion. Poll again before sleeping.
    pub fn arm(&self) -> io::Result<()> {
        self.completions.arm()
    }

    pub fn acknowledge(&self) {
        self.completions.acknowledge();
    }
}

impl AsFd for Rdma {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}
