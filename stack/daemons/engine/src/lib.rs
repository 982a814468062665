//! The network engine (NADINO's DNE on a DPU, its CNE on a host): one run-to-completion loop that
//! routes descriptors between a node's functions and the fabric. Further cores drive the links.
//!
//! It never maps a pool, because a DPU's cores could not; this crate does not even depend on the
//! one that does. It believes nothing that a function writes, and evicts one that sends nonsense.
#![forbid(unsafe_code)]

mod demand;
mod elastic;
mod instances;
mod pools;
mod switch;
mod traces;
mod tracker;

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use elastic::ReplicaSets;
use instances::Instances;
use offpath_channel::comch;
use offpath_control::Acceptor;
use offpath_control::attach::{Credential, refuse};
use offpath_control::control_socket::{Boot, ControlSocket, Directive, InheritedFd, Snapshot};
use offpath_fabric::{Setup, host_memory};
use offpath_manifest::{FabricKind, Manifest, Network, Plan, Start};
use offpath_metrics::{Metric, Page, seconds};
use offpath_os::clock::{self, Nanos};
use offpath_os::pace::{Pace, Pacer};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_transport::{Arrival, Transport};
use offpath_wire::NodeId;
use tracker::Tracker;

/// Classes of poller tokens.
const CONTROL_SOCKET: u32 = 0;
const ACCEPTOR: u32 = 1;
const AGENT: u32 = 2;
const FABRIC: u32 = 3;
const INSTANCE: u32 = 4;
const DRILL: u32 = 5;
const COMCH: u32 = 6;

struct Engine {
    plan: Plan,
    node: NodeId,
    side: &'static str,
    poller: Poller,
    control_socket: ControlSocket,
    acceptor: Acceptor,
    tracker: Tracker,
    traces: traces::Traces,
    instances: Instances,
    replica_sets: ReplicaSets,
    /// On a BlueField, what all the instances' channels go through.
    comch: Option<comch::Server>,
    transport: Transport,
    /// Gets a byte for each SIGUSR1, which breaks a fabric connection to rehearse recovery.
    drills: UnixStream,
    /// Read once for each pass.
    now: Nanos,
}

/// Runs until the supervisor goes away.
pub fn run(mut control_socket: ControlSocket, boot: Boot<Manifest>) -> io::Result<()> {
    let mut plan = boot.manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    let (drills, raise) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGUSR1, raise)?;
    poller.add(&drills, Token::new(DRILL, 0), Interest::Input)?;
    let (regions, agent) = pools::await_agent(&plan, &boot)?;
    let tracker = Tracker::open(&plan, &boot, agent, poller.clone())?;
    let side = boot.side();
    let Boot { node, key, has_spare_core, addresses, is_dpu, .. } = boot;
    let setup = Setup {
        node,
        nodes: plan.nodes.len(),
        addresses: addresses.iter().map(|node| node.fabric.clone()).collect(),
        listener: Some(control_socket.take(InheritedFd::FabricListener)?),
        key: key.clone(),
        regions,
        largest_payload: plan.largest_payload(),
        poller: poller.clone(),
        class: FABRIC,
        share: Default::default(),
    };
    if plan.network.fabric == FabricKind::Doca && is_dpu {
        host_memory::settle(&mut plan.network, &setup)?;
    }
    let wait = plan.network.wait.resolve(has_spare_core);
    let fabrics = offpath_fabric::open_for_engine(&plan.network, setup, wait)?;
    let transport = Transport::new(&plan, node, fabrics);
    let acceptor = Acceptor::new(
        control_socket.take(InheritedFd::Listener)?.into(),
        &key,
        node,
        &poller,
        ACCEPTOR,
    )?;
    poller.add(&control_socket, Token::new(CONTROL_SOCKET, 0), Interest::Input)?;
    let pacer = Pacer::new(wait, transport.is_on_sockets() || plan.network.channel.is_on_sockets());
    let (instances, replica_sets) = (Instances::new(&plan), ReplicaSets::new(&plan, node));
    let Network { channel, dpu_pci, host_pci, .. } = plan.network;
    let serve =
        || comch::Server::start(channel, [dpu_pci, host_pci], &poller, Token::new(COMCH, 0));
    let comch = channel.is_comch().then(serve).transpose()?;
    let now = 0;
    Engine {
        plan,
        node,
        side,
        poller,
        control_socket,
        acceptor,
        tracker,
        traces: traces::Traces::default(),
        instances,
        replica_sets,
        comch,
        transport,
        drills,
        now,
    }
    .run(pacer)
}

impl Engine {
    fn run(mut self, mut pacer: Pacer) -> io::Result<()> {
        let (mut arrivals, mut events) = (Vec::new(), Events::default());
        self.repeat_notices();
        loop {
            self.comch.iter().try_for_each(comch::Server::poll)?;
            let worked = self.pass(&mut arrivals);
            pacer.heed_doorbells(self.instances.ready.has_parked());
            match pacer.next(self.now, worked) {
                Pace::Continue => continue,
                Pace::Peek => self.poller.wait(&mut events, Some(Duration::ZERO))?,
                Pace::Sleep => {
                    let wake_at = self.arm().unwrap_or(self.now);
                    self.poller.wait(&mut events, clock::until(wake_at, self.now))?;
                    self.disarm();
                }
            }
            while let Some(event) = events.pop() {
                self.notify(event, &pacer)?;
            }
        }
    }

