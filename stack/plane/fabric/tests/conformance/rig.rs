//! Two nodes in one process, each with the pools of two tenants.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use offpath_control::ClusterKey;
use offpath_fabric::host_memory::Exporter;
use offpath_fabric::{Completion, Fabric, Memory, Region, Setup, Span};
use offpath_manifest::{FabricKind, Mode, Network, Transfer};
use offpath_os::pace::Wait;
use offpath_os::poll::{Events, Poller};
use offpath_os::socket::Listener;
use offpath_pool::{Buffer, ENGINE, Holder, Pool};
use offpath_wire::{Address, Header, Kind, Layout, NodeId, TenantId};

pub struct Node {
    pub fabric: Box<dyn Fabric>,
    pub holders: [Holder; 2],
    pub seen: Vec<Completion>,
    poller: Poller,
    /// The host's side of a BlueField. It drops after the fabric.
    _exporter: Option<Exporter>,
}

pub struct Rig {
    pub network: Network,
    pub layout: Layout,
    pub key: ClusterKey,
    address: String,
    listener: OwnedFd,
    /// One test reads all of this process's memory, so no other may be mapping or unmapping.
    _alone: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new((fabric, mode, transfer): (FabricKind, Mode, Transfer)) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let (address, listener) = if fabric == FabricKind::Soft {
            let name = format!("@offpath-test/{:?}", offpath_os::random::<8>());
            (name.clone(), Listener::bind(&name).unwrap().into())
        } else {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            (listener.local_addr().unwrap().to_string(), listener.into())
        };
        let mut network = Network::default();
        (network.fabric, network.mode, network.transfer) = (fabric, mode, transfer);
        let layout = Layout { buffers: 8, buffer_size: 16 << 10 };
        Self { network, layout, address, listener, key: ClusterKey::generate(), _alone }
    }

    pub fn with_cores(mut self, cores: u16) -> Self {
        self.network.cores = cores;
        self
    }

    pub fn node(&self, node: NodeId, key: &ClusterKey) -> Node {
        let (layout, poller) = (self.layout, Poller::new().unwrap());
        let pools = [(); 2].map(|()| Pool::create("test", layout, false).unwrap());
        let is_on_dpu = self.network.fabric == FabricKind::Doca;
        let mut exporter = is_on_dpu.then(|| Exporter::open(&self.network, &self.address).unwrap());
        let region = |(tenant, pool): (TenantId, &Pool)| {
            let len = layout.total_bytes() as usize;
            let memory = match &mut exporter {
                Some(exporter) => Memory::Exported(exporter.export(pool.as_fd(), len).unwrap()),
                None => Memory::Shared(pool.as_fd().try_clone_to_owned().unwrap()),
            };
            Region { tenant, layout, memory }
        };
        let setup = Setup {
            node,
            nodes: 2,
            addresses: vec![self.address.clone()],
            listener: (node == 0).then(|| self.listener.try_clone().unwrap()),
            key: key.clone(),
            regions: (0..).zip(&pools).map(region).collect(),
            largest_payload: layout.buffer_size,
            poller: poller.clone(),
            class: 0,
            share: Default::default(),
        };
        let fabric =
            offpath_fabric::open_for_engine(&self.network, setup, Wait::Sleep).unwrap().remove(0);
        let holders = pools.map(|pool| Holder::new(pool.clone(), pool.admit()));
        Node { fabric, holders, poller, seen: Vec::new(), _exporter: exporter }
    }

    pub fn pair(&self) -> [Node; 2] {
        let mut nodes = [0, 1].map(|node| self.node(node, &self.key));
        run_until(&mut nodes, are_linked);
        nodes.iter_mut().for_each(|node| node.seen.clear());
        nodes
    }
}

pub fn are_linked(nodes: &mut [Node; 2]) -> bool {
    nodes.iter().all(|node| node.fabric.has_room(0) && node.fabric.has_room(1))
}

