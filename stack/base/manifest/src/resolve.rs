//! Turns a manifest into a plan, refusing whatever could not run on any machine.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use offpath_wire::{Layout, MAX_BUFFER_SIZE, MAX_BUFFERS, MAX_TTL, NodeId};

use crate::{
    Bytes, Function, FunctionPlan, Gateway, Lambdas, MAX_INSTANCES, Manifest, Plan, Problem, Route,
    RoutePlan, Span, Tenant, TenantPlan,
};

const MAX_NODES: usize = 64;
const MAX_TENANTS: usize = 256;
const MAX_FUNCTIONS: usize = 1024;
const MAX_ROUTES: usize = 1024;
const MAX_NAME: usize = 63;
const TIMES: RangeInclusive<Span> = Span(Duration::from_millis(1))..=Span(MAX_TTL);

impl Manifest {
    pub fn plan(&self) -> Result<Plan, Problem> {
        count("nodes", self.nodes.len(), 1..=MAX_NODES)?;
        count("tenants", self.tenants.len(), 1..=MAX_TENANTS)?;
        count("functions", self.functions.len(), 1..=MAX_FUNCTIONS)?;
        count("routes", self.routes.len(), 0..=MAX_ROUTES)?;
        self.check_nodes()?;
        self.network.check()?;
        self.gateway.workers.check()?;
        self.gateway.check_access()?;
        let (gateway_node, lambda_home) = (self.place_gateway()?, self.lambda_home()?);
        let mut plan = Plan {
            nodes: self.nodes.clone(),
            workers: self.nodes.len() as NodeId,
            gateway_node: None,
            lambda_home,
            network: self.network.clone(),
            gateway: self.gateway.clone(),
            runtime: self.lambdas.clone(),
            tenants: Vec::new(),
            keeps_tenants_apart: self.tenants.len() > 1 && !self.tenants_trust_each_other,
            functions: Vec::new(),
            lambdas: Vec::new(),
            routes: Vec::new(),
        };
        plan.nodes.extend(lambda_home.map(|it| Lambdas::node_name(&self.nodes[usize::from(it)])));
        let gateway_node = if gateway_node < plan.workers { gateway_node } else { plan.servers() };
        plan.gateway_node = (!self.routes.is_empty()).then_some(gateway_node);
        if plan.gateway_node == Some(plan.servers()) {
            let workers = 0..self.gateway.workers.most();
            plan.nodes.extend(workers.map(|worker| Plan::numbered(Gateway::OWN_NODE, worker)));
        }
        for (name, tenant) in &self.tenants {
            plan.tenants.push(self.resolve_tenant(name, tenant)?);
        }
        for (name, function) in &self.functions {
            let function = self.resolve_function(name, function)?;
            let tenant = &mut plan.tenants[usize::from(function.tenant)];
            for node in &function.nodes {
                add_once(&mut tenant.homes, *node);
                add_once(&mut tenant.pools, *node);
            }
            plan.functions.push(function);
        }
        plan.lambdas = self.resolve_lambdas(&plan)?;
        for (index, route) in self.routes.iter().enumerate() {
            let route = self.resolve_route(&index.to_string(), route, &plan)?;
            for node in plan.gateway_nodes() {
                add_once(&mut plan.tenants[usize::from(route.tenant)].pools, node);
            }
            plan.routes.push(route);
        }
        check_capacity(&plan)?;
        Ok(plan)
    }

    fn check_nodes(&self) -> Result<(), Problem> {
        for (index, name) in self.nodes.iter().enumerate() {
            let keys = ["nodes", &index.to_string()];
            check_name(&keys, name)?;
            if name == Gateway::OWN_NODE {
                return Err(Problem::at(&keys, format!("`{name}` is the gateway's own node")));
            }
            if self.nodes[..index].contains(name) {
                return Err(Problem::at(&keys, format!("node `{name}` is listed twice")));
            }
        }
        Ok(())
    }

    fn place_gateway(&self) -> Result<NodeId, Problem> {
        let Gateway { listen, node, max_head, client_timeout, idle_timeout, .. } = &self.gateway;
        Gateway::check_listen(listen)
            .map_err(|cause| Problem::at(&["gateway", "listen"], cause))?;
        within(&["gateway", "max_head"], *max_head, Bytes(1 << 10)..=Bytes(32 << 10))?;
        within(&["gateway", "trace"], self.gateway.trace, 0.0..=1.0)?;
        within(&["gateway", "max_body"], self.gateway.max_body, Bytes(0)..=Bytes(1 << 50))?;
        within(&["gateway", "client_timeout"], *client_timeout, TIMES)?;
        within(&["gateway", "idle_timeout"], *idle_timeout, TIMES)?;
        let nodes = self.nodes.iter().map(String::as_str).chain([Gateway::OWN_NODE]);
        find(&["gateway", "node"], "node", node, nodes)
    }

