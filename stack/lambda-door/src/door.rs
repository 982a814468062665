//! Turns calls from the fabric into the runtime's requests, and its completions into replies.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use offpath_control::lifeline::{Boot, Census};
use offpath_fabric::{Memory, Region, Setup};
use offpath_lambda_runtime::{Failure, Runtime};
use offpath_manifest::{Manifest, Plan};
use offpath_os::clock::Nanos;
use offpath_os::poll::Poller;
use offpath_pool::{Buffer, ENGINE, Holder, Pool};
use offpath_transport::{Arrival, Transport};
use offpath_wire::{
    Address, CallId, Calls, Error, FunctionId, GATEWAY, Header, Kind, NodeId, Status, TenantId,
};

/// How a function's calls reach its lambda, and where they go if that passes them to the host.
#[derive(Clone, Copy)]
struct Rule {
    id: u32,
    next: Option<(FunctionId, NodeId)>,
}

struct Call {
    peer: NodeId,
    header: Header,
    deadline: Nanos,
    rule: Rule,
    /// Held while the lambda has the call, and then used for the reply. So an answer never lacks a
    /// buffer, and a tenant whose lambdas fall behind runs out of credits.
    request: Option<Buffer>,
}

pub(crate) struct Door {
    pub transport: Transport,
    /// By tenant; `None` for those with no lambda.
    holders: Vec<Option<Holder>>,
    /// By function.
    rules: Vec<Option<Rule>>,
    calls: Calls<Call>,
    /// Keeps out replies that were meant for a predecessor.
    epoch: u32,
    arrivals: Vec<Arrival>,
}

impl Door {
    pub fn open(
        plan: &Plan,
        boot: &Boot<Manifest>,
        listener: OwnedFd,
        poller: Poller,
    ) -> io::Result<Self> {
        let mut holders: Vec<_> = plan.tenants.iter().map(|_| None).collect();
        let mut regions = Vec::new();
        for (id, tenant) in plan.pools_on(boot.node) {
            let pool = Pool::create(&tenant.name, tenant.layout, tenant.hugepages)?;
            let memory = Memory::Shared(pool.as_fd().try_clone_to_owned()?);
            regions.push(Region { tenant: id, layout: tenant.layout, memory });
            holders[usize::from(id)] = Some(Holder::new(pool.clone(), pool.admit()));
        }
        let setup = Setup {
            node: boot.node,
            nodes: plan.nodes.len(),
            addresses: boot.addresses.iter().map(|node| node.fabric.clone()).collect(),
            listener: Some(listener),
            key: boot.key.clone(),
            regions,
            largest_payload: plan.largest_payload(),
            poller,
            class: crate::FABRIC,
        };
        // The pools are this process's own memory, as the gateway's are, so it needs no DOCA.
        let fabric = offpath_fabric::open(&plan.network.at_ingress(), setup)?;
        let mut door = Self {
            transport: Transport::new(plan, boot.node, fabric),
            holders,
            rules: Vec::new(),
            calls: Calls::default(),
            epoch: u32::from_ne_bytes(offpath_os::random()),
            arrivals: Vec::new(),
        };
        door.set_rules(plan);
        Ok(door)
    }

    /// Calls that are open keep their old rule.
    pub fn set_rules(&mut self, plan: &Plan) {
        self.rules = vec![None; plan.functions.len()];
        for lambda in &plan.lambdas {
            let next = lambda.next.map(|next| (next, plan.functions[usize::from(next)].node));
            self.rules[usize::from(lambda.function)] = Some(Rule { id: lambda.id, next });
        }
    }

    fn holder(&self, tenant: TenantId) -> &Holder {
        self.holders[usize::from(tenant)].as_ref().expect("only tenants with a pool have traffic")
    }

    /// Gives the runtime what has arrived. Returns whether anything had.
    pub fn receive(&mut self, runtime: &mut Runtime, now: Nanos) -> bool {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        self.transport.poll(now, &mut arrivals);
        let worked = !arrivals.is_empty();
        for arrival in arrivals.drain(..) {
            match arrival {
                Arrival::Message { peer, header } => self.on_message(runtime, peer, header, now),
                Arrival::Returned { tenant, buffer } => {
                    drop(self.holder(tenant).claim(ENGINE, buffer, 0));
                }
                Arrival::Disconnected(node) => {
                    let is_there = |it: &Call| it.rule.next.is_some_and(|next| next.1 == node);
                    for id in self.calls.select(|it| it.request.is_none() && is_there(it)) {
                        self.end(id, Err(Error::Lost));
                    }
                }
            }
        }
        self.arrivals = arrivals;
        for id in self.calls.expired(now) {
            self.end(id, Err(Error::Deadline));
        }
        worked
    }

