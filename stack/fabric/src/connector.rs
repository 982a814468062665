//! Sets links up on background threads, so that the data path never waits for a peer.
//!
//! Each side proves the cluster key over both sides' nonces before it is given anything.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use offpath_control::{ClusterKey, Proof};
use offpath_os::poll::{Alarm, Token};
use offpath_wire::{NodeId, VERSION};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};

use crate::Setup;

/// The poller index that announces a new link. Lower ones are the links, by peer.
pub(crate) const ALARM: u32 = u32::MAX;
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(500);
/// Beyond this many unfinished handshakes the oldest is cut, so silence cannot lock peers out.
const MAX_HANDSHAKES: usize = 128;

/// The parts of connecting that differ between fabrics.
pub(crate) trait Medium: Send + Sync + 'static {
    type Link: Send;

    fn connect(address: &str) -> io::Result<OwnedFd>;

    /// Finishes the set-up with a peer that has proved the key.
    fn establish(&self, socket: OwnedFd, dialled: bool) -> io::Result<Self::Link>;

    /// The link from this node to itself, which carries calls between its tenants.
    fn loopback(&self) -> io::Result<Self::Link>;
}

struct Shared<M: Medium> {
    medium: M,
    node: NodeId,
    nodes: usize,
    key: ClusterKey,
    links: Sender<(NodeId, M::Link)>,
    alarm: Alarm,
}

pub(crate) struct Connector<M: Medium> {
    shared: Arc<Shared<M>>,
    addresses: Vec<String>,
    links: Receiver<(NodeId, M::Link)>,
}

impl<M: Medium> Connector<M> {
    pub fn start(medium: M, setup: &mut Setup) -> io::Result<Self> {
        let (sender, links) = channel();
        let shared = Arc::new(Shared {
            medium,
            node: setup.node,
            nodes: setup.nodes,
            key: setup.key.clone(),
            links: sender,
            alarm: Alarm::new(&setup.poller, Token { class: setup.class, index: ALARM })?,
        });
        if let Some(listener) = setup.listener.take() {
            let shared = Arc::downgrade(&shared);
            thread::spawn(move || accept_links(&listener, &shared));
        }
        let connector = Self { shared, addresses: setup.addresses.clone(), links };
        let listening = setup.node.min(setup.addresses.len() as NodeId);
        (0..listening).for_each(|peer| connector.reconnect(peer));
        Ok(connector)
    }

    /// A link that has been set up since the last call.
    pub fn next(&self) -> Option<(NodeId, M::Link)> {
        self.links.try_recv().ok()
    }

    /// Makes the owner's poller wake once `time` has passed.
    pub fn wake_after(&self, time: Duration) {
        let shared = Arc::downgrade(&self.shared);
        thread::spawn(move || {
            thread::sleep(time);
            shared.upgrade().inspect(|shared| shared.alarm.ring());
        });
    }

    /// Tries until it succeeds, if this is the side that dials.
    pub fn reconnect(&self, peer: NodeId) {
        if peer <= self.shared.node {
            let address = self.addresses.get(usize::from(peer)).cloned().unwrap_or_default();
            let shared = Arc::downgrade(&self.shared);
            thread::spawn(move || dial_link(peer, &address, &shared));
        }
    }
}

fn dial_link<M: Medium>(peer: NodeId, address: &str, shared: &Weak<Shared<M>>) {
    let (mut pause, mut complaints) = (FIRST_RETRY, HashSet::new());
    while let Some(shared) = shared.upgrade() {
        let outcome = match peer == shared.node {
            true => shared.medium.loopback().map(|link| shared.announce(peer, link)),
            false => M::connect(address).and_then(|socket| shared.dial(socket, peer)),
        };
        let Err(mut error) = outcome else { return };
        if error.kind() == io::ErrorKind::WouldBlock {
            error = io::Error::other("it does not answer; its engine may be starting");
        }
        drop(shared);
        // A peer that is restarting is no news, so speak only once it has taken a while.
        if pause == LAST_RETRY && complaints.insert(error.to_string()) {
            offpath_os::say!("still trying to reach the fabric peer at {address}: {error}");
        }
        thread::sleep(pause);
        pause = LAST_RETRY.min(pause * 2);
    }
}

