//! Which machine runs which part of an app. Every machine works this out alike, by itself.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use offpath_wire::ChannelKind;
use serde::Serialize;

use super::{Dpu, Engines, Inventory, Model, Node, NodeRole, dpu_name, host_and_port};
use crate::{FabricKind, Gateway, Manifest, Network, Plan, Problem};

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The app's, with a fabric and a channel that reach other machines.
    pub network: Network,
    /// By the app's name for the node.
    pub nodes: BTreeMap<String, PlacedNode>,
    /// `None` if the app has no routes.
    pub gateway: Option<PlacedGateway>,
}

/// Where one of an app's worker nodes runs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlacedNode {
    pub host: String,
    /// The machine that runs the engine, unless the host does.
    pub dpu: Option<String>,
    pub fabric: SocketAddr,
    /// Where the two listen for each other, on their data ports.
    pub agent: Option<SocketAddr>,
    pub engine: Option<SocketAddr>,
    /// By tenant.
    pub windows: BTreeMap<String, PathBuf>,
}

impl PlacedNode {
    const LAMBDAS: u16 = 3;

    /// The fabric address of a lambda runtime beside the engine.
    pub fn lambdas(&self) -> SocketAddr {
        SocketAddr::new(self.fabric.ip(), self.fabric.port().wrapping_add(Self::LAMBDAS))
    }
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlacedGateway {
    pub machine: String,
    pub listen: String,
    /// The share of requests that it traces.
    pub trace: f64,
}

impl Placement {
    /// The app's node whose functions `machine` runs.
    pub fn hosted_by(&self, machine: &str) -> Option<&str> {
        self.nodes
            .iter()
            .find(|(_, placed_node)| placed_node.host == machine)
            .map(|(node, _)| node.as_str())
    }
}

impl Inventory {
    /// Changes the manifest's fabric, channel and gateway address to suit this cluster.
    pub(crate) fn place(&self, manifest: &mut Manifest) -> Result<Placement, Problem> {
        let plan = manifest.plan()?;
        let hosts = self.hosts_for(&manifest.nodes)?;
        if let Some(lambda) = plan.lambdas.first() {
            let port = self.cluster.port.checked_add(PlacedNode::LAMBDAS);
            if port.is_none_or(|port| port == self.cluster.metrics_port) {
                let cause = "needs the third port after the inventory's `cluster.port` to be free";
                return Err(Problem::at(&["functions", &lambda.name, "lambda"], cause));
            }
        }
        let network = &mut manifest.network;
        if network.fabric == FabricKind::Soft {
            network.fabric = self.cluster.fabric;
        }
        if network.fabric == FabricKind::Doca && self.cluster.engines == Engines::Host {
            network.fabric = FabricKind::Verbs;
        }
        let mut nodes = BTreeMap::new();
        for ((id, name), host) in (0..).zip(&manifest.nodes).zip(hosts) {
            let tenants: Vec<_> = plan.pools_on(id).map(|(_, it)| it.name.clone()).collect();
            nodes.insert(name.clone(), self.placed_node(host, network.fabric, tenants)?);
        }
        if let Some(dpu) = nodes.values().find_map(|placed_node| placed_node.dpu.as_ref()) {
            network.channel = channel_to(dpu, network)?;
        }
        let gateway = plan.gateway_node.map(|_| self.placed_gateway(&plan, &nodes)).transpose()?;
        if let Some(gateway) = &gateway {
            manifest.gateway.listen.clone_from(&gateway.listen);
        }
        Ok(Placement { network: manifest.network.clone(), nodes, gateway })
    }

    /// For each of an app's nodes the worker of that name, or else the next that is free.
    fn hosts_for(&self, nodes: &[String]) -> Result<Vec<&String>, Problem> {
        let workers: Vec<_> = self.with_role(NodeRole::Worker).map(|(name, _)| name).collect();
        let mut free = workers.iter().filter(|it| !nodes.contains(it));
        let host = |node| workers.iter().find(|it| **it == node).or_else(|| free.next()).copied();
        nodes.iter().map(host).collect::<Option<_>>().ok_or_else(|| {
            let cause = format!(
                "the app has {} nodes, but only {} of the inventory's have the role `worker`",
                nodes.len(),
                workers.len()
            );
            Problem::at(&["nodes"], cause)
        })
    }