    fn resolve_tenant(&self, name: &str, tenant: &Tenant) -> Result<TenantPlan, Problem> {
        check_name(&["tenants", name], name)?;
        within(&["tenants", name, "weight"], tenant.weight, Tenant::WEIGHTS)?;
        within(&["tenants", name, "buffers"], tenant.buffers, 2..=MAX_BUFFERS.into())?;
        let sizes = Bytes(64)..=Bytes(MAX_BUFFER_SIZE.into());
        within(&["tenants", name, "buffer_size"], tenant.buffer_size, sizes)?;
        let mut callers = Vec::new();
        for (index, caller) in tenant.allow.iter().map(String::as_str).chain([name]).enumerate() {
            let keys = ["tenants", name, "allow", &index.to_string()];
            add_once(&mut callers, find(&keys, "tenant", caller, self.tenants.keys())?);
        }
        let (buffers, buffer_size) = (tenant.buffers as u32, tenant.buffer_size.0 as u32);
        Ok(TenantPlan {
            name: name.into(),
            weight: tenant.weight,
            layout: Layout { buffers, buffer_size },
            hugepages: tenant.hugepages,
            direct_rdma: tenant.direct_rdma,
            callers,
            homes: Vec::new(),
            pools: Vec::new(),
        })
    }

    fn resolve_function(&self, name: &str, spec: &Function) -> Result<FunctionPlan, Problem> {
        let at = |key| ["functions", name, key];
        check_name(&["functions", name], name)?;
        spec.check_kind(name)?;
        if spec.lambda.is_none() && spec.command.first().is_none_or(String::is_empty) {
            let cause = "must name a program, unless the function has `asgi`, `wsgi`, `handler` or `lambda`";
            return Err(Problem::at(&at("command"), cause));
        }
        if spec.command.iter().any(|word| word.contains('\0')) {
            return Err(Problem::at(&at("command"), "cannot contain a NUL character"));
        }
        for (key, value) in &spec.env {
            if key.is_empty() || key.contains(['=', '\0']) || value.contains('\0') {
                let cause = "a variable needs a name without `=`, and cannot contain NUL";
                return Err(Problem::at(&["functions", name, "env", key], cause));
            }
        }
        let tenant = find(&at("tenant"), "tenant", &spec.tenant, self.tenants.keys())?;
        let nodes = self.resolve_nodes(name, spec)?;
        spec.check_elastic(name)?;
        spec.check_web(name, self.tenants.len() > 1 && !self.tenants_trust_each_other)?;
        spec.check_handler(name, &self.tenants[&spec.tenant])?;
        Ok(FunctionPlan {
            name: name.into(),
            tenant,
            nodes: if spec.lambda.is_some() { vec![self.nodes.len() as NodeId] } else { nodes },
            spec: spec.clone(),
        })
    }

    fn resolve_nodes(&self, name: &str, spec: &Function) -> Result<Vec<NodeId>, Problem> {
        let at = |key| ["functions", name, key];
        if spec.nodes.is_empty() {
            return Ok(vec![find(&at("node"), "node", &spec.node, self.nodes.iter())?]);
        }
        if !spec.node.is_empty() {
            return Err(Problem::at(&at("nodes"), "give `node` or `nodes`, not both"));
        }
        if spec.nodes.len() > 1 && spec.is_elastic() {
            let cause = "a function with `scale` or `start` runs on one node";
            return Err(Problem::at(&at("nodes"), cause));
        }
        let mut nodes = Vec::new();
        for (index, node) in spec.nodes.iter().enumerate() {
            let keys = ["functions", name, "nodes", &index.to_string()];
            let id = find(&keys, "node", node, self.nodes.iter())?;
            if nodes.contains(&id) {
                return Err(Problem::at(&keys, format!("node `{node}` is listed twice")));
            }
            nodes.push(id);
        }
        Ok(nodes)
    }

