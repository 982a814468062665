//! Keeps a link to every peer, and turns DOCA's events into completions.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use offpath_doca::Progress;
use offpath_doca::choice::{Job, Wanted};
use offpath_doca::rdma::{self, Owner, Path};
use offpath_manifest::{Network, Transfer};
use offpath_os::poll::{Event, Interest, Poller, Token, Watched};
use offpath_wire::{Header, NodeId};

use super::link::Link;
use super::pairing::{Greeter, Pairing};
use super::queues::{Posted, Queues};
use super::regions::open_device;
use crate::connector::{ALARM, Connector};
use crate::rdma::{Activity, Greeting};
use crate::verbs::{port_for, survive};
use crate::{Completion, Fabric, Setup, Span};

/// A poller index. Those of the links are their peers'.
const PROGRESS: u32 = ALARM - 1;

/// The connections of a link are owned by its peer, in the low half, and a serial number.
fn link_of(links: &mut [Option<Link>], owner: Owner) -> Option<&mut Link> {
    links.get_mut(usize::from(owner as NodeId))?.as_mut().filter(|it| it.pairs.owner == owner)
}

pub(super) struct Doca {
    links: Vec<Option<Link>>,
    pairings: BTreeMap<NodeId, Pairing>,
    queues: Queues,
    progress: Watched<Progress>,
    connector: Connector<Greeter>,
    pairing_has_failed: Arc<AtomicBool>,
    /// Why pairings have failed since the last one that did not. Each is said once.
    complaints: HashSet<String>,
    has_newcomers: bool,
    failed: Vec<(NodeId, io::Error)>,
    /// Whether something has gone wrong that may have stopped a queue.
    is_shaken: bool,
    activity: Activity,
    /// A send that waits for a queue pair to go idle. Nothing overtakes it, so none starves.
    parked: Option<(NodeId, Header, Option<Span>)>,
    serial: u16,
    node: NodeId,
    poller: Poller,
    class: u32,
}

impl Doca {
    pub fn start(network: &Network, mut setup: Setup) -> io::Result<Self> {
        if network.transfer != Transfer::Send {
            let why = "the `doca` fabric has no one-sided writes; set `transfer` to `send`";
            return Err(io::Error::other(why));
        }
        let port = port_for(network, &setup)?;
        let device = open_device(Wanted::Named(&port.device), Job::Rdma, &setup.regions)?;
        let path = Path { address: port.address, mtu: offpath_verbs::Device::open(port)?.mtu()? };
        let queues = Queues::open(&device, path, network.queue_pairs, &setup)?;
        let token = Token { class: setup.class, index: PROGRESS };
        let progress = setup.poller.watch(queues.nic.progress().clone(), token, Interest::Input)?;
        let greeting = Greeting {
            invitation: None,
            dials_from: None,
            mtu: path.mtu,
            transfer: network.transfer,
            queue_pairs: network.queue_pairs,
            tenants: queues.tenants(),
            windows: Vec::new(),
        };
        let has_failed = Arc::<AtomicBool>::default();
        let greeter = Greeter { greeting, address: path.address, has_failed: has_failed.clone() };
        let connector = Connector::start(greeter, &mut setup)?;
        connector.reconnect(setup.node);
        Ok(Self {
            links: (0..setup.nodes).map(|_| None).collect(),
            pairings: BTreeMap::new(),
            queues,
            progress,
            connector,
            pairing_has_failed: has_failed,
            complaints: HashSet::new(),
            has_newcomers: false,
            failed: Vec::new(),
            is_shaken: false,
            activity: Activity { active: 0, cap: network.active_queue_pairs.into() },
            parked: None,
            serial: 0,
            node: setup.node,
            poller: setup.poller,
            class: setup.class,
        })
    }

    /// Returns whether there was a link.
    fn disconnect(&mut self, peer: NodeId, out: &mut Vec<Completion>) -> bool {
        let Some(link) = self.links[usize::from(peer)].take() else { return false };
        link.close(&mut self.queues, &mut self.activity, out);
        let parked = self.parked.take_if(|(to, ..)| *to == peer);
        out.extend(parked.and_then(|(.., payload)| payload).map(Completion::Sent));
        out.push(Completion::Disconnected(peer));
        true
    }

    fn complete(&mut self, event: rdma::Event<Posted>, out: &mut Vec<Completion>) {
        match event {
            rdma::Event::Sent { owner, number } => {
                if let Some(link) = link_of(&mut self.links, owner) {
                    link.outbox.finish(number, &mut self.activity, out);
                }
            }
            rdma::Event::Received { buffer: (lane, into), message } => {
                self.is_shaken |= message.is_none();
                let outcome = message.and_then(|message| {
                    let owner = message.owner;
                    let outcome = link_of(&mut self.links, owner)?.receive(message, into, out);
                    outcome.map_err(|error| self.failed.push((owner as NodeId, error))).ok()
                });
                match outcome.and(into) {
                    Some(_) => self.queues.touch(lane),
                    None => self.queues.post((lane, into)),
                }
            }
            rdma::Event::Failed { owner, error } => {
                self.is_shaken = true;
                self.failed
                    .extend(link_of(&mut self.links, owner).map(|_| (owner as NodeId, error)));
            }
        }
    }