    /// The DPU of `node`, if its engine runs there.
    fn offload<'a>(&self, node: &'a Node, fabric: FabricKind) -> Option<&'a Dpu> {
        let can_reach_pools =
            |it: &&Dpu| (it.model == Model::Virtual) != (fabric == FabricKind::Doca);
        node.dpu.as_ref().filter(can_reach_pools).filter(|_| self.cluster.engines == Engines::Auto)
    }

    fn placed_node(
        &self,
        host: &str,
        fabric: FabricKind,
        tenants: Vec<String>,
    ) -> Result<PlacedNode, Problem> {
        let (node, port) = (&self.nodes[host], self.cluster.port);
        let refuse = |cause: String| Err(Problem::at(&["network", "fabric"], cause));
        let Some(dpu) = self.offload(node, fabric) else {
            if fabric == FabricKind::Doca {
                return refuse(format!(
                    "`doca` needs a BlueField, and {host} has none; use `verbs`"
                ));
            }
            let Some(own) = &node.fabric else {
                return refuse(format!(
                    "the engine must run on {host} itself, as a BlueField needs `doca` and \
                     `engines = \"auto\"`; give that node a `fabric` address in the inventory"
                ));
            };
            let (fabric, windows) = (own.address.at(port), BTreeMap::new());
            return Ok(PlacedNode {
                host: host.into(),
                dpu: None,
                fabric,
                agent: None,
                engine: None,
                windows,
            });
        };
        if dpu.model == Model::Virtual && dpu.windows.len() < tenants.len() {
            let cause = format!(
                "{host} has the pools of {} tenants, but its virtual DPU has {} free `windows`; \
                 list more in the inventory, or set `cluster.engines` to `host` there",
                tenants.len(),
                dpu.windows.len()
            );
            return Err(Problem::at(&["tenants"], cause));
        }
        let Some(own) = &node.fabric else {
            return refuse(format!(
                "{host} reaches the engine on its DPU through its own port on that card, as the \
                 `link` is only for management; give that node a `fabric` address in the inventory"
            ));
        };
        Ok(PlacedNode {
            host: host.into(),
            dpu: Some(dpu_name(host)),
            fabric: dpu.fabric.address.at(port),
            agent: Some(own.address.at(port + 1)),
            engine: Some(dpu.fabric.address.at(port + 2)),
            windows: tenants.into_iter().zip(dpu.windows.iter().cloned()).collect(),
        })
    }

    fn placed_gateway(
        &self,
        plan: &Plan,
        nodes: &BTreeMap<String, PlacedNode>,
    ) -> Result<PlacedGateway, Problem> {
        let Gateway { node, listen, .. } = &plan.gateway;
        let ingress = || self.with_role(NodeRole::Ingress).next().map(|(name, _)| name);
        let Some(machine) = nodes.get(node).map(|placed_node| &placed_node.host).or_else(ingress)
        else {
            let cause = "no node of the inventory has the role `ingress`; add it to one, even to a \
                         worker, or name one of the app's nodes here";
            return Err(Problem::at(&["gateway", "node"], cause));
        };
        let listen = match (&self.cluster.listen, listen.parse::<SocketAddr>()) {
            (Some(chosen), _) => chosen.clone(),
            (None, Ok(own)) if own.ip() == Ipv4Addr::LOCALHOST => {
                let Node { external, address, .. } = &self.nodes[machine];
                let external = external.as_ref().map(|port| port.address.ip.to_string());
                host_and_port(external.as_ref().unwrap_or(address), own.port())
            }
            _ => listen.clone(),
        };
        let is_local = listen.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback());
        let has_tls = plan.gateway.tls.is_some() || !plan.gateway.proxies.is_empty();
        if !is_local && !has_tls && plan.routes.iter().any(|route| route.tokens.is_some()) {
            let cause = format!(
                "a route has `tokens`, which clients would send to {listen} in the clear; set \
                 `gateway.tls`, or list a proxy that ends TLS in `gateway.proxies`"
            );
            return Err(Problem::at(&["gateway"], cause));
        }
        Ok(PlacedGateway { machine: machine.clone(), listen, trace: plan.gateway.trace })
    }
}

fn channel_to(dpu: &str, network: &Network) -> Result<ChannelKind, Problem> {
    let has_doca = network.fabric == FabricKind::Doca;
    match network.channel {
        open if network.leaves_channel_open() => Ok(open),
        ChannelKind::Ring | ChannelKind::Tcp => Ok(ChannelKind::Tcp),
        channel if channel.is_comch() && has_doca => Ok(channel),
        _ => {
            let cause = format!(
                "cannot join {dpu} to its host; leave it out, or set `cluster.engines` to `host` in \
                 the inventory"
            );
            Err(Problem::at(&["network", "channel"], cause))
        }
    }
}
