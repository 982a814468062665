//! The memory agent: makes a node's pools, admits functions to them, stocks the engine with receive
//! buffers, and takes back what the dead held.
//!
//! Its state is the pools and its members' connections. The supervisor keeps a copy of each, so a
//! restarted agent carries on without any function noticing.
#![forbid(unsafe_code)]

mod members;
mod supply;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use members::Member;
use offpath_channel::Channel;
use offpath_control::attach::{Credential, refuse};
use offpath_control::lifeline::{Boot, Census, Keepsake, Lifeline};
use offpath_control::{ClusterKey, Lobby};
use offpath_manifest::{Manifest, Plan};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_pool::{AGENT, Holder, Pool};
use offpath_wire::{NodeId, TenantId};
use slab::Slab;

/// Classes of poller tokens.
const LIFELINE: u32 = 0;
const LOBBY: u32 = 1;
const ENGINE_CHANNEL: u32 = 2;
const MEMBER: u32 = 3;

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
    stores: BTreeMap<TenantId, Store>,
    members: Slab<Member>,
    engine: Option<Box<dyn Channel>>,
}

/// Runs until the supervisor goes away.
pub fn run(mut lifeline: Lifeline, boot: Boot<Manifest>) -> io::Result<()> {
    let Boot { manifest, node, key, cores, addresses } = boot;
    let plan = manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    poller.add(&lifeline, Token::new(LIFELINE, 0), Interest::Input)?;
    let mut agent = Agent {
        stores: open_stores(&plan, node, &mut lifeline)?,
        lobby: Lobby::new(lifeline.take(Keepsake::Listener)?.into(), &poller, LOBBY)?,
        engine_address: addresses[usize::from(node)].engine.clone(),
        members: Slab::new(),
        engine: None,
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

fn open_stores(
    plan: &Plan,
    node: NodeId,
    lifeline: &mut Lifeline,
) -> io::Result<BTreeMap<TenantId, Store>> {
    let mut stores = BTreeMap::new();
    for (id, tenant) in plan.pools_on(node) {
        let pool = match lifeline.take(Keepsake::Pool(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let pool = Pool::create(&tenant.name, tenant.layout, tenant.hugepages)?;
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
            LOBBY => self.greet(event.token),
            _ => self.lifeline.serve(|| Census {
                taken: self.stores.keys().map(|id| (*id, self.pool(*id).taken())).collect(),
                ready: true,
                ..Census::default()
            })?,
        }
        Ok(())
    }

    fn greet(&mut self, token: Token) {
        let Some((connection, credential)) = self.lobby.notify(&self.poller, token) else { return };
        let outcome = match credential {
            Credential::Token(token) if self.key.accepts_token(self.node, &token) => {
                self.admit(&connection, token)
            }
            Credential::Engine { proof, fresh } if self.key.accepts_engine(self.node, &proof) => {
                self.link_engine(&connection, fresh)
            }
            _ => Err(io::Error::other("the token is not for this node of this deployment")),
        };
        if let Err(error) = outcome {
            refuse(&connection, error.to_string());
        }
    }
}
