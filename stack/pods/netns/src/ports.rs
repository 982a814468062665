//! A half's share of the port space: what is bound here, and what the other side holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::binds::{BindWatch, Binding, Claims, MAX_BINDINGS, MAX_NAMESPACES};
use anyhow::{Context, Result};

use crate::namespace::Namespace;
use crate::netlink::{self, PortSets};
use crate::values::{Port, Protocol};

pub type Ports = BTreeSet<Port>;

/// When it is dropped, the namespace's binds are neither seen nor refused any more.
pub struct PortSpace {
    watch: Arc<BindWatch>,
    namespace: u64,
    sets: PortSets,
    pub local: Ports,
    pub remote: Ports,
    /// By socket, the binds that wait for the other side's verdict.
    claimed: BTreeMap<u64, Port>,
    /// What the sets hold.
    steered: Ports,
}

fn port(binding: &Binding) -> Option<Port> {
    let protocol = Protocol::ALL.into_iter().find(|it| *it as u32 == binding.protocol)?;
    Some(Port { protocol, number: binding.port.try_into().ok()? })
}

fn missing(from: &Ports, ports: &Ports) -> Vec<Port> {
    ports.difference(from).copied().collect()
}

impl PortSpace {
    pub fn watch(watch: &Arc<BindWatch>, namespace: &Namespace) -> Result<Self> {
        let mut space = Self {
            watch: watch.clone(),
            namespace: namespace.cookie,
            sets: namespace.enter(|| Ok(PortSets::open()?)).context("cannot reach nftables")?,
            local: Ports::new(),
            remote: Ports::new(),
            claimed: BTreeMap::new(),
            steered: Ports::new(),
        };
        let watched = watch.watch(namespace.cookie, Some(Claims::Never));
        watched.with_context(|| format!("cannot watch more than {MAX_NAMESPACES} namespaces"))?;
        let list = || {
            namespace
                .enter(|| Ok(netlink::bound_sockets()?))
                .context("cannot list the sockets, which takes the modules tcp_diag and udp_diag")
        };
        let earlier = list()?;
        for (socket, port) in &earlier {
            watch.record(*socket, Some(space.binding(*port)))?;
        }
        // One that closed before it was recorded would otherwise stay for good.
        let still = if earlier.is_empty() { earlier.clone() } else { list()? };
        for socket in earlier.keys().filter(|it| !still.contains_key(it)) {
            watch.record(*socket, None)?;
        }
        space.take_local(&watch.bound()?);
        Ok(space)
    }

    fn binding(&self, Port { protocol, number }: Port) -> Binding {
        Binding { namespace: self.namespace, protocol: protocol as u32, port: number.into() }
    }

    /// Picks its own from the sockets of all namespaces. Returns whether its ports have changed.
    pub fn take_local(&mut self, bound: &[(u64, Binding)]) -> bool {
        let own = bound.iter().filter(|(_, it)| it.namespace == self.namespace);
        let local = Ports::from_iter(own.filter_map(|(_, it)| port(it)));
        std::mem::replace(&mut self.local, local) != self.local
    }

    /// On one core, a bind that waited would keep the daemon from answering it.
    pub fn set_claims(&self, claims: Claims) -> Result<()> {
        let can_wait = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        self.watch.watch(self.namespace, Some(if can_wait { claims } else { Claims::Never }))
    }

    /// Picks its own from all that wait. Returns the new ones, and whether any is over.
    pub fn take_claims(&mut self, all: &[(u64, Binding)]) -> (Vec<(u64, Port)>, bool) {
        let own = all.iter().filter(|(_, it)| it.namespace == self.namespace);
        let own = own.filter_map(|(socket, it)| Some((*socket, port(it)?))).collect();
        let old = std::mem::replace(&mut self.claimed, own);
        let not_in = |all: &BTreeMap<u64, Port>, other: &BTreeMap<_, _>| {
            Vec::from_iter(all.clone().into_iter().filter(|it| other.get(&it.0) != Some(&it.1)))
        };
        (not_in(&self.claimed, &old), !not_in(&old, &self.claimed).is_empty())
    }

    /// What the other side must leave alone.
    pub fn held(&self) -> Ports {
        self.local.iter().chain(self.claimed.values()).copied().collect()
    }

    /// Gives the other side a port, unless it is bound here.
    pub fn grant(&mut self, port: Port) -> Result<bool> {
        let (binding, before) = (self.binding(port), self.remote.clone());
        self.set_remote(&before | &[port].into())?;
        let is_free = self.watch.bound()?.iter().all(|(_, it)| *it != binding);
        if !is_free {
            self.set_remote(before)?;
        }
        Ok(is_free)
    }

    pub fn set_remote(&mut self, remote: Ports) -> Result<()> {
        for port in missing(&remote, &self.remote) {
            self.watch.bar(self.binding(port), false)?;
            self.remote.remove(&port);
        }
        for port in missing(&self.remote, &remote) {
            let barred = self.watch.bar(self.binding(port), true);
            barred.with_context(|| format!("the other node holds over {MAX_BINDINGS} ports"))?;
            self.remote.insert(port);
        }
        Ok(())
    }

    /// Takes the word of the sets, as an earlier daemon has left them.
    pub fn adopt(&mut self) -> Result<()> {
        self.steered = Ports::from_iter(self.sets.list()?);
        self.set_remote(self.steered.clone())
    }

    /// For when the table has gone, and the sets with it.
    pub fn forget_remote(&mut self) -> Result<()> {
        self.steered.clear();
        self.set_claims(Claims::Never)?;
        self.set_remote(Ports::new())
    }

    /// Brings the sets up to date. A port that both sides hold serves each side's own clients.
    pub fn steer(&mut self) -> Result<()> {
        let wanted = &self.remote - &self.local;
        let added = self.sets.add(&missing(&self.steered, &wanted));
        added
            .and_then(|()| self.sets.remove(&missing(&wanted, &self.steered)))
            .context("cannot change the sets of ports")?;
        self.steered = wanted;
        Ok(())
    }

    pub fn conflicts(&self) -> Ports {
        &self.local & &self.remote
    }
}

impl Drop for PortSpace {
    fn drop(&mut self) {
        let _ = self.set_remote(Ports::new());
        let _ = self.watch.watch(self.namespace, None);
        for (socket, binding) in self.watch.bound().unwrap_or_default() {
            if binding.namespace == self.namespace {
                let _ = self.watch.record(socket, None);
            }
        }
    }
}
