//! The lambda runtime as a part of an app: a node of the fabric that the gateway and host functions
//! call like any other, and a daemon that takes its supervisor's directives.
//!
//! ```text
//! gateway ──┐              ┌── port (DPDK or UDP)
//!           ├── fabric ── runtime
//! engines ──┘
//! ```

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use offpath_control::blob;
use offpath_control::control_socket::{Boot, ControlSocket, Directive, InheritedFd, Report};
use offpath_lambda_runtime::{Runtime, Set, Versions};
use offpath_manifest::{Manifest, Plan};
use offpath_metrics::{Metric, Page, seconds};
use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_transport::Endpoint;
use offpath_wire::NodeId;

use super::fabric_calls::FabricCalls;
use super::with_causes;
use crate::cores;

/// Classes of poller tokens.
const CONTROL_SOCKET: u32 = 0;
const FABRIC: u32 = 1;
const RUNTIME: u32 = 2;
const LOADED: u32 = 3;
const STOP: u32 = 4;
const OTHER_CORES: u32 = 5;

/// Each program's WebAssembly, by its lambdas' file.
pub type Programs = BTreeMap<PathBuf, Vec<u8>>;

/// Makes machine code for those of a plan's lambdas that are not running as they are.
pub type Load = Arc<dyn Fn(&Plan, &Programs, &Versions) -> io::Result<Vec<Set>> + Send + Sync>;

/// A reload whose lambdas are being loaded on another thread.
struct Swap {
    serial: u64,
    /// Readable once the thread has finished.
    _alarm: UnixStream,
    thread: JoinHandle<io::Result<(Plan, Vec<Set>)>>,
}

struct Daemon {
    plan: Plan,
    node: NodeId,
    side: &'static str,
    poller: Poller,
    control_socket: ControlSocket,
    load: Load,
    runtime: Runtime,
    fabric: FabricCalls,
    swap: Option<Swap>,
}

/// Serves until the supervisor goes away or `stop` is readable.
pub fn run(
    mut control_socket: ControlSocket,
    boot: Boot<Manifest>,
    stop: UnixStream,
    load: Load,
) -> io::Result<()> {
    let mut plan = boot.manifest.plan().map_err(io::Error::other)?;
    if let Some(reloaded) = &boot.reloaded {
        plan = plan.rerouted(reloaded.plan().map_err(io::Error::other)?);
    }
    let programs = blob::open(vec![control_socket.take(InheritedFd::Programs)?])?;
    let (sets, wait) =
        (load(&plan, &programs, &Versions::new())?, plan.network.wait.resolve(boot.has_spare_core));
    let (runtime, others) = cores::start(&plan.runtime, sets, wait).map_err(with_causes)?;
    drop(programs);
    let poller = Poller::new()?;
    let listener = Some(control_socket.take(InheritedFd::FabricListener)?);
    poller.add(&*others.alarm, Token::new(OTHER_CORES, 0), Interest::InputEdge)?;
    let endpoint = Endpoint::open(&plan, &boot, listener, poller.clone(), FABRIC)?;
    let fabric = FabricCalls::new(&plan, endpoint, others);
    poller.add(&control_socket, Token::new(CONTROL_SOCKET, 0), Interest::Input)?;
    poller.add(&runtime, Token::new(RUNTIME, 0), Interest::Input)?;
    poller.add(&stop, Token::new(STOP, 0), Interest::Input)?;
    let is_on_sockets = fabric.endpoint.transport.is_on_sockets() || plan.runtime.listen.is_some();
    let pacer = Pacer::new(wait, is_on_sockets);
    let (node, side) = (boot.node, boot.side());
    Daemon { plan, node, side, poller, control_socket, load, runtime, fabric, swap: None }
        .run(pacer)
}