    /// Receive, transmit, then ring the doorbells. Returns whether there was anything to do.
    fn pass(&mut self, arrivals: &mut Vec<Arrival>) -> bool {
        self.now = clock::now();
        self.transport.poll(self.now, arrivals);
        let mut worked = !arrivals.is_empty();
        arrivals.drain(..).for_each(|arrival| self.on_arrival(arrival));
        let mut turn = 0;
        while let Some(&place) = self.instances.ready.awake().get(turn) {
            worked |= self.serve_instance(place);
            turn += 1;
        }
        worked |= self.serve_agent();
        self.serve_replica_sets();
        self.tracker.flush(&self.transport, self.now);
        self.transport.flush(self.now);
        self.instances.each_awake(|instance| instance.channel.flush());
        // Comch's channels have no doorbells of their own.
        if self.comch.is_none() {
            self.instances.park_idle(self.now);
        }
        worked
    }

    /// Returns when to wake at the latest, or `None` if there is work to do.
    fn arm(&mut self) -> Option<Nanos> {
        let wake_at =
            self.transport.arm()?.min(self.tracker.arm()?).min(self.replica_sets.review_at);
        self.comch.iter().all(comch::Server::arm).then_some(())?;
        let mut wake_at = Some(wake_at);
        self.instances.each_awake(|it| {
            wake_at = wake_at.filter(|_| it.channel.arm()).map(|at| at.min(it.next_chore()));
        });
        wake_at
    }

    fn disarm(&mut self) {
        self.transport.disarm();
        self.tracker.disarm();
        self.instances.each_awake(|instance| instance.channel.disarm());
    }

    fn notify(&mut self, event: Event, pacer: &Pacer) -> io::Result<()> {
        match event.token.class {
            FABRIC => self.transport.notify(event),
            INSTANCE => {
                if let Some(instance) = self.instances.get(event.token.index as usize) {
                    instance.channel.notify(event);
                }
            }
            AGENT => {
                if self.tracker.notify(event)? {
                    self.repeat_notices();
                }
            }
            ACCEPTOR => match self.acceptor.notify(&self.poller, event.token) {
                Some((connection, Credential::Ticket(ticket))) => {
                    // A forked child would have to open a DOCA device, which takes longer than
                    // all the rest of its start. So it keeps the connection that it came by.
                    let function = self.plan.functions.get(usize::from(ticket.function));
                    let is_forked = function.is_some_and(|it| it.spec.start == Start::Fork);
                    let comch = self.comch.as_ref().filter(|_| !is_forked);
                    let kind = self.plan.network.channel;
                    match self.instances.attach(&connection, ticket, kind, comch, &self.poller) {
                        Ok(place) => self.welcome(place, &ticket),
                        Err(error) => refuse(&connection, error.to_string()),
                    }
                }
                Some((connection, _)) => refuse(&connection, "that is no ticket for this engine"),
                None => {}
            },
            COMCH => {}
            DRILL => self.drills.read_exact(&mut [0]).map(|()| self.transport.inject_fault())?,
            _ => {
                let heard = self.control_socket.serve_with_probe(
                    || self.snapshot(),
                    || self.measure(pacer),
                    |probe| self.transport.pass_round(Arc::new(probe)),
                )?;
                if let Some((Directive::Weigh(directive), _)) = heard {
                    self.transport.set_weight(directive.tenant, directive.weight);
                }
            }
        }
        Ok(())
    }

    fn measure(&self, pacer: &Pacer) -> Page {
        let mut page = Page::on(self.plan.node_name(self.node));
        let busy = pacer.busy() + self.transport.busy();
        page.add(Metric::Busy, &[("role", "engine"), ("side", self.side)], seconds(busy));
        for (id, it) in
            (0..).zip(&self.plan.functions).filter(|(_, it)| it.nodes.contains(&self.node))
        {
            let labels = [("tenant", &*self.plan.tenant(it.tenant).name), ("function", &it.name)];
            page.add(Metric::OpenRequests, &labels, self.instances.open_requests(id));
            if let Some(held) = self.replica_sets.held(id) {
                page.add(Metric::HeldRequests, &labels, held);
            }
        }
        self.transport.measure(&self.plan, self.node, &mut page);
        page
    }

    fn snapshot(&self) -> Snapshot {
        let pools = || self.plan.pools_on(self.node).map(|(id, _)| (id, self.transport.stock(id)));
        Snapshot {
            posted: pools().map(|(tenant, stock)| (tenant, stock.posted)).collect(),
            instances: self.instances.functions(),
            ready: self.transport.is_fully_connected(),
            ..Snapshot::default()
        }
    }
}