impl Node {
    fn notify(&mut self, timeout: Duration) {
        let mut events = Events::default();
        self.poller.wait(&mut events, Some(timeout)).unwrap();
        while let Some(event) = events.pop() {
            self.fabric.notify(event);
        }
    }

    fn span(&self, region: TenantId, buffer: Buffer, len: u32) -> Span {
        let (layout, buffer) = (self.holders[0].pool().layout(), buffer.hand_to(ENGINE));
        Span { region, offset: layout.offset(buffer.index), len, buffer, peer: 0 }
    }

    pub fn post(&mut self, tenant: TenantId) {
        let buffer = self.holders[usize::from(tenant)].alloc().unwrap();
        let len = buffer.capacity() as u32;
        self.fabric.post_receive(self.span(tenant, buffer, len));
    }

    /// From tenant 0's pool. Writes the payload in place, so that the test itself makes no copy.
    pub fn send(&mut self, peer: NodeId, tenant: TenantId, id: u32, len: u32) -> Span {
        assert!(self.fabric.has_room(peer));
        let mut buffer = self.holders[0].alloc().unwrap();
        buffer.set_len(len as usize).unwrap();
        buffer.iter_mut().zip(pattern(id)).for_each(|(byte, value)| *byte = value);
        let (span, to) =
            (Span { peer, ..self.span(0, buffer, len) }, Address { tenant, ..Address::default() });
        let header = Header::new(Kind::Request, Address::default(), to, id);
        self.fabric.send(peer, &Header { len, buffer: span.buffer, ..header }, Some(span));
        span
    }

    pub fn claim(&self, span: Span, len: u32) -> Buffer {
        let claimed = self.holders[usize::from(span.region)].claim(ENGINE, span.buffer, len);
        claimed.expect("the fabric gave a buffer back twice")
    }

    pub fn received(&self) -> Vec<(Header, Option<Span>)> {
        let received = |completion: &Completion| match *completion {
            Completion::Received { header, into, .. } => Some((header, into)),
            _ => None,
        };
        self.seen.iter().filter_map(received).collect()
    }
}

pub fn pattern(seed: u32) -> impl Iterator<Item = u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(seed), next).skip(1).map(|state| (state >> 24) as u8)
}

/// Sleeps whenever both fabrics allow it, so a lost wake-up ends in a failure.
pub fn run_until(nodes: &mut [Node; 2], mut is_done: impl FnMut(&mut [Node; 2]) -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    loop {
        let mut worked = false;
        for node in nodes.iter_mut() {
            let before = node.seen.len();
            node.fabric.poll(&mut node.seen);
            worked |= node.seen.len() > before;
        }
        let is_done = is_done(nodes);
        nodes.iter_mut().for_each(|node| node.fabric.flush());
        if is_done {
            return;
        }
        let left = give_up.checked_duration_since(Instant::now()).expect("no progress");
        if !worked && nodes.iter_mut().all(|node| node.fabric.arm(true)) {
            await_either(nodes, left);
        }
        for node in nodes.iter_mut() {
            node.fabric.disarm();
            node.notify(Duration::ZERO);
        }
    }
}

fn await_either(nodes: &[Node; 2], timeout: Duration) {
    use rustix::event::{PollFd, PollFlags, poll};
    let mut pollers = nodes.each_ref().map(|node| PollFd::new(&node.poller, PollFlags::IN));
    let woken = poll(&mut pollers, Some(&timeout.try_into().unwrap()));
    assert_ne!(woken, Ok(0), "both sides slept with work undone");
}

/// For showing that something does not happen.
pub fn run_for(nodes: &mut [Node; 2], time: Duration) {
    let until = Instant::now() + time;
    while Instant::now() < until {
        for node in nodes.iter_mut() {
            node.notify(Duration::from_millis(1));
            node.fabric.poll(&mut node.seen);
            node.fabric.flush();
        }
    }
}
