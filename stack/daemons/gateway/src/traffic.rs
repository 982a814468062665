//! What the gateway counts, for each route.

use std::borrow::Cow;
use std::collections::BTreeMap;

use offpath_manifest::{Plan, RoutePlan};
use offpath_metrics::{Calls, Metric, Page};
use offpath_os::clock::Nanos;
use offpath_os::throttle::Throttle;
use offpath_wire::GATEWAY;

use crate::routes::Routes;

/// Responses by status. There are few, and the commonest nearly always comes first.
#[derive(Clone, Default)]
struct Statuses(Vec<(u16, u64)>);

impl Statuses {
    fn count(&mut self, status: u16) {
        match self.0.iter_mut().find(|(known, _)| *known == status) {
            Some((_, count)) => *count += 1,
            None => self.0.push((status, 1)),
        }
    }

    fn measure(&self, labels: &[(&str, &str)], page: &mut Page) {
        for (status, count) in &self.0 {
            let code = status.to_string();
            page.add(Metric::HttpRequests, &[labels, &[("code", &code)]].concat(), count);
        }
    }
}

pub(crate) struct Traffic {
    /// In the order of [`Routes`].
    routes: Vec<(Statuses, Calls)>,
    unrouted: Statuses,
    /// By route and cause.
    lines: Throttle<(Option<u32>, Cow<'static, str>)>,
    /// The route of each client's waiting request, and when that was submitted.
    waiting: Vec<(usize, Nanos)>,
    /// How many clients have brought a request since `lively_since`.
    lively: u32,
    lively_since: Nanos,
}

impl Traffic {
    pub fn new(routes: usize) -> Self {
        let routes = vec![Default::default(); routes];
        let (unrouted, lines, waiting) = Default::default();
        Self { routes, unrouted, lines, waiting, lively: 0, lively_since: 0 }
    }

    /// A reload may have added the route.
    fn route(&mut self, index: usize) -> &mut (Statuses, Calls) {
        if index >= self.routes.len() {
            self.routes.resize(index + 1, Default::default());
        }
        &mut self.routes[index]
    }

    /// How many clients have brought a request since this was last asked.
    pub fn take_lively(&mut self, now: Nanos) -> u32 {
        self.lively_since = now;
        std::mem::take(&mut self.lively)
    }

    pub fn submitted(&mut self, client: usize, route: usize, now: Nanos) {
        if client >= self.waiting.len() {
            self.waiting.resize(client + 1, (0, 0));
        }
        let (_, last) = std::mem::replace(&mut self.waiting[client], (route, now));
        self.lively += u32::from(last < self.lively_since);
    }

    /// Returns the request's route.
    pub fn answered(&mut self, client: usize, now: Nanos, is_error: bool) -> usize {
        let (route, since) = self.waiting[client];
        self.route(route).1.record(now - since, is_error);
        route
    }

    pub fn responded(&mut self, route: Option<u32>, status: u16) {
        match route {
            Some(route) => self.route(route as usize).0.count(status),
            None => self.unrouted.count(status),
        }
    }

    /// `route` is its index and its path.
    pub fn refused(
        &mut self,
        route: Option<(u32, &str)>,
        status: u16,
        cause: Cow<'static, str>,
        now: Nanos,
    ) {
        let (index, path) = route.unzip();
        let line = format_args!("{status} for {}: {cause}", path.unwrap_or("a request"));
        self.lines.say((index, cause.clone()), now, line);
    }

    /// With `as_caller`, also as calls, which on a worker the function library counts.
    pub fn measure(&self, plan: &Plan, routes: &Routes, as_caller: bool, page: &mut Page) {
        self.unrouted.measure(&[], page);
        let mut by_function = BTreeMap::<_, Calls>::new();
        for (index, (statuses, calls)) in self.routes.iter().enumerate() {
            let RoutePlan { path, methods, function, tenant, .. } = routes.get(index);
            let (tenant, function) = (&*plan.tenant(*tenant).name, plan.function_name(*function));
            let methods = if methods.is_empty() { "*".into() } else { methods.join(",") };
            let labels = [
                ("tenant", tenant),
                ("route", path),
                ("methods", &methods),
                ("function", function),
            ];
            statuses.measure(&labels, page);
            routes.guard(index).measure(&labels, page);
            page.add_latency(Metric::HttpDuration, &labels, &calls.latency);
            by_function.entry((tenant, function)).or_default().merge(calls);
        }
        for ((tenant, function), calls) in by_function.iter().filter(|_| as_caller) {
            page.add_calls(tenant, plan.function_name(GATEWAY), function, calls);
        }
    }
}