    fn resolve_route(&self, index: &str, route: &Route, plan: &Plan) -> Result<RoutePlan, Problem> {
        let at = |key| ["routes", index, key];
        let stem = route.path.strip_suffix('*').unwrap_or(&route.path);
        let is_plain = |c: char| c.is_ascii_graphic() && !"*?#".contains(c);
        if !stem.starts_with('/') || !stem.chars().all(is_plain) {
            let cause = "must start with `/`, be percent-encoded, have no query, \
                         and have `*` only at the end";
            return Err(Problem::at(&at("path"), cause));
        }
        let is_method = |m: &&String| !m.is_empty() && m.chars().all(|c| c.is_ascii_uppercase());
        if let Some(method) = route.methods.iter().find(|method| !is_method(method)) {
            return Err(Problem::at(&at("methods"), format!("{method:?} is not an HTTP method")));
        }
        let overlaps = |other: &RoutePlan| {
            other.path == route.path
                && (other.methods.is_empty()
                    || other.methods.iter().any(|method| route.methods.contains(method)))
        };
        if plan.routes.iter().any(overlaps) {
            return Err(Problem::at(&at("path"), "an earlier route has this path and method"));
        }
        within(&at("deadline"), route.deadline, TIMES)?;
        route.check_access(index)?;
        let function = find(&at("function"), "function", &route.function, self.functions.keys())?;
        Ok(RoutePlan {
            path: route.path.clone(),
            methods: route.methods.clone(),
            function,
            tenant: plan.functions[usize::from(function)].tenant,
            deadline: route.deadline.0,
            tokens: route.tokens.clone(),
            rate_limit: route.rate_limit,
        })
    }
}

impl Gateway {
    /// Checks the form `HOST:PORT`, without looking the host up.
    pub fn check_listen(listen: &str) -> Result<(), String> {
        match listen.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(()),
            _ => Err(format!("{listen:?} is not HOST:PORT, such as \"127.0.0.1:8080\"")),
        }
    }
}

fn check_capacity(plan: &Plan) -> Result<(), Problem> {
    let mut attached = HashMap::new();
    let programs = plan.functions.iter().filter(|it| it.spec.lambda.is_none());
    for (function, node) in programs.flat_map(|it| it.nodes.iter().map(move |node| (it, *node))) {
        let total = attached.entry((function.tenant, node)).or_insert(0);
        *total += function.spec.most_instances();
        // Places are kept for a gateway on the node.
        let kept = plan.gateway_nodes().iter().filter(|it| **it == node).count();
        let most = MAX_INSTANCES - kept.max(1);
        if *total > most {
            let cause = format!("a tenant can have at most {most} instances on one node");
            let key = if function.spec.scale.is_some() { "scale" } else { "replicas" };
            return Err(Problem::at(&["functions", &function.name, key], cause));
        }
    }
    for (id, tenant) in (0..).zip(&plan.tenants) {
        let lanes = tenant.pools.iter().map(|node| plan.lanes(id, *node).len());
        let least = 2 * lanes.max().unwrap_or(0) as u32;
        if tenant.layout.buffers < least {
            let cause = format!("must be at least {least}, so that every node can send to it");
            return Err(Problem::at(&["tenants", &tenant.name, "buffers"], cause));
        }
    }
    Ok(())
}

fn add_once(set: &mut Vec<u16>, id: u16) {
    if !set.contains(&id) {
        set.push(id);
    }
}

fn count(key: &str, count: usize, range: RangeInclusive<usize>) -> Result<(), Problem> {
    let (least, most) = (range.start(), range.end());
    let cause = || format!("an app needs {least} to {most} {key}, and this one has {count}");
    range.contains(&count).then_some(()).ok_or_else(|| Problem::at(&[key], cause()))
}

pub(crate) fn within<T: PartialOrd + Display>(
    keys: &[&str],
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Problem> {
    let cause = || format!("must be from {} to {}, not {value}", range.start(), range.end());
    range.contains(&value).then_some(()).ok_or_else(|| Problem::at(keys, cause()))
}

pub(crate) fn check_name(keys: &[&str], name: &str) -> Result<(), Problem> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(Problem::at(keys, format!("a name is 1 to {MAX_NAME} letters, digits, `-` or `_`")))
}

pub(crate) fn find(
    keys: &[&str],
    what: &str,
    name: &str,
    known: impl Iterator<Item = impl AsRef<str>> + Clone,
) -> Result<u16, Problem> {
    if let Some(index) = known.clone().position(|known| known.as_ref() == name) {
        return Ok(index as u16);
    }
    let known: Vec<_> = known.take(20).map(|known| format!("`{}`", known.as_ref())).collect();
    let cause = match name {
        "" => format!("must be given when there is more than one {what}"),
        _ => format!("there is no {what} `{}`", name.escape_debug()),
    };
    Err(Problem::at(keys, format!("{cause}; the manifest has {}", known.join(", "))))
}
