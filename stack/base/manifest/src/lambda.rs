//! The `[lambdas]` table, and the functions that are lambdas. `docs/lambdas.md` explains each key.

use std::collections::{BTreeMap, HashMap};
use std::net::{SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use offpath_sched::UnitPolicy;
use offpath_wire::{FunctionId, TenantId};
use serde::{Deserialize, Serialize};

use crate::resolve::{check_name, find, within};
use crate::{Bytes, Function, Manifest, Plan, Problem};

const MAX_UDP_PORTS: usize = 64;
const MAX_CORES: u16 = 64;
const MAX_SERVICES: usize = 16;

/// The runtime that serves all of an app's lambdas.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Lambdas {
    /// Where it takes packets. Without one, only the gateway and functions can call it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<SocketAddrV4>,
    /// A DPDK device. Without one, or with `udp`, `listen` is a UDP socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// Where unmatched packets go: a UDP server's address, or a DPDK device beside a `port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub scheduler: LambdaScheduler,
    /// Each has its own queue of the port, and its own copy of every lambda's globals.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u16>,
    #[serde(default, skip_serializing_if = "crate::Cpus::is_empty")]
    pub cpus: crate::Cpus,
}

impl Lambdas {
    /// The runtime's name as a fabric endpoint. No worker node can have it.
    pub fn node_name(worker: &str) -> String {
        format!("{worker}.lambdas")
    }

    pub fn device(&self) -> Option<&str> {
        self.port.as_deref().filter(|port| !port.eq_ignore_ascii_case("udp"))
    }

    pub fn cores(&self) -> usize {
        self.cores.map_or(1, usize::from)
    }

    pub fn host_server(&self) -> Option<SocketAddrV4> {
        self.host.as_ref()?.parse().ok()
    }

    pub fn host_device(&self) -> Option<&str> {
        self.host.as_deref().filter(|_| self.host_server().is_none())
    }

    /// Whether a runtime that was started with `other` can serve this.
    pub fn has_ports_of(&self, other: &Self) -> bool {
        (self.listen, self.device(), &self.host) == (other.listen, other.device(), &other.host)
            && (self.cores(), &self.cpus) == (other.cores(), &other.cpus)
    }

    fn check(&self) -> Result<(), Problem> {
        within(&["lambdas", "cores"], self.cores.unwrap_or(1), 1..=MAX_CORES)?;
        let is_memif = |it: &str| it.get(..6).is_some_and(|it| it.eq_ignore_ascii_case("memif:"));
        if self.cores() > 1 && self.device().into_iter().chain(self.host_device()).any(is_memif) {
            let cause = "must be 1 with a memif, which has no NIC to spread its frames";
            return Err(Problem::at(&["lambdas", "cores"], cause));
        }
        if self.listen.is_none() && (self.port.is_some() || self.host.is_some()) {
            let cause = "must be given with `port` or `host`, as in \"10.0.0.2:4780\"";
            return Err(Problem::at(&["lambdas", "listen"], cause));
        }
        if self.device().is_some() && self.listen.is_some_and(|listen| listen.port() == 0) {
            return Err(Problem::at(&["lambdas", "listen"], "needs a port above 0 on DPDK"));
        }
        if self.device().is_none() && self.host_device().is_some() {
            let cause = "must be an address such as \"127.0.0.1:9000\", unless `port` is DPDK's";
            return Err(Problem::at(&["lambdas", "host"], cause));
        }
        Ok(())
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// How tenants share the runtime's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LambdaScheduler {
    #[default]
    Wfq,
    Wlbvt,
    /// A request each in turn, whatever it costs.
    Rr,
    Fcfs,
}

impl LambdaScheduler {
    pub fn policy(self) -> UnitPolicy {
        match self {
            Self::Wfq => UnitPolicy::Dwrr,
            Self::Wlbvt => UnitPolicy::Wlbvt,
            Self::Rr => UnitPolicy::Rr,
            Self::Fcfs => UnitPolicy::Fcfs,
        }
    }
}

/// A lambda's rules in the match stage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Match {
    /// What calls name it by. The default is [`Match::id_of`] its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u32>,
    /// Every datagram to one of these is a request, with no header.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub udp_ports: Vec<u16>,
}

impl Match {
    /// FNV-1a, so that a lambda keeps its ID while others come and go.
    pub fn id_of(name: &str) -> u32 {
        name.bytes()
            .fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619))
    }
}

/// A function that is a lambda, with its defaults filled in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LambdaPlan {
    pub name: String,
    pub function: FunctionId,
    pub tenant: TenantId,
    /// C source, or a program that `offpath lambda build` made.
    pub file: PathBuf,
    /// Which of the file's lambdas. `None` means its only one, or else the one called `name`.
    pub entry: Option<String>,
    pub id: u32,
    pub udp_ports: Vec<u16>,
    /// `None` leaves it to the source.
    pub idempotent: Option<bool>,
    /// `None` leaves each limit to the sandbox.
    pub cycles: Option<u64>,
    pub memory: Option<Bytes>,
    pub services: BTreeMap<String, SocketAddr>,
    /// The function that gets the calls which the lambda passes to the host.
    pub next: Option<FunctionId>,
}