fn accept_links<M: Medium>(listener: &OwnedFd, shared: &Weak<Shared<M>>) {
    let mut handshakes: VecDeque<Weak<File>> = VecDeque::new();
    loop {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        let Some(shared) = shared.upgrade() else { return };
        let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) else {
            thread::sleep(FIRST_RETRY);
            continue;
        };
        handshakes.retain(|socket| socket.strong_count() > 0);
        if handshakes.len() >= MAX_HANDSHAKES
            && let Some(oldest) = handshakes.pop_front().and_then(|socket| socket.upgrade())
        {
            let _ = shutdown(oldest, Shutdown::Both);
        }
        let socket = Arc::new(File::from(socket));
        handshakes.push_back(Arc::downgrade(&socket));
        // The dialler reports failures; here they may be any stranger's.
        let _ = thread::Builder::new().spawn(move || shared.answer(&socket));
    }
}

fn read<const N: usize>(mut socket: &File) -> io::Result<[u8; N]> {
    let mut frame = [0; N];
    socket.read_exact(&mut frame).map(|()| frame)
}

fn be_patient(socket: &File) -> io::Result<()> {
    set_socket_timeout(socket, Timeout::Recv, Some(PATIENCE))?;
    Ok(set_socket_timeout(socket, Timeout::Send, Some(PATIENCE))?)
}

impl<M: Medium> Shared<M> {
    fn dial(&self, socket: OwnedFd, peer: NodeId) -> io::Result<()> {
        let mut socket = &File::from(socket);
        be_patient(socket)?;
        let nonce = offpath_os::random::<16>();
        let hello =
            [&[VERSION][..], &self.node.to_le_bytes(), &peer.to_le_bytes(), &nonce].concat();
        socket.write_all(&hello)?;
        let transcript = [&hello[..], &read::<16>(socket)?].concat();
        self.check("fabric answer", &transcript, socket)?;
        socket.write_all(&self.key.prove("fabric dial", &transcript).0)?;
        self.finish(socket, peer, true)
    }

    fn answer(&self, mut socket: &File) -> io::Result<()> {
        be_patient(socket)?;
        let hello = read::<21>(socket)?;
        let [peer, wanted] = [1, 3].map(|at| NodeId::from_le_bytes([hello[at], hello[at + 1]]));
        let dials_us = peer > self.node && usize::from(peer) < self.nodes;
        if hello[0] != VERSION || wanted != self.node || !dials_us {
            return Err(io::Error::other("not a peer of this node"));
        }
        let nonce = offpath_os::random::<16>();
        let transcript = [&hello[..], &nonce].concat();
        socket.write_all(&nonce)?;
        socket.write_all(&self.key.prove("fabric answer", &transcript).0)?;
        self.check("fabric dial", &transcript, socket)?;
        self.finish(socket, peer, false).inspect_err(|error| {
            if error.kind() == io::ErrorKind::Other {
                offpath_os::say!("cannot link to a fabric peer: {error}");
            }
        })
    }

    fn check(&self, purpose: &str, transcript: &[u8], socket: &File) -> io::Result<()> {
        if self.key.verify(purpose, transcript, &Proof(read(socket)?)) {
            return Ok(());
        }
        Err(io::Error::other("it has another cluster key; give every node the same one"))
    }

    fn finish(&self, socket: &File, peer: NodeId, dialled: bool) -> io::Result<()> {
        let link = self.medium.establish(socket.try_clone()?.into(), dialled)?;
        self.announce(peer, link);
        Ok(())
    }

    fn announce(&self, peer: NodeId, link: M::Link) {
        let _ = self.links.send((peer, link));
        self.alarm.ring();
    }
}
