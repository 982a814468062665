//! The fabric on rdma-core: the RNIC moves each payload from pool to pool, and no CPU touches it.

mod connect;
mod link;
mod nic;
mod registry;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use connect::{Dialling, Pairs};
use link::{Link, Outgoing};
use nic::Nic;
use offpath_manifest::Network;
use offpath_os::poll::{Event, Interest, Poller, Token};
use offpath_verbs::{Alert, Port};
use offpath_wire::{Header, NodeId};
use registry::Registry;

use crate::connector::{ALARM, Connector};
use crate::one_sided::{OneSided, Slot};
use crate::rdma::Activity;
use crate::{Completion, Fabric, Gauges, Setup, Span};

/// Poller indices. Those of the links are their peers'.
const COMPLETIONS: u32 = ALARM - 1;
const ALERTS: u32 = ALARM - 2;

/// An ample bound on the memory that is pinned for headers and queues.
pub(crate) const OWN_MEMORY: u64 = 4 << 20;
/// How long a failed queue pair is kept, to flush the receive buffer that it may still hold.
const FLUSH_TIME: Duration = Duration::from_secs(1);

pub(crate) fn named(network: &Network) -> Option<&str> {
    Some(network.device.as_str()).filter(|name| !name.is_empty())
}

pub(crate) fn find_port(device: Option<&str>, preferred: Option<IpAddr>) -> io::Result<Port> {
    Port::find(device, preferred).map_err(io::Error::other)
}

pub(crate) fn check(network: &Network) -> io::Result<()> {
    find_port(named(network), None)?;
    offpath_verbs::check_installed()
}

/// The address from which this machine reaches `peer`. Nothing is sent.
pub(crate) fn address_towards(peer: &str) -> Option<IpAddr> {
    let peer = peer.to_socket_addrs().ok()?.next()?;
    let probe = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    probe.connect(peer).and_then(|()| probe.local_addr()).ok().map(|local| local.ip())
}

/// The port that is on the fabric's network, if one is.
pub(crate) fn port_for(network: &Network, setup: &Setup) -> io::Result<Port> {
    let towards = setup.addresses.get(usize::from(setup.node)).or(setup.addresses.first());
    find_port(named(network), towards.and_then(|address| address_towards(address)))
}

/// For failures that leave no queue to go on with. The supervisor starts a successor.
fn survive<T>(outcome: io::Result<T>) -> T {
    outcome.unwrap_or_else(|error| panic!("the RDMA device has failed: {error}"))
}

pub(crate) struct Verbs {
    nic: Arc<Nic>,
    registry: Registry,
    links: Vec<Option<Link>>,
    /// The peer of each queue pair that is in use, by its number.
    peers: HashMap<u32, NodeId>,
    connector: Connector<Dialling>,
    newcomers: Vec<(NodeId, Pairs)>,
    failed: Vec<(NodeId, io::Error)>,
    flushing: Vec<(Instant, Pairs)>,
    /// The marks of links that are past flushing, and may have left a buffer half filled.
    destroyed: Vec<u64>,
    activity: Activity,
    /// Sends that wait for a queue pair to go idle. Nothing on its link overtakes one.
    parked: Vec<(NodeId, Outgoing)>,
    polled: Vec<offpath_verbs::Completion>,
    is_armed: bool,
    node: NodeId,
    poller: Poller,
    class: u32,
}

impl Verbs {
    pub fn start(network: &Network, mut setup: Setup) -> io::Result<Self> {
        let port = port_for(network, &setup)?;
        let nic = Arc::new(Nic::open(port, network, &setup)?);
        let token = |index| Token { class: setup.class, index };
        setup.poller.add(&*nic.completions, token(COMPLETIONS), Interest::Input)?;
        setup.poller.add(&*nic.device, token(ALERTS), Interest::Input)?;
        let registry = Registry::new(nic.clone());
        let connector = Connector::start(Dialling::new(nic.clone(), network), &mut setup)?;
        connector.reconnect(setup.node);
        Ok(Self {
            nic,
            registry,
            links: (0..setup.nodes).map(|_| None).collect(),
            peers: HashMap::new(),
            connector,
            newcomers: Vec::new(),
            failed: Vec::new(),
            flushing: Vec::new(),
            destroyed: Vec::new(),
            activity: Activity { active: 0, cap: network.active_queue_pairs.into() },
            parked: Vec::new(),
            polled: Vec::new(),
            is_armed: false,
            node: setup.node,
            poller: setup.poller,
            class: setup.class,
        })
    }

    fn connect(&mut self, peer: NodeId, pairs: Pairs, out: &mut Vec<Completion>) {
        // A peer that dials again has restarted, even if we have not yet seen its old link end.
        self.disconnect(peer, out);
        match Link::open(peer, pairs, &self.poller, Token::new(self.class, peer.into())) {
            Ok(link) => {
                self.peers.extend(link.pairs.numbers().map(|number| (number, peer)));
                self.links[usize::from(peer)] = Some(link);
                out.push(Completion::Connected(peer));
            }
            Err(_) => self.connector.reconnect(peer),
        }
    }

    /// Returns whether there was a link.
    fn disconnect(&mut self, peer: NodeId, out: &mut Vec<Completion>) -> bool {
        let Some(link) = self.links[usize::from(peer)].take() else { return false };
        self.peers.retain(|_, owner| *owner != peer);
        let pairs = link.close(&mut self.registry, &mut self.activity, out);
        self.flushing.push((Instant::now() + FLUSH_TIME, pairs));
        self.connector.wake_after(FLUSH_TIME);
        let parked = self.parked.extract_if(.., |(to, _)| *to == peer);
        out.extend(parked.filter_map(|(_, it)| it.payload).map(Completion::Sent));
        out.push(Completion::Disconnected(peer));
        true
    }

