//! The application, as one client's session sees it.

use offpath_http::bearer::Authorization;
use offpath_http::{Application, Refusal, Request};
use offpath_manifest::Plan;
use offpath_os::clock::Nanos;
use offpath_wire::{Error, Status};

use crate::routes::Routes;
use crate::traces::Traces;
use crate::traffic::Traffic;
use crate::upstream::{Failure, Hop, Upstream, refusal_for};

const NO_PIECES: Refusal = Refusal::new(
    413,
    "this function takes only what fits the tenant's `buffer_size`, with the headers",
);

pub(super) struct Front<U> {
    pub routes: Routes,
    pub upstream: U,
    pub traffic: Traffic,
    pub traces: Traces,
    pub plan: Plan,
    /// That of the client whose turn it is.
    pub tag: u64,
    pub now: Nanos,
}

impl<U: Upstream> Front<U> {
    #[inline]
    fn send(&mut self, index: usize, request: Request) -> Status {
        let route = self.routes.get(index);
        let mut buffer = self.upstream.alloc(route.tenant)?;
        request.iter().try_for_each(|part| buffer.append(part))?;
        self.upstream.submit(index, route, buffer, self.tag, self.now)
    }

    #[cold]
    fn send_traced(&mut self, index: usize, request: Request) -> Status {
        let route = self.routes.get(index);
        let (tenant, mark) = (route.tenant, self.traces.begin(self.tag, &route.path));
        self.upstream.follow(tenant, mark);
        let sent = self.send(index, request);
        self.upstream.follow(tenant, None);
        sent.inspect_err(|error| self.traces.end(self.tag, || refusal_for(*error).status))
    }

    /// Names the hop that has failed a request of that route.
    #[cold]
    pub fn refusal(&self, route: usize, failure: Failure, has_long_body: bool) -> Refusal {
        let (Failure { error, hop }, plan) = (failure, &self.plan);
        if error == Error::TooLarge && has_long_body {
            return NO_PIECES;
        }
        let first = &plan.functions[usize::from(self.routes.get(route).function)];
        let function = match hop {
            Hop::Function(id) => plan.functions.get(usize::from(id)).unwrap_or(first),
            Hop::First | Hop::Link(_) => first,
        };
        let place = match hop {
            Hop::Link(node) => format!("the link to node {}", plan.node_name(node)),
            _ if function.nodes.len() > 1 => format!("function {}", function.name),
            _ => {
                format!("function {} on node {}", function.name, plan.node_name(function.nodes[0]))
            }
        };
        Refusal { cause: format!("{error}, at {place}").into(), ..refusal_for(error) }
    }
}

impl<U: Upstream> Application for Front<U> {
    fn route(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        self.routes.find(method, path)
    }

    fn admit(&mut self, route: usize, authorization: Authorization) -> Result<(), Refusal> {
        self.routes.guard_mut(route).admit(authorization, self.now)
    }

    fn has_tokens(&self, route: usize) -> bool {
        self.routes.get(route).tokens.is_some()
    }

    fn longest_body(&self) -> u64 {
        self.plan.gateway.max_body.0
    }

    fn follow(&mut self, traceparent: &str) {
        self.traces.hear(traceparent);
    }

    fn submit(&mut self, route: usize, request: Request) -> Result<(), Refusal> {
        self.traffic.submitted(self.tag as u32 as usize, route, self.now);
        if offpath_http::stream::opens(request[2]) {
            let function = &self.plan.functions[usize::from(self.routes.get(route).function)];
            function.spec.lambda.is_none().then_some(()).ok_or(NO_PIECES)?;
        }
        let sent = if self.traces.is_watchful {
            self.send_traced(route, request)
        } else {
            self.send(route, request)
        };
        sent.map_err(refusal_for)
    }
}