impl Function {
    /// Refuses the keys that belong to the other kind of function.
    pub(crate) fn check_kind(&self, name: &str) -> Result<(), Problem> {
        let of_programs = [
            ("command", !self.command.is_empty()),
            ("replicas", self.replicas != 1),
            ("nodes", !self.nodes.is_empty()),
            ("env", !self.env.is_empty()),
            ("pass_env", !self.pass_env.is_empty()),
            ("scale", self.scale.is_some()),
            ("start", self.start != crate::Start::Process),
            ("volumes", !self.volumes.is_empty()),
            ("handler", self.handler.is_some()),
            ("rdma", self.rdma.is_some()),
            ("asgi", self.asgi.is_some()),
            ("wsgi", self.wsgi.is_some()),
            ("protocol", !self.protocol.is_default()),
            ("cpus", !self.cpus.is_empty()),
        ];
        let of_lambdas = [
            ("entry", self.entry.is_some()),
            ("match", self.rules.is_some()),
            ("idempotent", self.idempotent.is_some()),
            ("cycles", self.cycles.is_some()),
            ("memory", self.memory.is_some()),
            ("services", !self.services.is_empty()),
            ("next", self.next.is_some()),
        ];
        let (foreign, cause) = match self.lambda {
            Some(_) => (&of_programs[..], "is not for a lambda, which has no process of its own"),
            None => (&of_lambdas[..], "is only for a function that has `lambda`"),
        };
        match foreign.iter().find(|(_, is_given)| *is_given) {
            Some((key, _)) => Err(Problem::at(&["functions", name, key], cause)),
            None => Ok(()),
        }
    }
}

impl Manifest {
    /// The worker node whose DPU runs the lambdas, if there are any.
    pub(crate) fn lambda_home(&self) -> Result<Option<u16>, Problem> {
        let mut lambdas = self.functions.iter().filter(|(_, it)| it.lambda.is_some());
        let Some((name, first)) = lambdas.next() else { return Ok(None) };
        let home = find(&["functions", name, "node"], "node", &first.node, self.nodes.iter())?;
        if let Some((other, _)) = lambdas.find(|(_, it)| it.node != first.node) {
            let cause =
                format!("an app's lambdas share one node, and `{name}` has `{}`", first.node);
            return Err(Problem::at(&["functions", other, "node"], cause));
        }
        Ok(Some(home))
    }

    pub(crate) fn resolve_lambdas(&self, plan: &Plan) -> Result<Vec<LambdaPlan>, Problem> {
        self.lambdas.check()?;
        let listen = self.lambdas.listen;
        let (mut lambdas, mut ids, mut ports) = (Vec::new(), HashMap::new(), HashMap::new());
        ports.extend(listen.map(|it| (it.port(), "lambdas.listen")));
        for (function, it) in (0..).zip(&plan.functions).filter(|it| it.1.spec.lambda.is_some()) {
            let lambda = self.resolve_lambda(function, plan)?;
            let at = |key| ["functions", &it.name, "match", key];
            if let Some(other) = ids.insert(lambda.id, &it.name) {
                let cause = format!("`{other}` has the ID {} too; give another", lambda.id);
                return Err(Problem::at(&at("id"), cause));
            }
            for port in &lambda.udp_ports {
                within(&at("udp_ports"), *port, 1..=u16::MAX)?;
                if let Some(other) = ports.insert(*port, &it.name) {
                    return Err(Problem::at(
                        &at("udp_ports"),
                        format!("`{other}` has port {port}"),
                    ));
                }
                if listen.is_none() {
                    return Err(Problem::at(&at("udp_ports"), "needs `lambdas.listen`"));
                }
            }
            lambdas.push(lambda);
        }
        Ok(lambdas)
    }

    fn resolve_lambda(&self, function: FunctionId, plan: &Plan) -> Result<LambdaPlan, Problem> {
        let it = &plan.functions[usize::from(function)];
        let (name, spec) = (&it.name, &it.spec);
        let at = |key| ["functions", name, key];
        let Match { id, udp_ports } = spec.rules.clone().unwrap_or_default();
        for (key, count, most) in [
            ("match", udp_ports.len(), MAX_UDP_PORTS),
            ("services", spec.services.len(), MAX_SERVICES),
        ] {
            if count > most {
                return Err(Problem::at(&at(key), format!("may list {most} at most, not {count}")));
            }
        }
        for service in spec.services.keys() {
            check_name(&["functions", name, "services", service], service)?;
        }
        if let Some(cycles) = spec.cycles {
            within(&at("cycles"), cycles, 100..=10_000_000_000)?;
        }
        if let Some(memory) = spec.memory {
            within(&at("memory"), memory, Bytes(128 << 10)..=Bytes(1 << 30))?;
        }
        let next = spec.next.as_ref();
        let next = next.map(|next| find(&at("next"), "function", next, self.functions.keys()));
        let next = next.transpose()?;
        if let Some(next) = next.map(|id| &plan.functions[usize::from(id)])
            && (next.tenant != it.tenant || next.spec.lambda.is_some())
        {
            return Err(Problem::at(&at("next"), "must be a host function of the same tenant"));
        }
        Ok(LambdaPlan {
            name: name.clone(),
            function,
            tenant: it.tenant,
            file: spec.directory.join(spec.lambda.as_ref().expect("it is a lambda")),
            entry: spec.entry.clone(),
            id: id.unwrap_or_else(|| Match::id_of(name)),
            udp_ports,
            idempotent: spec.idempotent,
            cycles: spec.cycles,
            memory: spec.memory,
            services: spec.services.clone(),
            next,
        })
    }
}
