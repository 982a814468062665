//! From a plan to the processes that make it up, and the sockets that they will listen on.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use offpath_control::ClusterKey;
use offpath_control::assignment::{SHARED_BYTES, WorkerId};
use offpath_control::control_socket::{Addresses, Boot, InheritedFd, Secrets};
use offpath_manifest::{FabricKind, FunctionPlan, Manifest, Plan};
use offpath_os::socket::Listener;
use offpath_wire::{FunctionId, NodeId};

use crate::output::Output;
use crate::process::{Job, Process, Role};
use crate::program::{Bounds, Program, Surroundings};
use crate::{Site, lambdas};

/// A predecessor's gateway holds the port for a moment after that supervisor is killed.
const PORT_TIME_LIMIT: Duration = Duration::from_secs(1);

/// A profiler, such as `valgrind --tool=callgrind`, to run each daemon in. It must not fork.
const WRAPPER_VARIABLE: &str = "OFFPATH_DAEMON_WRAPPER";

/// A Unix listener under a fresh abstract name, which leaves nothing behind.
pub(crate) fn listen_privately() -> Result<(String, Listener)> {
    let address = format!("@offpath/{}", hex::encode(offpath_os::random::<12>()));
    let listener = Listener::bind(&address)?;
    Ok((address, listener))
}

pub(crate) fn listen_on_tcp(address: &str, cure: &str) -> Result<(String, OwnedFd)> {
    let give_up = Instant::now() + PORT_TIME_LIMIT;
    let listener = loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < give_up => {
                thread::sleep(PORT_TIME_LIMIT / 50);
            }
            bound => break bound,
        }
    };
    let listener = listener.with_context(|| format!("cannot listen on {address} ({cure})"))?;
    // The kernel caps this at its own limit, which is far above the standard library's choice.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok((listener.local_addr()?.to_string(), listener.into()))
}

fn offpathd(subcommand: &str, wrapper: &str) -> Result<Command> {
    let mut command = own_executable(wrapper)?;
    command.args([subcommand, "--parent", &std::process::id().to_string()]);
    Ok(command)
}

pub(crate) fn own_executable(wrapper: &str) -> Result<Command> {
    let mut wrapper = wrapper.split_whitespace();
    // This very executable, even if a rebuild has replaced its file since.
    let mut command = Command::new(wrapper.clone().next().unwrap_or("/proc/self/exe"));
    match wrapper.next() {
        Some(_) => command.args(wrapper).arg(env::current_exe()?),
        None => command.arg0("offpathd"),
    };
    Ok(command)
}

type Kept = Vec<(InheritedFd, OwnedFd)>;

const SITE_CURE: &str = "the site must give an address of this machine with a free port";

/// A listener between a host and its DPU.
fn listen_across(address: &str) -> Result<OwnedFd> {
    let listener = Listener::bind(address);
    Ok(listener.with_context(|| format!("cannot listen on {address} ({SITE_CURE})"))?.into())
}

/// Binds an agent's listeners, and writes where functions find it into `addresses`.
fn equip_agent(site: Option<&Site>, addresses: &mut Addresses) -> Result<Kept> {
    let mut kept = Kept::new();
    if site.is_some_and(Site::is_split) {
        kept.push((InheritedFd::DpuListener, listen_across(&addresses.agent)?));
    }
    let (address, listener) = listen_privately()?;
    addresses.agent = address;
    kept.push((InheritedFd::Listener, listener.into()));
    Ok(kept)
}

/// Binds an engine's listeners, and writes those that no site has fixed into `addresses`.
fn equip_engine(site: Option<&Site>, plan: &Plan, addresses: &mut Addresses) -> Result<Kept> {
    let listener;
    if site.is_some_and(Site::is_split) {
        listener = listen_across(&addresses.engine)?;
    } else {
        (addresses.engine, listener) = listen_privately().map(|(name, it)| (name, it.into()))?;
    }
    Ok(vec![(InheritedFd::Listener, listener), equip_fabric(site, plan, &mut addresses.fabric)?])
}

/// Binds where a node's peers link to it, and writes that into `address`.
fn equip_fabric(
    site: Option<&Site>,
    plan: &Plan,
    address: &mut String,
) -> Result<(InheritedFd, OwnedFd)> {
    let listener;
    (*address, listener) = match site {
        Some(_) => listen_on_tcp(address, SITE_CURE)?,
        None if plan.network.fabric == FabricKind::Soft => {
            listen_privately().map(|(name, it)| (name, it.into()))?
        }
        None => listen_on_tcp("127.0.0.1:0", "loopback must be up")?,
    };
    Ok((InheritedFd::FabricListener, listener))
}

/// What this machine runs.
pub(crate) struct ProcessTable {
    /// Daemons first.
    pub processes: Vec<Process>,
    /// The functions that are left to the orchestrator.
    pub elastic: Vec<(FunctionId, Program)>,
    /// The gateway's.
    pub url: Option<String>,
}

pub(crate) fn replica_name(function: &str, number: u32, most: u32) -> String {
    if most == 1 { function.into() } else { format!("{function}.{number}") }
}