impl Daemon {
    fn run(mut self, mut pacer: Pacer) -> io::Result<()> {
        let mut events = Events::default();
        loop {
            let now = clock::now();
            let worked = self.fabric.receive(&mut self.runtime, now) | self.runtime.step(now);
            self.fabric.answer(&mut self.runtime, now);
            match pacer.next(now, worked) {
                Pace::Continue => continue,
                Pace::Peek => self.poller.wait(&mut events, Some(Duration::ZERO))?,
                Pace::Sleep => {
                    let wake_at = self.fabric.arm().unwrap_or(now).min(self.runtime.next_due());
                    self.poller.wait(&mut events, clock::until(wake_at, now))?;
                    self.fabric.endpoint.transport.disarm();
                }
            }
            while let Some(event) = events.pop() {
                if event.token.class == STOP {
                    return Ok(());
                }
                self.notify(event, &pacer)?;
            }
        }
    }

    fn notify(&mut self, event: Event, pacer: &Pacer) -> io::Result<()> {
        match event.token.class {
            FABRIC => self.fabric.endpoint.transport.notify(event),
            LOADED => self.finish_swap()?,
            CONTROL_SOCKET => match self.control_socket.serve_with_probe(
                || self.fabric.endpoint.snapshot(),
                || self.measure(pacer),
                |probe| self.fabric.others.pass_round(Arc::new(probe)),
            )? {
                Some((Directive::Weigh(directive), _)) => {
                    let tenant = &mut self.plan.tenants[usize::from(directive.tenant)];
                    tenant.weight = directive.weight;
                    self.runtime.set_weight(&tenant.name, directive.weight);
                    for core in &self.fabric.others.remotes {
                        let (name, weight) = (tenant.name.clone(), tenant.weight);
                        core.tell(move |runtime| runtime.set_weight(&name, weight));
                    }
                    self.fabric.endpoint.transport.set_weight(directive.tenant, directive.weight);
                }
                Some((Directive::Reload(serial), blobs)) => {
                    if let Err(error) = self.begin_swap(serial, blobs) {
                        self.control_socket
                            .report(&Report::Reloaded(serial, Err(error.to_string())))?;
                    }
                }
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }

    fn begin_swap(&mut self, serial: u64, mut blobs: Vec<OwnedFd>) -> io::Result<()> {
        if self.swap.is_some() {
            return Err(io::Error::other("the last reload's lambdas are still loading; try again"));
        }
        let (alarm, bell) = UnixStream::pair()?;
        self.poller.add(&alarm, Token::new(LOADED, 0), Interest::Input)?;
        let (load, running, versions) =
            (self.load.clone(), self.plan.clone(), self.runtime.versions());
        let thread = thread::Builder::new().spawn(move || {
            let _bell = bell;
            let programs = blob::open(Vec::from_iter(blobs.pop()))?;
            let manifest: Manifest = blob::open(blobs)?;
            let plan = running.rerouted(manifest.plan().map_err(io::Error::other)?);
            load(&plan, &programs, &versions).map(|sets| (plan, sets))
        })?;
        self.swap = Some(Swap { serial, _alarm: alarm, thread });
        Ok(())
    }

    fn finish_swap(&mut self) -> io::Result<()> {
        let Some(Swap { serial, thread, .. }) = self.swap.take() else { return Ok(()) };
        let loaded = thread.join().unwrap_or_else(|_| Err(io::Error::other("loading panicked")));
        let swapped = loaded.and_then(|(plan, sets)| {
            // One may have changed meanwhile.
            let weights =
                || self.plan.tenants.iter().map(|it| (it.name.clone(), it.weight)).collect();
            let mut sets = sets.into_iter().map(|set| Set { weights: weights(), ..set });
            self.runtime.swap(sets.next().expect("there is a core"))?;
            cores::swap(&self.fabric.others.remotes, sets).map_err(with_causes)?;
            self.plan = self.plan.rerouted(plan);
            self.fabric.set_rules(&self.plan);
            Ok(())
        });
        self.control_socket
            .report(&Report::Reloaded(serial, swapped.map_err(|error| error.to_string())))
    }

    fn measure(&self, pacer: &Pacer) -> Page {
        let mut page = Page::on(self.plan.node_name(self.node));
        page.add(Metric::Busy, &[("role", "lambdas"), ("side", self.side)], seconds(pacer.busy()));
        cores::add_counts(&self.fabric.others.remotes, self.runtime.counts()).report(&mut page);
        self.fabric.endpoint.transport.measure(&self.plan, self.node, &mut page);
        page
    }
}
