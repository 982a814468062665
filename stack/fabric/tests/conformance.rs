use std::collections::VecDeque;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use offpath_control::ClusterKey;
use offpath_fabric::{Completion, Fabric, Region, Setup, Span};
use offpath_os::poll::{Events, Poller};
use offpath_os::socket::Listener;
use offpath_pool::{Buffer, ENGINE, Holder, Pool};
use offpath_wire::{Address, Header, Kind, Layout, NodeId};

const LAYOUT: Layout = Layout { buffers: 8, buffer_size: 1 << 20 };

#[derive(Clone, Copy, PartialEq)]
enum Medium {
    Soft,
    Tcp,
}

struct Node {
    fabric: Box<dyn Fabric>,
    holder: Holder,
    poller: Poller,
    seen: VecDeque<Completion>,
}

struct Network {
    medium: Medium,
    address: String,
    listener: OwnedFd,
    key: ClusterKey,
    /// One test reads all of this process's memory, so no other may be mapping or unmapping.
    _alone: MutexGuard<'static, ()>,
}

impl Network {
    fn new(medium: Medium) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let (address, listener) = if medium == Medium::Soft {
            let name = format!("@offpath-test/{:?}", offpath_os::random::<8>());
            (name.clone(), Listener::bind(&name).unwrap().into())
        } else {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            (listener.local_addr().unwrap().to_string(), listener.into())
        };
        Self { medium, address, listener, key: ClusterKey::generate(), _alone }
    }

    fn node(&self, node: NodeId, key: &ClusterKey) -> Node {
        let (pool, poller) = (Pool::create("test", LAYOUT, false).unwrap(), Poller::new().unwrap());
        let memory = pool.as_fd().try_clone_to_owned().unwrap();
        let setup = Setup {
            node,
            nodes: 2,
            addresses: vec![self.address.clone()],
            listener: (node == 0).then(|| self.listener.try_clone().unwrap()),
            key: key.clone(),
            regions: vec![Region { tenant: 0, layout: LAYOUT, memory }],
            poller: poller.clone(),
            class: 0,
        };
        let open =
            if self.medium == Medium::Soft { offpath_fabric::soft } else { offpath_fabric::tcp };
        let holder = Holder::new(pool.clone(), pool.admit());
        Node { fabric: open(setup).unwrap(), holder, poller, seen: VecDeque::new() }
    }

    fn pair(&self) -> [Node; 2] {
        let mut nodes = [0, 1].map(|node| self.node(node, &self.key));
        run_until(&mut nodes, |[a, b]| a.fabric.has_room(1) && b.fabric.has_room(0));
        nodes.iter_mut().for_each(|node| node.seen.clear());
        nodes
    }
}

fn span(buffer: Buffer, len: u32) -> Span {
    let buffer = buffer.hand_to(ENGINE);
    Span { region: 0, offset: LAYOUT.offset(buffer.index), len, buffer }
}

impl Node {
    fn step(&mut self) {
        let (mut events, mut completions) = (Events::default(), Vec::new());
        self.poller.wait(&mut events, Some(Duration::from_millis(1))).unwrap();
        while let Some(event) = events.pop() {
            self.fabric.notify(event);
        }
        self.fabric.poll(&mut completions);
        self.fabric.flush();
        self.seen.extend(completions);
    }

    fn post(&mut self) {
        self.fabric.post_receive(span(self.holder.alloc().unwrap(), LAYOUT.buffer_size));
    }

    /// Writes the payload in place, so that the test itself makes no copy.
    fn send(&mut self, peer: NodeId, id: u32, len: u32) -> Span {
        let mut buffer = self.holder.alloc().unwrap();
        buffer.set_len(len as usize).unwrap();
        buffer.iter_mut().zip(pattern(id)).for_each(|(byte, value)| *byte = value);
        let span = span(buffer, len);
        let header = Header::new(Kind::Request, Address::default(), Address::default(), id);
        self.fabric.send(peer, &Header { len, buffer: span.buffer, ..header }, Some(span));
        span
    }

    fn received(&self) -> Vec<(Header, Option<Span>)> {
        let received = |completion: &Completion| match *completion {
            Completion::Received { header, into, .. } => Some((header, into)),
            _ => None,
        };
        self.seen.iter().filter_map(received).collect()
    }
}

fn pattern(seed: u32) -> impl Iterator<Item = u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(seed), next).skip(1).map(|state| (state >> 24) as u8)
}

fn run_until<const N: usize>(nodes: &mut [Node; N], is_done: impl Fn(&[Node; N]) -> bool) {
    let give_up = Instant::now() + Duration::from_secs(20);
    while !is_done(nodes) {
        assert!(Instant::now() < give_up, "no progress");
        nodes.iter_mut().for_each(Node::step);
    }
}

