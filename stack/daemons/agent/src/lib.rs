//! The memory agent: makes a node's pools, admits functions to them, stocks the engine with receive
//! buffers, and takes back what the dead held.
//!
//! Its state is the pools and its members' connections. The supervisor keeps a copy of each, so a
//! restarted agent carries on without any function noticing.
#![forbid(unsafe_code)]

mod exports;
mod hangs;
mod introductions;
mod members;
mod supply;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use exports::Exports;
use members::Member;
use offpath_channel::Channel;
use offpath_control::attach::{Answer, Credential, refuse};
use offpath_control::control_socket::{Boot, ControlSocket, Directive, InheritedFd, Snapshot};
use offpath_control::{Acceptor, ClusterKey};
use offpath_manifest::{Manifest, Plan, TenantPlan};
use offpath_metrics::{Calls, Page};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_pool::{AGENT, Holder, Pool};
use offpath_wire::{FunctionId, NodeId, TenantId};
use slab::Slab;

/// Classes of poller tokens.
const CONTROL_SOCKET: u32 = 0;
const ACCEPTOR: u32 = 1;
const ENGINE_CHANNEL: u32 = 2;
const MEMBER: u32 = 3;
const DPU_ACCEPTOR: u32 = 4;

struct Store {
    holder: Holder,
    /// Receive buffers that the engine has asked for and not yet got.
    owed: u32,
}

struct Agent {
    plan: Plan,
    node: NodeId,
    key: ClusterKey,
    has_spare_core: bool,
    engine_address: String,
    poller: Poller,
    control_socket: ControlSocket,
    acceptor: Acceptor,
    /// Where the engine calls, if it is on a DPU.
    dpu_acceptor: Option<Acceptor>,
    stores: BTreeMap<TenantId, Store>,
    exports: Option<Exports>,
    members: Slab<Member>,
    engine: Option<Box<dyn Channel>>,
    /// By caller, with its tenant, and callee.
    calls: BTreeMap<(TenantId, FunctionId, FunctionId), Calls>,
}

/// Runs until the supervisor goes away.
pub fn run(mut control_socket: ControlSocket, boot: Boot<Manifest>) -> io::Result<()> {
    let Boot { manifest, node, key, has_spare_core, addresses, windows, .. } = boot;
    let plan = manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    poller.add(&control_socket, Token::new(CONTROL_SOCKET, 0), Interest::Input)?;
    let dpu_listener = control_socket.take(InheritedFd::DpuListener).ok();
    let stores = open_stores(&plan, node, &windows, &mut control_socket)?;
    let acceptor = |fd: OwnedFd, class| Acceptor::new(fd.into(), &key, node, &poller, class);
    let engine_address = addresses[usize::from(node)].engine.clone();
    let export = || Exports::open(&plan, &engine_address, &stores);
    let mut agent = Agent {
        exports: if dpu_listener.is_some() { export()? } else { None },
        stores,
        dpu_acceptor: dpu_listener.map(|it| acceptor(it, DPU_ACCEPTOR)).transpose()?,
        acceptor: acceptor(control_socket.take(InheritedFd::Listener)?, ACCEPTOR)?,
        engine_address,
        members: Slab::new(),
        engine: None,
        calls: BTreeMap::new(),
        plan,
        node,
        key,
        has_spare_core,
        poller,
        control_socket,
    };
    for (what, fd) in agent.control_socket.take_rest() {
        if let InheritedFd::Member { tenant, function, instance } = what {
            let member = Member::new(tenant, function, instance, fd.into());
            let _ = member.connection.try_send(&Answer::Adopted, &[]);
            agent.watch(member)?;
        }
    }
    agent.run()
}

fn create_pool(tenant: &TenantPlan, window: Option<&Path>) -> io::Result<Pool> {
    let TenantPlan { name, layout, hugepages, .. } = tenant;
    let Some(window) = window else { return Pool::create(name, *layout, *hugepages) };
    Pool::create_in(offpath_os::shm::open_window(window)?, *layout).map_err(|error| {
        let cure = "lower its `buffers` or give it a larger window";
        io::Error::other(format!("tenant {name} in {}: {error}; {cure}", window.display()))
    })
}

fn open_stores(
    plan: &Plan,
    node: NodeId,
    windows: &BTreeMap<TenantId, PathBuf>,
    control_socket: &mut ControlSocket,
) -> io::Result<BTreeMap<TenantId, Store>> {
    let mut stores = BTreeMap::new();
    for (id, tenant) in plan.pools_on(node) {
        let pool = match control_socket.take(InheritedFd::Pool(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let pool = create_pool(tenant, windows.get(&id).map(PathBuf::as_path))?;
                control_socket.keep(InheritedFd::Pool(id), &pool)?;
                pool
            }
            adopted => Pool::open(adopted?, tenant.layout)?,
        };
        stores.insert(id, Store { holder: Holder::new(pool, AGENT), owed: 0 });
    }
    Ok(stores)
}

impl Agent {
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::default();
        loop {
            let timeout = self.supply();
            self.poller.wait(&mut events, timeout)?;
            while let Some(event) = events.pop() {
                self.notify(event)?;
            }
        }
    }

    fn pool(&self, tenant: TenantId) -> &Pool {
        self.stores[&tenant].holder.pool()
    }

    fn notify(&mut self, event: Event) -> io::Result<()> {
        match event.token.class {
            ENGINE_CHANNEL => self.engine.iter_mut().for_each(|engine| engine.notify(event)),
            MEMBER => self.check_on(event.token.index as usize)?,
            ACCEPTOR | DPU_ACCEPTOR => self.greet(event.token),
            _ => {
                let heard = self.control_socket.serve(|| self.snapshot(), || self.measure())?;
                if let Some((Directive::Retire(function, replica), _)) = heard {
                    self.retire(function, replica)?;
                }
            }
        }
        Ok(())
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            taken: self.stores.keys().map(|id| (*id, self.pool(*id).taken())).collect(),
            instances: self.members.iter().map(|(_, member)| member.function).collect(),
            ready: self.engine.is_some(),
            ..Snapshot::default()
        }
    }

    fn measure(&self) -> Page {
        let mut page = Page::on(self.plan.node_name(self.node));
        for ((tenant, caller, callee), calls) in &self.calls {
            let [caller, callee] = [caller, callee].map(|id| self.plan.function_name(*id));
            page.add_calls(&self.plan.tenant(*tenant).name, caller, callee, calls);
        }
        page
    }

    fn greet(&mut self, token: Token) {
        let is_local = token.class == ACCEPTOR;
        let acceptor = if is_local { Some(&mut self.acceptor) } else { self.dpu_acceptor.as_mut() };
        let Some((connection, credential)) = acceptor.and_then(|it| it.notify(&self.poller, token))
        else {
            return;
        };
        let outcome = match credential {
            Credential::Token(token) if is_local => self.admit(&connection, token),
            Credential::Engine { fresh, .. } => self.link_engine(&connection, fresh),
            _ => Err(io::Error::other("an agent takes only an engine, or a token on its own host")),
        };
        if let Err(error) = outcome {
            refuse(&connection, error.to_string());
        }
    }
}
