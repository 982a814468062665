//! Turns calls from the fabric into the runtime's requests, and its completions into replies.

use offpath_lambda_runtime::{Failure, Runtime};
use offpath_manifest::Plan;
use offpath_os::clock::Nanos;
use offpath_pool::Buffer;
use offpath_transport::{Delivery, Endpoint};
use offpath_wire::{
    Address, CallId, Calls, Error, FunctionId, GATEWAY, Header, Kind, NodeId, Status,
};

use crate::cores::Others;

/// How a function's calls reach its lambda, and where they go if that passes them to the host.
#[derive(Clone, Copy)]
struct Rule {
    id: u32,
    next: Option<FunctionId>,
}

struct Call {
    peer: NodeId,
    header: Header,
    deadline: Nanos,
    rule: Rule,
    /// The node to which it was passed on.
    host: Option<NodeId>,
    /// The core that has it, where 0 is this one.
    core: usize,
    /// Held while the lambda has the call, and then used for the reply. So an answer never lacks a
    /// buffer, and a tenant whose lambdas fall behind runs out of credits.
    request: Option<Buffer>,
}

pub(super) struct FabricCalls {
    pub endpoint: Endpoint,
    pub others: Others,
    /// By core, the calls that it has.
    loads: Vec<usize>,
    /// By function.
    rules: Vec<Option<Rule>>,
    calls: Calls<Call>,
    deliveries: Vec<Delivery>,
}

impl FabricCalls {
    pub fn new(plan: &Plan, endpoint: Endpoint, others: Others) -> Self {
        let loads = vec![0; 1 + others.remotes.len()];
        let mut this = Self {
            endpoint,
            others,
            loads,
            rules: Vec::new(),
            calls: Calls::default(),
            deliveries: Vec::new(),
        };
        this.set_rules(plan);
        this
    }

    /// Calls that are open keep their old rule.
    pub fn set_rules(&mut self, plan: &Plan) {
        self.rules = vec![None; plan.functions.len()];
        for lambda in &plan.lambdas {
            self.rules[usize::from(lambda.function)] =
                Some(Rule { id: lambda.id, next: lambda.next });
        }
    }

    /// Gives the runtime what has arrived. Returns whether anything had.
    pub fn receive(&mut self, runtime: &mut Runtime, now: Nanos) -> bool {
        let mut deliveries = std::mem::take(&mut self.deliveries);
        let worked = self.endpoint.poll(now, &mut deliveries);
        for delivery in deliveries.drain(..) {
            match delivery {
                Delivery::Message { peer, header, payload }
                    if matches!(header.kind, Kind::Request | Kind::Message) =>
                {
                    let request = payload.and_then(|it| it.ok_or(Error::Lost));
                    if let Err(error) =
                        request.and_then(|it| self.admit(runtime, peer, header, it, now))
                    {
                        self.endpoint.transport.send_done(peer, header.done(Err(error)));
                    }
                }
                Delivery::Message { header, payload, .. } => {
                    if header.destination.epoch == self.endpoint.epoch {
                        self.end(header.id, payload);
                    }
                }
                Delivery::Disconnected(node) => {
                    for id in self.calls.select(|it| it.host == Some(node)) {
                        self.end(id, Err(Error::Lost));
                    }
                }
            }
        }
        self.deliveries = deliveries;
        for id in self.calls.expired(now) {
            self.end(id, Err(Error::Deadline));
        }
        worked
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
        let core = (0..self.loads.len()).min_by_key(|it| self.loads[*it]).unwrap_or(0);
        let call = Call { peer, header, deadline, rule, host: None, core, request: None };
        let id = self.calls.open(call, deadline).ok_or(Error::Overloaded)?;
        let is_http = header.source.function == GATEWAY;
        self.loads[core] += 1;
        let submitted = match core.checked_sub(1) {
            None => runtime.submit(rule.id, &request, is_http, deadline, id.into()),
            Some(other) => {
                self.others.submit(other, rule.id, &request, is_http, deadline, id.into());
                Ok(())
            }
        };
        match submitted {
            Ok(()) => self.calls.get(id).expect("just opened").request = Some(request),
            Err(failure) => self.end(id, Err(explain(failure))),
        }
        Ok(())
    }

    /// Sends what the lambdas have finished, and gives out credits.
    pub fn answer(&mut self, runtime: &mut Runtime, now: Nanos) {
        runtime.completions(|token, outcome| self.on_completion(token as CallId, outcome));
        while let Ok((token, outcome)) = self.others.completions.try_recv() {
            self.on_completion(token as CallId, outcome.as_deref().map_err(|it| *it));
        }
        self.endpoint.flush(now);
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
            (Err(Failure::ToHost), Some(function)) => {
                let node = *call.host.insert(self.endpoint.transport.begin_call(function));
                let Call { header: Header { kind, source, destination, .. }, deadline, .. } = *call;
                // The function sees the first caller, and so can tell an HTTP request as ever.
                let source = Address {
                    function: source.function,
                    epoch: self.endpoint.epoch,
                    ..destination
                };
                let header = Header::new(kind, source, Address { function, ..destination }, id);
                if let Err(error) = self.endpoint.send(node, header, buffer, deadline) {
                    self.end(id, Err(error));
                }
            }
            (Err(failure), _) => self.end(id, Err(explain(failure))),
        }
    }

    fn end(&mut self, id: CallId, outcome: Result<Option<Buffer>, Error>) {
        let Some(Call { peer, header, deadline, core, rule, host, .. }) = self.calls.close(id)
        else {
            return;
        };
        if let Some((function, node)) = rule.next.zip(host) {
            self.endpoint.transport.end_call(function, node);
        }
        self.loads[core] -= 1;
        let status = match outcome {
            Ok(Some(reply)) if header.kind == Kind::Request => {
                let answer = Header::new(Kind::Reply, header.destination, header.source, header.id);
                let Err(error) = self.endpoint.send(peer, answer, reply, deadline) else { return };
                // The lambda has run, so its caller must not be told that a retry is safe.
                Err(if error == Error::Unavailable { Error::Lost } else { error })
            }
            outcome => outcome.map(drop),
        };
        self.endpoint.transport.send_done(peer, header.done(status));
    }

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do.
    pub fn arm(&mut self) -> Option<Nanos> {
        Some(self.endpoint.transport.arm()?.min(self.calls.next_expiry()))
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
