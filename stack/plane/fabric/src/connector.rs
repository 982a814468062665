//! Sets links up on background threads, so that the data path never waits for a peer.
//!
//! Each side proves the cluster key over both sides' nonces before it is given anything.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use offpath_control::ClusterKey;
use offpath_control::peer::{authenticate, redial};
use offpath_os::poll::{Alarm, Token};
use offpath_os::socket::Connection;
use offpath_wire::{NodeId, VERSION};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};

use crate::Setup;
use crate::share::{Admit, Share};

/// The poller index that announces a new link. Lower ones are the links, by peer.
pub(crate) const ALARM: u32 = u32::MAX;
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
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
    share: Share,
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
            share: setup.share.clone(),
            links: sender,
            alarm: Alarm::new(&setup.poller, Token { class: setup.class, index: ALARM })?,
        });
        setup.share.enrol(Arc::<Shared<M>>::downgrade(&shared));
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

    /// Tries until it succeeds, if this is the side that dials and the link is this fabric's.
    pub fn reconnect(&self, peer: NodeId) {
        let Shared { node, nodes, ref share, .. } = *self.shared;
        if peer <= node && share.has(peer, node, nodes) {
            let address = self.addresses.get(usize::from(peer)).cloned().unwrap_or_default();
            let shared = Arc::downgrade(&self.shared);
            thread::spawn(move || dial_link(peer, &address, &shared));
        }
    }
}

fn dial_link<M: Medium>(peer: NodeId, address: &str, shared: &Weak<Shared<M>>) {
    redial(&format!("the fabric peer at {address}"), || {
        match shared.upgrade() {
            Some(shared) if peer == shared.node => shared.announce(peer, shared.medium.loopback()?),
            Some(shared) => shared.dial(&M::connect(address)?.into(), peer)?,
            None => {}
        }
        Ok(ControlFlow::Break(()))
    });
}

fn accept_links<M: Medium>(listener: &OwnedFd, shared: &Weak<Shared<M>>) {
    let mut handshakes: VecDeque<Weak<Connection>> = VecDeque::new();
    loop {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        let Some(shared) = shared.upgrade() else { return };
        let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) else {
            thread::sleep(ACCEPT_PAUSE);
            continue;
        };
        handshakes.retain(|socket| socket.strong_count() > 0);
        if handshakes.len() >= MAX_HANDSHAKES
            && let Some(oldest) = handshakes.pop_front().and_then(|socket| socket.upgrade())
        {
            let _ = shutdown(oldest, Shutdown::Both);
        }
        let socket = Arc::new(Connection::from(socket));
        handshakes.push_back(Arc::downgrade(&socket));
        // The dialler reports failures; here they may be any stranger's.
        let _ = thread::Builder::new().spawn(move || shared.answer(&socket));
    }
}

impl<M: Medium> Admit for Shared<M> {
    fn admit(&self, socket: &Connection, peer: NodeId) -> io::Result<()> {
        self.authenticate(socket, peer)?;
        self.finish(socket, peer, false).inspect_err(|error| {
            if error.kind() == io::ErrorKind::Other {
                tracing::warn!("cannot link to a fabric peer: {error}");
            }
        })
    }
}

impl<M: Medium> Shared<M> {
    fn dial(&self, socket: &Connection, peer: NodeId) -> io::Result<()> {
        socket.set_timeout(TIME_LIMIT)?;
        socket.send(&[self.node, peer], &[])?;
        self.authenticate(socket, peer)?;
        self.finish(socket, peer, true)
    }

    fn answer(&self, socket: &Connection) -> io::Result<()> {
        socket.set_timeout(TIME_LIMIT)?;
        let [peer, wanted]: [NodeId; 2] = socket.recv()?.0;
        if wanted != self.node || peer <= self.node || usize::from(peer) >= self.nodes {
            return Err(io::Error::other("not a peer of this node"));
        }
        let owner = self.share.owner(peer, self.node, self.nodes);
        owner.ok_or(io::ErrorKind::NotConnected)?.admit(socket, peer)
    }

    fn authenticate(&self, socket: &Connection, peer: NodeId) -> io::Result<()> {
        let name = |from, to| format!("fabric from {from} to {to}");
        let names = [&*name(self.node, peer), &name(peer, self.node)];
        authenticate(socket, &self.key, VERSION.into(), names, TIME_LIMIT)
    }

    fn finish(&self, socket: &Connection, peer: NodeId, dialled: bool) -> io::Result<()> {
        let link = self.medium.establish(socket.as_fd().try_clone_to_owned()?, dialled)?;
        self.announce(peer, link);
        Ok(())
    }

    fn announce(&self, peer: NodeId, link: M::Link) {
        let _ = self.links.send((peer, link));
        self.alarm.ring();
    }
}
