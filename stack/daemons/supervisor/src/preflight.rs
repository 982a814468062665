//! Finds what this machine lacks before anything starts, so that it is said once and clearly.

use std::io;
use std::process::Stdio;

use offpath_channel::{ChannelKind, comch};
use offpath_doca::choice::Wanted;
use offpath_fabric::host_memory::{self, Exporter};
use offpath_manifest::{FabricKind, Network, Plan};
use offpath_verbs::{Device, Port, alias};
use offpath_wire::NodeId;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::Serialize;

use crate::process::Role;
use crate::sandbox::Isolation;
use crate::{Site, process_table};

pub(crate) fn check(plan: &Plan, site: Option<&Site>) -> io::Result<()> {
    for node in 0..plan.nodes.len() as NodeId {
        let (role, network) = match node {
            _ if node < plan.workers => (Role::Engine, plan.network.clone()),
            _ if node < plan.servers() => (Role::Lambdas, plan.network.at_ingress()),
            _ => (Role::Gateway, plan.network.at_ingress()),
        };
        if site.is_none_or(|site| site.runs(plan, role, node)) {
            let pools: Vec<_> = plan.pools_on(node).map(|(_, tenant)| tenant).collect();
            offpath_fabric::check(&network, &pools, plan.nodes.len(), plan.largest_payload())?;
        }
    }
    check_cpus(plan, site)?;
    let is_here = |node| site.is_none_or(|site| site.runs(plan, Role::Function, node));
    if plan.keeps_tenants_apart
        && plan
            .functions
            .iter()
            .any(|it| it.spec.lambda.is_none() && it.nodes.iter().copied().any(is_here))
    {
        check_isolation()?;
    }
    if site.is_none_or(|site| !site.is_split() && site.hosted_node().is_some()) {
        offpath_channel::pair(plan.network.channel)?;
    }
    site.filter(|site| site.is_split()).map_or(Ok(()), |site| check_bluefield(plan, site))
}

fn check_cpus(plan: &Plan, site: Option<&Site>) -> io::Result<()> {
    let runs = |role, node| site.is_none_or(|site| site.runs(plan, role, node));
    let daemons = [
        ("network", &plan.network.cpus, (0..plan.workers).any(|node| runs(Role::Engine, node))),
        (
            "gateway",
            &plan.gateway.cpus,
            plan.gateway_node.is_some_and(|it| runs(Role::Gateway, it)),
        ),
        (
            "lambdas",
            &plan.runtime.cpus,
            plan.lambda_node().is_some_and(|it| runs(Role::Lambdas, it)),
        ),
    ];
    let functions = plan.functions.iter().filter(|it| !it.spec.cpus.is_empty());
    let functions = functions.map(|it| {
        (
            format!("functions.{}", it.name),
            &it.spec.cpus,
            it.nodes.iter().any(|it| runs(Role::Function, *it)),
        )
    });
    let allowed = sched_getaffinity(None)?;
    for (table, cpus, is_here) in
        daemons.map(|it| (it.0.to_owned(), it.1, it.2)).into_iter().chain(functions)
    {
        if let Some(cpu) = cpus.0.iter().find(|cpu| is_here && !allowed.is_set(**cpu)) {
            let own = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|it| allowed.is_set(*it)));
            return Err(io::Error::other(format!(
                "`{table}.cpus` has core {cpu}, but here the app may use only {own:?}"
            )));
        }
    }
    Ok(())
}

fn check_isolation() -> io::Result<()> {
    let mut command = process_table::own_executable("").map_err(io::Error::other)?;
    let answer = command.arg("isolation").stderr(Stdio::inherit()).output()?;
    let Some(obstacle) = serde_json::from_slice::<Isolation>(&answer.stdout)?.obstacle else {
        return Ok(());
    };
    Err(io::Error::other(format!(
        "this machine cannot keep tenants apart: {obstacle}; if they need not be, put \
         `tenants_trust_each_other = true` at the top of the manifest"
    )))
}

/// What a host or its DPU needs of the card, apart from the fabric.
fn check_bluefield(plan: &Plan, site: &Site) -> io::Result<()> {
    let Network { fabric, channel, host_pci, dpu_pci, .. } = plan.network;
    let is_dpu = site.hosted_node().is_none();
    if channel.is_comch() {
        comch::check(channel, if is_dpu { dpu_pci } else { host_pci }, is_dpu)?;
    }
    match site.hosted_node() {
        _ if fabric != FabricKind::Doca => Ok(()),
        Some(node) => Exporter::open(&plan.network, &site.addresses(node).engine).map(drop),
        None => host_memory::check_import(&plan.network),
    }
}

/// For each optional back end, why it cannot be used here.
#[derive(Serialize)]
pub struct Obstacles {
    sk_msg: Option<String>,
    verbs: Option<String>,
    doca: Option<String>,
    alias_keys: Option<String>,
    fstack: Option<String>,
    /// Not an obstacle: the device that RDMA would use.
    rdma_device: Option<String>,
}

pub fn probe() -> Obstacles {
    let why = |outcome: io::Result<()>| outcome.err().map(|error| error.to_string());
    let mut network = Network::default();
    network.fabric = FabricKind::Verbs;
    let device = || Device::open(Port::find(None, None).map_err(io::Error::other)?);
    Obstacles {
        sk_msg: why(offpath_channel::pair(ChannelKind::SkMsg).map(drop)),
        verbs: why(offpath_fabric::check(&network, &[], 1, 0)),
        doca: why(offpath_doca::Device::open(Wanted::Any, &[]).map(drop)),
        alias_keys: why(device().and_then(|device| alias::check(&device))),
        fstack: why(offpath_fstack::check()),
        rdma_device: Port::find(None, None).ok().map(|port| port.device),
    }
}