    fn on_message(&mut self, runtime: &mut Runtime, peer: NodeId, header: Header, now: Nanos) {
        let Header { kind, destination, buffer, len, .. } = header;
        let claim = || self.holder(destination.tenant).claim(ENGINE, buffer, len);
        let payload = kind.has_payload().then(claim).flatten().ok_or(Error::Lost);
        if matches!(kind, Kind::Request | Kind::Message) {
            if let Err(error) = payload.and_then(|it| self.admit(runtime, peer, header, it, now)) {
                self.transport.send_done(peer, header.done(Err(error)));
            }
        } else if destination.epoch == self.epoch {
            let reply =
                if kind == Kind::Done { header.status.map(|()| None) } else { payload.map(Some) };
            self.end(header.id, reply);
        }
    }

    fn admit(
        &mut self,
        runtime: &mut Runtime,
        peer: NodeId,
        header: Header,
        request: Buffer,
        now: Nanos,
    ) -> Status {
        let rule = self.rules.get(usize::from(header.destination.function)).copied().flatten();
        let (rule, deadline) = (rule.ok_or(Error::UnknownFunction)?, now + header.ttl.as_nanos());
        let call = Call { peer, header, deadline, rule, request: None };
        let id = self.calls.open(call, deadline).ok_or(Error::Overloaded)?;
        let is_http = header.source.function == GATEWAY;
        match runtime.submit(rule.id, &request, is_http, deadline, id.into()) {
            Ok(()) => self.calls.get(id).expect("just opened").request = Some(request),
            Err(failure) => self.end(id, Err(explain(failure))),
        }
        Ok(())
    }

    /// Sends what the lambdas have finished, and gives out credits.
    pub fn answer(&mut self, runtime: &mut Runtime, now: Nanos) {
        runtime.completions(|token, outcome| self.on_completion(token as CallId, outcome));
        for (tenant, holder) in (0..).zip(&self.holders) {
            while self.transport.stock(tenant).is_short()
                && let Some(Ok(buffer)) = holder.as_ref().map(Holder::alloc)
            {
                self.transport.post(tenant, buffer.hand_to(ENGINE));
            }
        }
        self.transport.flush(now);
    }

    fn on_completion(&mut self, id: CallId, outcome: Result<&[u8], Failure>) {
        let Some(call) = self.calls.get(id) else { return };
        let Some(mut buffer) = call.request.take() else { return };
        match (outcome, call.rule.next) {
            (Ok(reply), _) => {
                buffer.clear();
                let reply = buffer.append(reply).map(|()| Some(buffer));
                self.end(id, reply);
            }
            (Err(Failure::ToHost), Some((function, node))) => {
                let Call { header: Header { kind, source, destination, .. }, deadline, .. } = *call;
                // The function sees the first caller, and so can tell an HTTP request as ever.
                let source =
                    Address { function: source.function, epoch: self.epoch, ..destination };
                let header = Header::new(kind, source, Address { function, ..destination }, id);
                if let Err(error) = self.send(node, header, buffer, deadline) {
                    self.end(id, Err(error));
                }
            }
            (Err(failure), _) => self.end(id, Err(explain(failure))),
        }
    }

    fn send(&mut self, peer: NodeId, header: Header, payload: Buffer, deadline: Nanos) -> Status {
        let (len, buffer) = (payload.len() as u32, payload.hand_to(ENGINE));
        let sent = self.transport.send(peer, Header { len, buffer, ..header }, deadline);
        sent.inspect_err(|_| drop(self.holder(header.source.tenant).claim(ENGINE, buffer, 0)))
    }

    fn end(&mut self, id: CallId, outcome: Result<Option<Buffer>, Error>) {
        let Some(Call { peer, header, deadline, .. }) = self.calls.close(id) else { return };
        let status = match outcome {
            Ok(Some(reply)) if header.kind == Kind::Request => {
                let answer = Header::new(Kind::Reply, header.destination, header.source, header.id);
                let Err(error) = self.send(peer, answer, reply, deadline) else { return };
                // The lambda has run, so its caller must not be told that a retry is safe.
                Err(if error == Error::Unavailable { Error::Lost } else { error })
            }
            outcome => outcome.map(drop),
        };
        self.transport.send_done(peer, header.done(status));
    }

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do.
    pub fn arm(&mut self) -> Option<Nanos> {
        Some(self.transport.arm()?.min(self.calls.next_expiry()))
    }

    pub fn census(&self) -> Census {
        let pools = (0..).zip(&self.holders).filter_map(|(id, it)| Some((id, it.as_ref()?.pool())));
        Census {
            taken: pools.clone().map(|(id, pool)| (id, pool.taken())).collect(),
            posted: pools.map(|(id, _)| (id, self.transport.stock(id).posted)).collect(),
            ready: self.transport.is_fully_connected(),
            ..Census::default()
        }
    }
}

fn explain(failure: Failure) -> Error {
    match failure {
        Failure::UnknownLambda => Error::Unavailable,
        Failure::Overloaded => Error::Overloaded,
        Failure::TooLarge => Error::TooLarge,
        Failure::Deadline => Error::Deadline,
        Failure::Service => Error::Downstream,
        _ => Error::Failed,
    }
}
