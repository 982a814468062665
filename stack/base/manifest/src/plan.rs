//! A manifest with its names resolved to the ids that travel on the wire.

use std::path::PathBuf;
use std::time::Duration;

use offpath_os::pace::Wait;
use offpath_wire::{FunctionId, Layout, NodeId, TenantId};

use crate::{Function, Gateway, LambdaPlan, Lambdas, LocalCalls, Network, RateLimit, WaitPolicy};

pub const MAX_INSTANCES: usize = Layout::INSTANCES;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The worker nodes, and the lambda runtime if there is one. Then, if the gateway has a node
    /// of its own, a fabric endpoint for each worker process that it may have.
    pub nodes: Vec<String>,
    pub workers: NodeId,
    /// That of its first process. `None` if there are no routes, and so no gateway.
    pub gateway_node: Option<NodeId>,
    /// The worker node on whose DPU the lambdas run. `None` if there are none.
    pub lambda_home: Option<NodeId>,
    pub network: Network,
    pub gateway: Gateway,
    pub runtime: Lambdas,
    pub tenants: Vec<TenantPlan>,
    /// Whether there are several, which do not trust each other.
    pub keeps_tenants_apart: bool,
    pub functions: Vec<FunctionPlan>,
    /// Those of the functions that are lambdas.
    pub lambdas: Vec<LambdaPlan>,
    pub routes: Vec<RoutePlan>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TenantPlan {
    pub name: String,
    pub weight: u32,
    pub layout: Layout,
    pub hugepages: bool,
    pub direct_rdma: bool,
    /// The tenants that may call this one, itself included.
    pub callers: Vec<TenantId>,
    /// The nodes where it has functions.
    pub homes: Vec<NodeId>,
    /// Those, and the gateway's nodes if a route leads to it.
    pub pools: Vec<NodeId>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FunctionPlan {
    pub name: String,
    pub tenant: TenantId,
    /// An elastic function or a lambda has one.
    pub nodes: Vec<NodeId>,
    pub spec: Function,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RoutePlan {
    pub path: String,
    pub methods: Vec<String>,
    pub function: FunctionId,
    pub tenant: TenantId,
    pub deadline: Duration,
    pub tokens: Option<PathBuf>,
    pub rate_limit: Option<RateLimit>,
}

/// Requests and replies have separate credits, so that waiting requests never hold up the replies
/// that would let them finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Reply,
    Request,
}

impl Plan {
    pub fn tenant(&self, id: TenantId) -> &TenantPlan {
        &self.tenants[usize::from(id)]
    }

    pub fn node_name(&self, id: NodeId) -> &str {
        &self.nodes[usize::from(id)]
    }

    /// The name of a gateway worker, or of its node: `gateway`, `gateway.2` and so on.
    pub fn numbered(name: &str, worker: u16) -> String {
        if worker == 0 { name.into() } else { format!("{name}.{}", worker + 1) }
    }

    /// The lambda runtime's place on the fabric, which is the node of every lambda.
    pub fn lambda_node(&self) -> Option<NodeId> {
        self.lambda_home.map(|_| self.workers)
    }

    /// How many nodes serve calls, and so listen for links. The gateway's own come after them.
    pub fn servers(&self) -> NodeId {
        self.workers + NodeId::from(self.lambda_home.is_some())
    }

    /// The node of each worker process that the gateway may have.
    pub fn gateway_nodes(&self) -> Vec<NodeId> {
        let Some(first) = self.gateway_node else { return Vec::new() };
        let step = NodeId::from(first == self.servers());
        (0..self.gateway.workers.most()).map(|worker| first + step * worker).collect()
    }

    /// Whether `node` lacks something while it has no link to `peer`. The gateway's workers have
    /// no links to one another, and all but the first come and go.
    pub fn needs_link(&self, node: NodeId, peer: NodeId) -> bool {
        let servers = self.servers();
        peer == node || peer < servers || (peer == servers && node < servers)
    }

    /// The same deployment, behind the routes, gateway settings and lambdas of a reloaded manifest.
    pub fn rerouted(&self, reloaded: Self) -> Self {
        let Self { routes, gateway, lambdas, .. } = reloaded;
        Self { routes, gateway, lambdas, ..self.clone() }
    }

    /// Of a function, or of the gateway as a caller.
    pub fn function_name(&self, id: FunctionId) -> &str {
        self.functions.get(usize::from(id)).map_or("gateway", |function| &function.name)
    }

    /// The tenants that have a pool on `node`.
    pub fn pools_on(&self, node: NodeId) -> impl Iterator<Item = (TenantId, &TenantPlan)> {
        (0..).zip(&self.tenants).filter(move |(_, tenant)| tenant.pools.contains(&node))
    }

    pub fn largest_payload(&self) -> u32 {
        self.tenants.iter().map(|tenant| tenant.layout.buffer_size).max().unwrap_or(0)
    }

    pub fn may_call(&self, caller: TenantId, callee: TenantId) -> bool {
        self.tenant(callee).callers.contains(&caller)
    }

    /// Whether a request from one pool to another can cross the fabric.
    fn crosses(&self, caller: (TenantId, NodeId), callee: (TenantId, NodeId)) -> bool {
        // The gateway and the lambda runtime only pass calls on, and within their tenant.
        let is_passed_on = caller.1 >= self.workers;
        caller != callee
            && self.tenant(caller.0).pools.contains(&caller.1)
            && self.tenant(callee.0).homes.contains(&callee.1)
            && if is_passed_on { caller.0 == callee.0 } else { self.may_call(caller.0, callee.0) }
    }

    /// Who can send what into one pool. Each of these lanes gets a share of its receive buffers.
    pub fn lanes(&self, tenant: TenantId, node: NodeId) -> Vec<(NodeId, Class)> {
        let mut lanes = Vec::new();
        for peer in 0..self.nodes.len() as NodeId {
            let others = || (0..self.tenants.len() as TenantId).map(|other| (other, peer));
            if others().any(|other| self.crosses((tenant, node), other)) {
                lanes.push((peer, Class::Reply));
            }
            if others().any(|other| self.crosses(other, (tenant, node))) {
                lanes.push((peer, Class::Request));
            }
        }
        lanes
    }

    /// The functions that `caller` reaches on `node` without the engine. That must see every call
    /// of an elastic function, to count its load and drain it, and chooses among several nodes.
    pub fn direct_callees(
        &self,
        tenant: TenantId,
        caller: FunctionId,
        node: NodeId,
    ) -> Vec<FunctionId> {
        let is_fixed =
            self.functions.get(usize::from(caller)).is_none_or(|it| !it.spec.is_elastic());
        let is_direct = |it: &FunctionPlan| {
            is_fixed
                && self.network.local_calls == LocalCalls::Direct
                && (it.tenant, &it.nodes[..]) == (tenant, &[node][..])
                && !it.spec.is_elastic()
        };
        (0..).zip(&self.functions).filter(|it| is_direct(it.1)).map(|it| it.0).collect()
    }

    /// The cores that a machine needs for every loop on it to have one. It runs the functions of the
    /// nodes that `hosts` picks, and the engine, lambdas or gateway of those that `serves` does.
    pub fn loops(&self, hosts: impl Fn(NodeId) -> bool, serves: impl Fn(NodeId) -> bool) -> usize {
        let instances = self.functions.iter().filter(|it| it.spec.lambda.is_none()).map(|it| {
            it.spec.scaling().most() as usize * it.nodes.iter().filter(|it| hosts(**it)).count()
        });
        let daemons = (0..self.nodes.len() as NodeId).filter(|it| serves(*it));
        let cores = |node| match node {
            _ if node < self.workers => 1 + self.network.link_threads(self.nodes.len()),
            _ if Some(node) == self.lambda_node() => self.runtime.cores(),
            _ => 1,
        };
        instances.chain(daemons.map(cores)).sum()
    }
}

impl WaitPolicy {
    pub fn resolve(self, has_spare_core: bool) -> Wait {
        match self {
            Self::Auto if has_spare_core => Wait::Spin,
            Self::Auto | Self::Yield => Wait::Yield,
            Self::Sleep => Wait::Sleep,
            Self::Spin => Wait::Spin,
            Self::Poll => Wait::Poll,
        }
    }
}
