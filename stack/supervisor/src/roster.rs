//! From a plan to the processes that make it up, and the sockets that they will listen on.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use offpath_control::ClusterKey;
use offpath_control::attach::{AGENT_VARIABLE, TOKEN_VARIABLE};
use offpath_control::lifeline::{Addresses, Boot, Keepsake};
use offpath_manifest::{FabricKind, FunctionPlan, Manifest, Plan, find_program};
use offpath_os::socket::Listener;
use offpath_wire::FunctionId;

use crate::process::{Job, Process, Role};

/// A predecessor's gateway holds the port for a moment after that supervisor is killed.
const PORT_PATIENCE: Duration = Duration::from_secs(1);

/// A profiler, such as `valgrind --tool=callgrind`, to run each daemon in. It must not fork.
const WRAPPER_VARIABLE: &str = "OFFPATH_DAEMON_WRAPPER";

/// A Unix listener under a fresh abstract name, which leaves nothing behind.
pub(crate) fn listen_privately() -> Result<(String, Listener)> {
    let address = format!("@offpath/{}", hex::encode(offpath_os::random::<12>()));
    let listener = Listener::bind(&address)?;
    Ok((address, listener))
}

fn listen_on_tcp(address: &str) -> Result<(String, OwnedFd)> {
    let give_up = Instant::now() + PORT_PATIENCE;
    let listener = loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < give_up => {
                thread::sleep(PORT_PATIENCE / 50);
            }
            bound => break bound,
        }
    };
    let listener = listener
        .with_context(|| format!("cannot listen on {address} (choose another with --listen)"))?;
    // The kernel caps this at its own limit, which is far above the standard library's choice.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok((listener.local_addr()?.to_string(), listener.into()))
}

fn offpathd(subcommand: &str, wrapper: &str) -> Result<Command> {
    let mut wrapper = wrapper.split_whitespace();
    // This very executable, even if a rebuild has replaced its file since.
    let mut command = Command::new(wrapper.clone().next().unwrap_or("/proc/self/exe"));
    match wrapper.next() {
        Some(_) => command.args(wrapper).arg(env::current_exe()?),
        None => command.arg0("offpathd"),
    };
    command.args([subcommand, "--parent", &std::process::id().to_string()]);
    Ok(command)
}

/// The processes, daemons first, and the gateway's URL.
pub(crate) fn draw_up(manifest: &Manifest, plan: &Plan) -> Result<(Vec<Process>, Option<String>)> {
    let (mut daemons, mut addresses, mut url) = (Vec::new(), Vec::new(), None);
    for node in 0..plan.workers {
        let (agent, agent_socket) = listen_privately()?;
        let (engine, engine_socket) = listen_privately()?;
        let (fabric, fabric_socket) = match plan.network.fabric {
            FabricKind::Soft => listen_privately().map(|(name, socket)| (name, socket.into()))?,
            FabricKind::Tcp => listen_on_tcp("127.0.0.1:0")?,
        };
        addresses.push(Addresses { agent, engine, fabric });
        let for_engine = vec![
            (Keepsake::Listener, engine_socket.into()),
            (Keepsake::FabricListener, fabric_socket),
        ];
        daemons.push((Role::Agent, node, vec![(Keepsake::Listener, agent_socket.into())]));
        daemons.push((Role::Engine, node, for_engine));
    }
    if let Some(node) = plan.gateway_node {
        let (address, socket) = listen_on_tcp(&plan.gateway.listen)?;
        url = Some(format!("http://{address}"));
        daemons.push((Role::Gateway, node, vec![(Keepsake::Listener, socket)]));
    }

    let cores = thread::available_parallelism().map_or(1, usize::from);
    let key = ClusterKey::generate();
    let boot = Boot { manifest: manifest.clone(), node: 0, key, cores, addresses };
    let wrapper = env::var(WRAPPER_VARIABLE).unwrap_or_default();
    let mut processes = Vec::new();
    for (role, node, kept) in daemons {
        let name = match role {
            Role::Gateway => role.to_string(),
            _ => format!("{role}@{}", plan.node_name(node)),
        };
        let boot = Box::new(Boot { node, ..boot.clone() });
        let job = Job::Daemon { boot, kept: BTreeMap::from_iter(kept) };
        processes.push(Process::new(name, role, node, job, offpathd(&role.to_string(), &wrapper)?));
    }
    for (id, function) in (0..).zip(&plan.functions) {
        for replica in 1..=function.spec.replicas {
            let name = match function.spec.replicas {
                1 => function.name.clone(),
                _ => format!("{}.{replica}", function.name),
            };
            let command = function_command(id, function, &boot)?;
            processes.push(Process::new(
                name,
                Role::Function,
                function.node,
                Job::Function(id),
                command,
            ));
        }
    }
    Ok((processes, url))
}

fn function_command(
    id: FunctionId,
    function: &FunctionPlan,
    boot: &Boot<Manifest>,
) -> Result<Command> {
    let FunctionPlan { name, tenant, node, spec, .. } = function;
    let program = find_program(spec).with_context(|| format!("function {name} has no program"))?;
    let mut command = offpathd("confine", "")?;
    command.arg("--").arg(program).args(&spec.command[1..]).current_dir(&spec.directory);
    // Through the wrapper's arguments they would be public, and in its environment they could load
    // code into it before it is confined.
    command.envs(spec.env.iter().map(|(key, value)| (crate::sandbox::deferred(key), value)));
    if let Some(folder) = env::current_exe()?.parent() {
        command.env("OFFPATH_BIN_DIR", folder);
    }
    command.env(AGENT_VARIABLE, &boot.addresses[usize::from(*node)].agent);
    command.env(TOKEN_VARIABLE, boot.key.token(*node, *tenant, id).to_string());
    Ok(command)
}