pub(crate) fn draw_up(
    manifest: &Manifest,
    plan: &Plan,
    site: Option<&Site>,
    bounds: Bounds,
    output: &mut Output,
) -> Result<ProcessTable> {
    let runs = |role, node: NodeId| site.is_none_or(|site| site.runs(plan, role, node));
    let (mut daemons, mut addresses, mut url) = (Vec::new(), Vec::new(), None);
    let mut secrets = Secrets::default();
    for node in 0..plan.workers {
        let mut own = site.map(|site| site.addresses(plan.node_name(node))).unwrap_or_default();
        if runs(Role::Agent, node) {
            daemons.push((Role::Agent, node, equip_agent(site, &mut own)?));
        }
        if runs(Role::Engine, node) {
            daemons.push((Role::Engine, node, equip_engine(site, plan, &mut own)?));
        }
        addresses.push(own);
    }
    if let Some((node, home)) = plan.lambda_node().zip(plan.lambda_home) {
        let fixed = site.map(|site| site.lambda_address(plan.node_name(home)));
        let mut fabric = fixed.unwrap_or_default();
        if runs(Role::Lambdas, node) {
            daemons.push((Role::Lambdas, node, vec![equip_fabric(site, plan, &mut fabric)?]));
        }
        addresses.push(Addresses { fabric, ..Addresses::default() });
    }
    if let Some(node) = plan.gateway_node.filter(|node| runs(Role::Gateway, *node)) {
        secrets = offpath_credentials::read(plan)?;
        let (address, socket) = crate::front::open(&plan.gateway)?;
        url = Some(address);
        let kept = Kept::from_iter(socket.map(|socket| (InheritedFd::Listener, socket)));
        daemons.push((Role::Gateway, node, kept));
    }

    let daemon_of = |node| match node {
        _ if node < plan.workers => Role::Engine,
        _ if node < plan.servers() => Role::Lambdas,
        _ => Role::Gateway,
    };
    let loops = plan.loops(|it| runs(Role::Function, it), |it| runs(daemon_of(it), it));
    let boot = Boot {
        manifest: manifest.clone(),
        node: 0,
        key: site.map_or_else(ClusterKey::generate, |site| site.key.clone()),
        has_spare_core: loops < thread::available_parallelism().map_or(1, usize::from),
        addresses,
        windows: site.map(|site| site.windows(plan)).unwrap_or_default(),
        is_dpu: site.is_some_and(Site::is_dpu),
        worker: 0,
        serving: 1,
        reloaded: None,
        secrets: Secrets::default(),
    };
    let wrapper = env::var(WRAPPER_VARIABLE).unwrap_or_default();
    let mut processes = Vec::new();
    for (role, node, kept) in daemons {
        let name = match role {
            Role::Gateway | Role::Lambdas => role.to_string(),
            _ => format!("{role}@{}", plan.node_name(node)),
        };
        let secrets = if role == Role::Gateway { secrets.clone() } else { Secrets::default() };
        let boot = Box::new(Boot { node, secrets, ..boot.clone() });
        let mut kept = BTreeMap::from_iter(kept);
        let command = match role {
            Role::Lambdas => {
                kept.insert(InheritedFd::Programs, lambdas::build(plan)?);
                lambdas::runtime()?
            }
            _ => offpathd(&role.to_string(), &wrapper)?,
        };
        processes.push(Process::new(name, role, node, Job::Daemon { boot, kept }, command));
    }
    let mut secrets = plan.secret_files();
    secrets.extend(site.and_then(|site| site.key_file.as_deref()));
    secrets.extend(boot.windows.values().map(PathBuf::as_path));
    let surroundings = Surroundings { plan, boot: &boot, secrets, bounds };
    let mut elastic = Vec::new();
    let programs = (0..).zip(&plan.functions).filter(|(_, it)| it.spec.lambda.is_none());
    for (id, FunctionPlan { name, nodes, spec, .. }) in programs {
        for &node in nodes.iter().filter(|it| runs(Role::Function, **it)) {
            if spec.is_elastic() {
                elastic.push((id, surroundings.program(id, node, name, output)?));
                continue;
            }
            for replica in 1..=spec.replicas {
                let mut name = replica_name(name, replica, spec.replicas);
                if nodes.len() > 1 {
                    name = format!("{name}@{}", plan.node_name(node));
                }
                let command = surroundings.program(id, node, &name, output)?.command;
                processes.push(Process::new(
                    name,
                    Role::Function,
                    node,
                    Job::Function(id),
                    command,
                ));
            }
        }
    }
    output.relay()?;
    Ok(ProcessTable { processes, elastic, url })
}

/// Adds what the gateway's first worker has in common with the others, and its own inbox.
pub(crate) fn equip_first_worker(
    first: &mut Process,
    inboxes: &[(OwnedFd, OwnedFd)],
) -> Result<()> {
    let Job::Daemon { kept, .. } = &mut first.job else { unreachable!("a worker is a daemon") };
    kept.insert(InheritedFd::Shared, offpath_os::shm::create("offpath-gateway", SHARED_BYTES)?);
    kept.insert(InheritedFd::Inbox, inboxes[0].1.try_clone()?);
    for (id, (sending, _)) in (0..).zip(inboxes) {
        kept.insert(InheritedFd::InboxOf(id), sending.try_clone()?);
    }
    Ok(())
}

/// A gateway worker that is told and given all that `model` is, but for its id, node and inbox.
pub(crate) fn another_worker(
    model: &Process,
    worker: WorkerId,
    plan: &Plan,
    inbox: OwnedFd,
) -> Result<Process> {
    let Job::Daemon { boot, kept } = &model.job else { unreachable!("a worker is a daemon") };
    let copy = |(what, fd): (&InheritedFd, &OwnedFd)| Ok((*what, fd.try_clone()?));
    let mut kept = kept.iter().map(copy).collect::<Result<BTreeMap<_, _>>>()?;
    kept.insert(InheritedFd::Inbox, inbox);
    let (role, node) = (Role::Gateway, plan.gateway_nodes()[usize::from(worker)]);
    let job = Job::Daemon { boot: Box::new(Boot { node, worker, ..(**boot).clone() }), kept };
    let command = offpathd(&role.to_string(), &env::var(WRAPPER_VARIABLE).unwrap_or_default())?;
    Ok(Process::new(Plan::numbered(&role.to_string(), worker), role, node, job, command))
}