    fn queue(&mut self, peer: NodeId, outgoing: Outgoing) {
        let link = self.links[usize::from(peer)].as_mut().expect("the caller checks for room");
        if !link.queue(&self.nic, &outgoing, &mut self.activity) {
            self.parked.push((peer, outgoing));
        }
    }

    fn complete(&mut self, done: offpath_verbs::Completion, out: &mut Vec<Completion>) {
        let received = self.registry.take(&done);
        let peer = self.peers.get(&done.queue_pair).copied();
        let link = peer.and_then(|peer| Some((peer, self.links[usize::from(peer)].as_mut()?)));
        let outcome = match (link, done.outcome, received) {
            (Some((_, link)), Ok(()), Some(received)) => {
                link.receive(done.immediate, received, &mut self.registry, out)
            }
            (Some((_, link)), Ok(()), None) => {
                link.outbox.finish(done.id as u32, &mut self.activity, out);
                Ok(())
            }
            (_, outcome, received) => {
                received.and_then(|it| it.into).into_iter().for_each(|it| self.registry.post(it));
                outcome.map_err(|failure| io::Error::other(failure.to_string()))
            }
        };
        self.failed.extend(peer.zip(outcome.err()));
    }
}

impl Fabric for Verbs {
    fn post_receive(&mut self, span: Span) {
        self.registry.post(span);
    }

    fn has_room(&self, peer: NodeId) -> bool {
        self.parked.iter().all(|it| it.0 != peer)
            && self.links[usize::from(peer)].as_ref().is_some_and(Link::has_room)
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        self.queue(peer, Outgoing { header: *header, payload, slot: None });
    }

    fn flush(&mut self) {
        // Receives first, since the sends may carry the credits for them.
        survive(self.registry.flush());
        for (peer, link) in (0..).zip(&mut self.links) {
            self.failed.extend(
                link.as_mut().and_then(|it| it.flush(&self.nic).err()).map(|it| (peer, it)),
            );
        }
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        let mut polled = std::mem::take(&mut self.polled);
        survive(self.nic.completions.poll(&mut polled));
        if polled.is_empty() {
            self.destroyed.drain(..).for_each(|mark| self.registry.recover(mark));
        }
        polled.drain(..).for_each(|done| self.complete(done, out));
        self.polled = polled;
        let flushed = self.flushing.extract_if(.., |(until, _)| *until <= Instant::now());
        self.destroyed.extend(flushed.map(|(_, pairs)| pairs.mark));
        for (peer, error) in std::mem::take(&mut self.failed) {
            if self.disconnect(peer, out) {
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    tracing::warn!("node {} lost its RDMA link to node {peer}: {error}", self.node);
                }
                self.connector.reconnect(peer);
            }
        }
        for (peer, pairs) in std::mem::take(&mut self.newcomers) {
            self.connect(peer, pairs, out);
        }
        for (peer, outgoing) in std::mem::take(&mut self.parked) {
            self.queue(peer, outgoing);
        }
    }

    fn has_quiet_sends(&self) -> bool {
        false
    }

    fn arm(&mut self, _on_sent: bool) -> bool {
        if !std::mem::replace(&mut self.is_armed, true) {
            survive(self.nic.completions.arm());
            survive(self.nic.completions.poll(&mut self.polled));
        }
        self.polled.is_empty()
            && self.failed.is_empty()
            && self.newcomers.is_empty()
            && self.destroyed.is_empty()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        match event.token.index {
            ALARM => self.newcomers.extend(std::iter::from_fn(|| self.connector.next())),
            COMPLETIONS => {
                self.nic.completions.acknowledge();
                self.is_armed = false;
            }
            ALERTS => match self.nic.device.next_alert() {
                Some(Alert::Broken(number)) => {
                    let broken = |peer: &NodeId| (*peer, io::Error::other("a queue pair failed"));
                    self.failed.extend(self.peers.get(&number).map(broken));
                }
                Some(Alert::Fatal) => survive(Err(io::Error::other("it reports a fatal error"))),
                Some(Alert::Harmless) | None => {}
            },
            peer => {
                let link = self.links[peer as usize].as_mut();
                self.failed
                    .extend(link.and_then(|it| it.notify().err()).map(|it| (peer as NodeId, it)));
            }
        }
    }

    fn is_on_sockets(&self) -> bool {
        false
    }

    fn shares_a_port(&self) -> bool {
        true
    }

    fn gauges(&self) -> Gauges {
        Gauges { connected_pairs: self.peers.len(), active_pairs: self.activity.active, busy: 0 }
    }

    /// Nobody is told, so the failure has to be found as a real one would.
    fn inject_fault(&mut self) {
        let remote = (0..).zip(&mut self.links).filter(|(peer, _)| *peer != self.node);
        if let Some(link) = remote.filter_map(|(_, link)| link.as_mut()).next() {
            let lanes = &mut link.pairs.lanes;
            let first_for_payloads = usize::from(lanes.len() > 1);
            lanes[first_for_payloads].1.fail();
        }
    }
}

impl OneSided for Verbs {
    fn write(&mut self, peer: NodeId, header: &Header, payload: Span, to: Slot) {
        self.queue(peer, Outgoing { header: *header, payload: Some(payload), slot: Some(to) });
    }
}