    fn recover(&mut self, out: &mut Vec<Completion>) {
        let is_shaken = std::mem::take(&mut self.is_shaken) || !self.failed.is_empty();
        let has_stopped = is_shaken && self.queues.has_failed();
        if has_stopped {
            // Any link may have a lane on the queue, and cannot do without it.
            let stopped = |peer| (peer, io::Error::other("an error has stopped a DOCA queue"));
            self.failed.extend((0..self.links.len() as NodeId).map(stopped));
            std::mem::take(&mut self.pairings).keys().for_each(|it| self.connector.reconnect(*it));
        }
        for (peer, error) in std::mem::take(&mut self.failed) {
            if self.disconnect(peer, out) {
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    let node = self.node;
                    tracing::warn!("node {node} lost its RDMA link to node {peer}: {error}");
                }
                self.connector.reconnect(peer);
            }
        }
        if has_stopped {
            survive(self.queues.restart());
        }
    }

    fn pair(&mut self, out: &mut Vec<Completion>) {
        while self.has_newcomers
            && let Some((peer, parameters)) = self.connector.next()
        {
            // A peer that dials again has restarted, even if we have not yet seen its old link end.
            self.disconnect(peer, out);
            self.serial = self.serial.wrapping_add(1);
            let owner = Owner::from(self.serial) << NodeId::BITS | Owner::from(peer);
            self.pairings.insert(peer, Pairing::new(parameters, owner));
        }
        self.has_newcomers = false;
        for (peer, mut pairing) in std::mem::take(&mut self.pairings) {
            let token = Token::new(self.class, peer.into());
            let link = match pairing.step(&mut self.queues) {
                Ok(false) => {
                    self.pairings.insert(peer, pairing);
                    continue;
                }
                done => done.and_then(|_| Link::open(peer, pairing.finish(), &self.poller, token)),
            };
            match link {
                Ok(link) => {
                    self.complaints.clear();
                    self.links[usize::from(peer)] = Some(link);
                    out.push(Completion::Connected(peer));
                }
                Err(error) => self.pair_again(peer, &error),
            }
        }
    }

    fn pair_again(&mut self, peer: NodeId, error: &io::Error) {
        if self.complaints.insert(error.to_string()) {
            tracing::warn!("node {} cannot link to node {peer}: {error}", self.node);
        }
        self.is_shaken = true;
        self.pairing_has_failed.store(true, Relaxed);
        self.connector.reconnect(peer);
    }
}

impl Fabric for Doca {
    fn post_receive(&mut self, span: Span) {
        self.queues.post_span(span);
    }

    fn has_room(&self, peer: NodeId) -> bool {
        self.parked.is_none() && self.links[usize::from(peer)].as_ref().is_some_and(Link::has_room)
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        let link = self.links[usize::from(peer)].as_mut().expect("the caller checks for room");
        match link.send(header, payload, &mut self.queues, &mut self.activity) {
            Ok(true) => {}
            Ok(false) => self.parked = Some((peer, *header, payload)),
            Err(error) => self.failed.push((peer, error)),
        }
    }

    fn flush(&mut self) {
        survive(self.queues.flush());
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        self.progress.poll();
        while let Some(event) = self.queues.nic.next() {
            self.complete(event, out);
        }
        self.recover(out);
        self.pair(out);
        if let Some((peer, header, payload)) = self.parked.take() {
            self.send(peer, &header, payload);
        }
    }

    fn has_quiet_sends(&self) -> bool {
        false
    }

    /// Nothing is sure to announce a pairing's next step, so the loop stays awake for those.
    fn arm(&mut self, _on_sent: bool) -> bool {
        let is_settled = self.pairings.is_empty() && !self.has_newcomers;
        let is_sound = self.failed.is_empty() && !self.is_shaken;
        is_settled && is_sound && !self.queues.nic.has_news() && self.progress.arm()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        match event.token.index {
            ALARM => self.has_newcomers = true,
            PROGRESS => {}
            peer => {
                let error = self.links[peer as usize].as_mut().and_then(|it| it.notify().err());
                self.failed.extend(error.map(|error| (peer as NodeId, error)));
            }
        }
    }

    fn is_on_sockets(&self) -> bool {
        false
    }

    fn queue_pairs(&self) -> crate::QueuePairs {
        let connected = self.links.iter().flatten().map(|link| link.pairs.lanes.len()).sum();
        crate::QueuePairs { connected, active: self.activity.active }
    }

    /// DOCA cannot put a queue pair into error, so this disconnects one behind its link's back.
    fn inject_fault(&mut self) {
        let remote = (0..).zip(&self.links).filter(|(peer, _)| *peer != self.node);
        if let Some(link) = remote.filter_map(|(_, link)| link.as_ref()).next() {
            link.pairs.lanes.last().inspect(|(_, connection)| connection.disconnect());
        }
    }
}
