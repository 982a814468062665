//! The memory agent: makes a node's pools, admits functions to them, stocks the engine with receive
//! buffers, and takes back what the dead held.
//!
//! Its state is the pools and its members' connections. The supervisor keeps a copy of each, so a
//! restarted agent carries on without any function noticing.
#![forbid(unsafe_code)]

mod doca;
mod hangs;
mod members;
mod supply;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use doca::Exports;
use members::Member;
use offpath_channel::Channel;
use offpath_control::attach::{Credential, refuse};
use offpath_control::lifeline::{Boot, Census, Keepsake, Lifeline};
use offpath_control::{ClusterKey, Lobby};
use offpath_manifest::{Manifest, Plan, TenantPlan};
use offpath_metrics::{Calls, Page};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_pool::{AGENT, Holder, Pool};
use offpath_wire::{FunctionId, NodeId, TenantId};
use slab::Slab;

/// Classes of poller tokens.
const LIFELINE: u32 = 0;
const LOBBY: u32 = 1;
const ENGINE_CHANNEL: u32 = 2;
const MEMBER: u32 = 3;
const DPU_LOBBY: u32 = 4;

struct Store {
    holder: Holder,
    /// Receive buffers that the engine has asked for and not yet got.
    owed: u32,
}

struct Agent {
    plan: Plan,
    node: NodeId,
    key: ClusterKey,
    cores: usize,
    engine_address: String,
    poller: Poller,
    lifeline: Lifeline,
    lobby: Lobby,
    /// Where the engine calls, if it is on a DPU.
    dpu_lobby: Option<Lobby>,
    stores: BTreeMap<TenantId, Store>,
    exports: Option<Exports>,
    members: Slab<Member>,
    engine: Option<Box<dyn Channel>>,
    /// By caller, with its tenant, and callee.
    calls: BTreeMap<(TenantId, FunctionId, FunctionId), Calls>,
}

/// Runs until the supervisor goes away.
pub fn run(mut lifeline: Lifeline, boot: Boot<Manifest>) -> io::Result<()> {
    let Boot { manifest, node, key, cores, addresses, windows, .. } = boot;
    let plan = manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    poller.add(&lifeline, Token::new(LIFELINE, 0), Interest::Input)?;
    let dpu_listener = lifeline.take(Keepsake::DpuListener).ok();
    let stores = open_stores(&plan, node, &windows, &mut lifeline)?;
    let lobby = |fd: OwnedFd, class| Lobby::new(fd.into(), &key, node, &poller, class);
    let mut agent = Agent {
        exports: if dpu_listener.is_some() { Exports::open(&plan, &stores)? } else { None },
        stores,
        dpu_lobby: dpu_listener.map(|it| lobby(it, DPU_LOBBY)).transpose()?,
        lobby: lobby(lifeline.take(Keepsake::Listener)?, LOBBY)?,
        engine_address: addresses[usize::from(node)].engine.clone(),
        members: Slab::new(),
        engine: None,
        calls: BTreeMap::new(),
        plan,
        node,
        key,
        cores,
        poller,
        lifeline,
    };
    for (what, fd) in agent.lifeline.take_rest() {
        if let Keepsake::Member { tenant, function, instance } = what {
            agent.watch(Member { tenant, function, instance, connection: fd.into() })?;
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
    lifeline: &mut Lifeline,
) -> io::Result<BTreeMap<TenantId, Store>> {
    let mut stores = BTreeMap::new();
    for (id, tenant) in plan.pools_on(node) {
        let pool = match lifeline.take(Keepsake::Pool(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let pool = create_pool(tenant, windows.get(&id).map(PathBuf::as_path))?;
                lifeline.keep(Keepsake::Pool(id), &pool)?;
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
            LOBBY | DPU_LOBBY => self.greet(event.token),
            _ => drop(self.lifeline.serve(|| self.census(), || self.measure())?),
        }
        Ok(())
    }

    fn census(&self) -> Census {
        Census {
            taken: self.stores.keys().map(|id| (*id, self.pool(*id).taken())).collect(),
            instances: self.members.iter().map(|(_, member)| member.function).collect(),
            ready: self.engine.is_some(),
            ..Census::default()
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
        let is_local = token.class == LOBBY;
        let lobby = if is_local { Some(&mut self.lobby) } else { self.dpu_lobby.as_mut() };
        let Some((connection, credential)) = lobby.and_then(|it| it.notify(&self.poller, token))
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
