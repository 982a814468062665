//! One machine's part in an app that spans several. `docs/rdma.md` describes the file,
//! and `docs/inventory.md` how an inventory takes its place.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use offpath_channel::ChannelKind;
use offpath_control::ClusterKey;
use offpath_control::control_socket::Addresses;
use offpath_manifest::inventory::{PlacedNode, Placement};
use offpath_manifest::{FabricKind, Gateway, Plan};
use offpath_wire::{NodeId, TenantId};
use serde::Deserialize;

use crate::process::Role;

const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Part {
    /// A node's agent and functions.
    Host,
    /// Its engine.
    Dpu,
    /// Both, on a machine without a DPU.
    Worker,
    Ingress,
    /// A machine of an inventory that this app does not need.
    #[serde(skip)]
    Spare,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Node {
    /// Where the host and its DPU listen for each other.
    agent: Option<SocketAddr>,
    engine: Option<SocketAddr>,
    fabric: String,
    /// The lambda runtime's address on the fabric, if the node has one.
    lambdas: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    pub(crate) key: ClusterKey,
    role: Part,
    #[serde(default = "ingress")]
    node: String,
    nodes: BTreeMap<String, Node>,
    #[serde(default)]
    windows: BTreeMap<String, PathBuf>,
    /// Whether a worker's host is the gateway's own node too.
    #[serde(skip)]
    is_also_ingress: bool,
    /// Where the key was read, which functions must not open.
    #[serde(skip)]
    pub key_file: Option<PathBuf>,
}

fn ingress() -> String {
    Gateway::OWN_NODE.into()
}

impl Site {
    pub fn read(file: &Path) -> Result<Self> {
        Ok(serde_json::from_str(&offpath_os::text::read_file(file, MAX_FILE)?)?)
    }

    /// The part that `placement` gives to `machine`. It needs no [`check`](Self::check).
    pub fn derive(placement: &Placement, machine: &str, key: ClusterKey) -> Self {
        let is_ingress = placement.gateway.as_ref().is_some_and(|it| it.machine == machine);
        let part = |placed_node: &PlacedNode| match &placed_node.dpu {
            Some(dpu) if dpu == machine => Some(Part::Dpu),
            Some(_) => (placed_node.host == machine).then_some(Part::Host),
            None => (placed_node.host == machine).then_some(Part::Worker),
        };
        let mut placed_nodes = placement.nodes.iter();
        let (role, node, windows) = placed_nodes
            .find_map(|(node, placed_node)| {
                Some((part(placed_node)?, node.clone(), placed_node.windows.clone()))
            })
            .unwrap_or((
                if is_ingress { Part::Ingress } else { Part::Spare },
                ingress(),
                [].into(),
            ));
        let addresses = |(node, placed_node): (&String, &PlacedNode)| {
            let PlacedNode { agent, engine, fabric, .. } = *placed_node;
            let lambdas = Some(placed_node.lambdas().to_string());
            (node.clone(), Node { agent, engine, fabric: fabric.to_string(), lambdas })
        };
        let nodes = placement.nodes.iter().map(addresses).collect();
        Self { key, role, node, nodes, windows, is_also_ingress: is_ingress, key_file: None }
    }

    /// The node whose functions run on this machine.
    pub fn hosted_node(&self) -> Option<&str> {
        matches!(self.role, Part::Host | Part::Worker).then_some(&self.node)
    }

    pub(crate) fn runs(&self, plan: &Plan, role: Role, node: NodeId) -> bool {
        let name =
            plan.node_name(plan.lambda_home.filter(|_| role == Role::Lambdas).unwrap_or(node));
        let is_offloaded = matches!(role, Role::Engine | Role::Lambdas);
        let is_own = match self.role {
            Part::Host => !is_offloaded,
            Part::Dpu => is_offloaded,
            Part::Worker | Part::Ingress => true,
            Part::Spare => false,
        };
        name == self.node && is_own || name == Gateway::OWN_NODE && self.is_also_ingress
    }

    pub(crate) fn is_dpu(&self) -> bool {
        self.role == Part::Dpu
    }

    /// Whether the node's engine and agent are on different machines.
    pub(crate) fn is_split(&self) -> bool {
        matches!(self.role, Part::Host | Part::Dpu)
    }

    /// Refuses a site that cannot run its part of `plan`.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        let Self { node, nodes, windows, .. } = self;
        let id = (0..).zip(&plan.nodes).find(|(_, name)| *name == node).map(|(id, _)| id);
        let fits = |id: &NodeId| match self.role {
            Part::Ingress => *id == plan.servers(),
            _ => *id < plan.workers,
        };
        let Some(id) = id.filter(fits) else {
            bail!("the app has no node `{node}` for this role; it has {}", plan.nodes.join(", "));
        };
        for name in &plan.nodes[..usize::from(plan.workers)] {
            nodes.get(name).with_context(|| format!("`nodes` has no addresses for `{name}`"))?;
        }
        if let Some(home) = plan.lambda_home.map(|home| plan.node_name(home)) {
            ensure!(nodes[home].lambdas.is_some(), "node `{home}` needs a `lambdas` address");
        }
        ensure!(
            plan.network.fabric != FabricKind::Soft,
            "the `soft` fabric stays on one machine; set `network.fabric` to `verbs` or `tcp`"
        );
        if !self.is_split() {
            ensure!(windows.is_empty(), "only a host or a DPU has `windows`");
            return Ok(());
        }
        let Node { agent, engine, .. } = &nodes[node];
        ensure!(agent.and(*engine).is_some(), "node `{node}` needs `agent` and `engine` addresses");
        let channel = plan.network.channel;
        ensure!(
            channel == ChannelKind::Tcp || channel.is_comch() || plan.network.leaves_channel_open(),
            "this channel cannot join a host to its DPU; set `network.channel` to `tcp`"
        );
        if plan.network.fabric != FabricKind::Doca
            && let Some((_, it)) = plan.pools_on(id).find(|it| !windows.contains_key(&it.1.name))
        {
            bail!("`windows` has no device for tenant `{}`, so the DPU cannot reach it", it.name);
        }
        Ok(())
    }

    pub(crate) fn addresses(&self, node: &str) -> Addresses {
        let Node { agent, engine, fabric, .. } = &self.nodes[node];
        let text = |address: &Option<SocketAddr>| address.iter().map(|it| it.to_string()).collect();
        Addresses { agent: text(agent), engine: text(engine), fabric: fabric.clone() }
    }

    pub(crate) fn lambda_address(&self, home: &str) -> String {
        self.nodes[home].lambdas.clone().unwrap_or_default()
    }

    pub(crate) fn windows(&self, plan: &Plan) -> BTreeMap<TenantId, PathBuf> {
        let tenants = (0..).zip(&plan.tenants);
        tenants.filter_map(|(id, it)| Some((id, self.windows.get(&it.name)?.clone()))).collect()
    }
}