#[test]
fn payloads_arrive_intact_and_in_order_also_on_the_loopback() {
    let sizes = [0, 1, 16_383, 16_384, 65_536, 65_537, LAYOUT.buffer_size];
    for medium in [Medium::Soft, Medium::Tcp] {
        let network = Network::new(medium);
        let mut nodes = network.pair();
        for (from, to, batch) in [(0, 1, &sizes[..]), (1, 1, &sizes[4..])] {
            batch.iter().for_each(|_| nodes[to].post());
            let send = |(id, len): (u32, &u32)| nodes[from].send(to as NodeId, id, *len);
            let sent: Vec<_> = (0..).zip(batch).map(send).collect();
            run_until(&mut nodes, |nodes| {
                nodes[to].received().len() == batch.len()
                    && sent.iter().all(|span| nodes[from].seen.contains(&Completion::Sent(*span)))
            });
            for ((header, into), (id, len)) in
                nodes[to].received().into_iter().zip((0..).zip(batch))
            {
                assert_eq!((header.id, header.len), (id, *len));
                let buffer = nodes[to].holder.claim(ENGINE, into.unwrap().buffer, *len).unwrap();
                assert!(buffer.iter().copied().eq(pattern(id).take(*len as usize)));
            }
            nodes[to].seen.clear();
        }
    }
}

/// In how many places of this process's memory the first 64 bytes of `pattern(seed)` lie. A file
/// that is mapped twice counts once.
fn copies(seed: u32) -> usize {
    let memory = File::open("/proc/self/mem").unwrap();
    let mut places = std::collections::HashSet::new();
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let (start, end) = fields[0].split_once('-').map(|(a, b)| (hex(a), hex(b))).unwrap();
        if !fields[1].starts_with("rw") {
            continue;
        }
        let mut bytes = vec![0; (end - start) as usize];
        let _ = memory.read_exact_at(&mut bytes, start);
        let first = pattern(seed).next();
        for at in (0..bytes.len() - 63).filter(|at| Some(bytes[*at]) == first) {
            if bytes[at..at + 64].iter().copied().eq(pattern(seed).take(64)) {
                let base = if fields[1].ends_with('s') { hex(fields[2]) } else { start };
                places.insert((fields[4].to_owned(), base + at as u64));
            }
        }
        // Or a later part of the search would find this one's copy.
        bytes.fill(0);
        std::hint::black_box(&bytes);
    }
    places.len()
}

#[test]
fn a_soft_crossing_copies_the_payload_once() {
    // tcp goes through a staging buffer, which shows that the search does find a copy between.
    for (medium, seed, expected) in [(Medium::Soft, 71, 2), (Medium::Tcp, 72, 3)] {
        let network = Network::new(medium);
        let mut nodes = network.pair();
        nodes[1].post();
        nodes[0].send(1, seed, 4096);
        assert_eq!(copies(seed), 1);
        run_until(&mut nodes, |nodes| nodes[1].received().len() == 1);
        assert_eq!(copies(seed), expected);
    }
}

#[test]
fn soft_delivers_nothing_from_a_buffer_that_was_reclaimed_under_it() {
    let network = Network::new(Medium::Soft);
    let mut nodes = network.pair();
    nodes[1].post();
    nodes[0].send(1, 1, 64);
    nodes[0].holder.pool().reclaim(|_| true);
    nodes[0].send(1, 2, 64);
    run_until(&mut nodes, |nodes| nodes[1].received().len() == 2);
    let arrived: Vec<_> = nodes[1].received().iter().map(|(_, into)| into.is_some()).collect();
    assert_eq!(arrived, [false, true]);
}

#[test]
fn a_dead_peer_gives_buffers_back_and_its_successor_connects() {
    for medium in [Medium::Soft, Medium::Tcp] {
        let network = Network::new(medium);
        let [mut survivor, victim] = network.pair();
        let span = survivor.send(1, 1, 64);
        drop(victim);
        let mut nodes = [survivor, network.node(1, &network.key)];
        run_until(&mut nodes, |[survivor, _]| survivor.seen.contains(&Completion::Connected(1)));
        let expected =
            [Completion::Sent(span), Completion::Disconnected(1), Completion::Connected(1)];
        assert_eq!(nodes[0].seen, expected);
    }
}

#[test]
fn a_peer_with_another_key_gets_no_link() {
    for medium in [Medium::Soft, Medium::Tcp] {
        let network = Network::new(medium);
        let mut nodes = [network.node(0, &network.key), network.node(1, &ClusterKey::generate())];
        let enough = Instant::now() + Duration::from_millis(300);
        run_until(&mut nodes, |_| Instant::now() > enough);
        assert_eq!(nodes[0].seen, [Completion::Connected(0)]);
        assert_eq!(nodes[1].seen, [Completion::Connected(1)]);
    }
}
