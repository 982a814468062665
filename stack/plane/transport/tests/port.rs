//! One node that sends to four others through a model of an RDMA NIC, which serves its links in
//! turn at 25 Gb/s.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use offpath_fabric::{Completion, Fabric, SEND_BYTES, SEND_DEPTH, Span};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos};
use offpath_os::poll::Event;
use offpath_transport::{Arrival, Transport};
use offpath_wire::{Address, Grant, Header, Kind, NodeId, TenantId};

const NODES: usize = 5;
const LEN: u32 = 4096;
const ON_THE_WIRE: Nanos = LEN as Nanos * 8 / 25;

#[derive(Default)]
struct Nic {
    links: [VecDeque<Span>; NODES],
    /// By peer, the least time between two payloads that it takes, and when it takes the next.
    pace: [(Nanos, Nanos); NODES],
    turn: usize,
    completions: Vec<Completion>,
}

impl Nic {
    fn grant(&mut self, peer: NodeId, tenant: TenantId, requests: u16) {
        let grant = Grant { tenant, requests, replies: 0 };
        let header = Header { grant, ..Header::between_peers(Kind::Credit) };
        self.completions.push(Completion::Received { peer, header, into: None });
    }

    fn transmit(&mut self, now: Nanos) -> Option<Span> {
        let can_send = |it: &usize| !self.links[*it].is_empty() && self.pace[*it].1 <= now;
        self.turn = (1..=NODES).map(|it| (self.turn + it) % NODES).find(can_send)?;
        self.pace[self.turn].1 = now + self.pace[self.turn].0;
        let span = self.links[self.turn].pop_front()?;
        self.completions.push(Completion::Sent(span));
        self.grant(span.peer, span.region, 1);
        Some(span)
    }
}

struct Model {
    nic: Rc<RefCell<Nic>>,
    is_known_as_one_port: bool,
}

impl Fabric for Model {
    fn has_room(&self, peer: NodeId) -> bool {
        let depth = self.nic.borrow().links[usize::from(peer)].len();
        depth < SEND_DEPTH && depth * (LEN as usize) < SEND_BYTES
    }

    fn send(&mut self, peer: NodeId, _header: &Header, payload: Option<Span>) {
        self.nic.borrow_mut().links[usize::from(peer)].extend(payload);
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.nic.borrow_mut().completions);
    }

    fn shares_a_port(&self) -> bool {
        self.is_known_as_one_port
    }

    fn post_receive(&mut self, _span: Span) {}
    fn flush(&mut self) {}
    fn disarm(&mut self) {}
    fn notify(&mut self, _event: Event) {}

    fn has_quiet_sends(&self) -> bool {
        false
    }

    fn arm(&mut self, _on_sent: bool) -> bool {
        true
    }

    fn is_on_sockets(&self) -> bool {
        false
    }
}

struct Node {
    transport: Transport,
    nic: Rc<RefCell<Nic>>,
    now: Nanos,
}

impl Node {
    /// Tenants weighted 6:1:2, each with 200 requests open to each of its peers.
    fn new(peers: [&[NodeId]; 3], is_known_as_one_port: bool) -> Self {
        let names = Vec::from_iter((0..NODES).map(|it| format!("n{it}")));
        let mut text = format!("nodes = {names:?}\n");
        for (it, weight) in [6, 1, 2].into_iter().enumerate() {
            text += &format!("tenants.t{it} = {{ weight = {weight}, buffers = 8192 }}\n");
            let place = format!("tenant = 't{it}', nodes = {names:?}");
            text += &format!("functions.f{it} = {{ {place}, command = ['true'] }}\n");
        }
        let plan = offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap().plan().unwrap();
        let nic = Rc::new(RefCell::new(Nic::default()));
        nic.borrow_mut().completions.extend((1..NODES as NodeId).map(Completion::Connected));
        let model = Model { nic: nic.clone(), is_known_as_one_port };
        let transport = Transport::new(&plan, 0, vec![Box::new(model)]);
        let mut node = Self { transport, nic, now: 1 };
        node.transport.poll(1, &mut Vec::new());
        for (tenant, peers) in (0..).zip(peers) {
            peers.iter().for_each(|peer| node.nic.borrow_mut().grant(*peer, tenant, 200));
            peers.repeat(200).into_iter().for_each(|peer| node.send(tenant, peer));
        }
        node
    }

    fn send(&mut self, tenant: TenantId, peer: NodeId) {
        let address = Address { tenant, ..Address::default() };
        let header = Header { len: LEN, ..Header::new(Kind::Request, address, address, 0) };
        self.transport.send(peer, header, NEVER).unwrap();
    }

    /// Each tenant's percentage of what the port could have carried in that time.
    fn run(&mut self, time: Nanos) -> [u64; 3] {
        let (steps, mut counts) = (time / ON_THE_WIRE, [0; 3]);
        for _ in 0..steps {
            self.now += ON_THE_WIRE;
            self.transport.poll(self.now, &mut Vec::new());
            self.transport.flush(self.now);
            let sent = self.nic.borrow_mut().transmit(self.now);
            if let Some(Span { region, peer, .. }) = sent {
                counts[usize::from(region)] += 1;
                self.send(region, peer);
            }
        }
        counts.map(|it| (100 * it + steps / 2) / steps)
    }

    fn shares(&mut self) -> [u64; 3] {
        self.run(5 * MILLISECOND);
        self.run(30 * MILLISECOND)
    }
}

#[test]
fn a_tenant_gains_nothing_by_sending_to_more_peers() {
    let peers: [&[NodeId]; 3] = [&[1], &[1, 2, 3, 4], &[2]];
    assert_eq!(Node::new(peers, true).shares(), [67, 11, 22]);
    assert!(Node::new(peers, false).shares()[1] > 50, "as when each link decides alone");
}

#[test]
fn a_new_weight_holds_at_the_port() {
    let mut node = Node::new([&[1], &[2, 3], &[4]], true);
    node.transport.set_weight(0, 1);
    assert_eq!(node.shares(), [25, 25, 50]);
}

#[test]
fn a_stalled_or_slow_peer_leaves_the_port_to_the_others() {
    for (gap, expected) in [(NEVER / 2, [0, 33, 67]), (20 * ON_THE_WIRE, [5, 32, 63])] {
        let mut node = Node::new([&[1], &[2], &[3]], true);
        node.nic.borrow_mut().pace[1].0 = gap;
        assert_eq!(node.shares(), expected);
    }
}

#[test]
fn what_waits_at_the_port_for_a_lost_link_comes_back_and_is_never_sent() {
    let mut node = Node::new([&[1], &[2], &[3]], true);
    node.run(MILLISECOND);
    node.transport.poll(node.now, &mut Vec::new());
    {
        let Nic { links, completions, .. } = &mut *node.nic.borrow_mut();
        completions.extend(links[2].drain(..).map(Completion::Sent));
        completions.extend([Completion::Disconnected(2), Completion::Connected(2)]);
    }
    let mut arrivals = Vec::new();
    for _ in 0..1000 {
        node.now += ON_THE_WIRE;
        node.transport.poll(node.now, &mut arrivals);
        node.transport.flush(node.now);
        assert!(node.nic.borrow_mut().transmit(node.now).is_none_or(|it| it.peer != 2));
    }
    let is_theirs = |it: &&Arrival| matches!(it, Arrival::Returned { tenant: 1, .. });
    assert_eq!(arrivals.iter().filter(is_theirs).count(), 200);
}
