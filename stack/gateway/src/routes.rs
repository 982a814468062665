//! Which function a request goes to.

use std::cmp::Reverse;

use offpath_http::Refusal;
use offpath_manifest::{Plan, RoutePlan};

struct Route {
    plan: RoutePlan,
    buffer_size: usize,
}

impl Route {
    fn covers(&self, path: &str) -> bool {
        let pattern = &self.plan.path;
        pattern.strip_suffix('*').map_or_else(|| path == pattern, |stem| path.starts_with(stem))
    }

    /// `HEAD` reaches here as `GET`.
    fn allows(&self, method: &str) -> bool {
        let is = |allowed: &String| allowed == method || (allowed == "HEAD" && method == "GET");
        self.plan.methods.is_empty() || self.plan.methods.iter().any(is)
    }
}

/// Exact paths first, then longer prefixes before shorter, then the manifest's order.
pub(crate) struct Routes(Vec<Route>);

impl Routes {
    pub fn new(plan: &Plan) -> Self {
        let route = |route: &RoutePlan| Route {
            plan: route.clone(),
            buffer_size: plan.tenant(route.tenant).layout.buffer_size as usize,
        };
        let mut routes: Vec<_> = plan.routes.iter().map(route).collect();
        routes.sort_by_key(|it| (it.plan.path.ends_with('*'), Reverse(it.plan.path.len())));
        Self(routes)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, index: usize) -> &RoutePlan {
        &self.0[index].plan
    }

    /// The index of a request's route, and the size of its buffers.
    pub fn find(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        if let Some(index) = self.0.iter().position(|it| it.covers(path) && it.allows(method)) {
            return Ok((index, self.0[index].buffer_size));
        }
        let covering = self.0.iter().filter(|route| route.covers(path));
        let mut allowed: Vec<_> =
            covering.flat_map(|it| &it.plan.methods).map(|it| &it[..]).collect();
        if allowed.is_empty() {
            return Err(Refusal::new(404, "no route has this path"));
        }
        allowed.extend(allowed.contains(&"GET").then_some("HEAD"));
        allowed.sort_unstable();
        allowed.dedup();
        let refusal = Refusal::new(405, "no route for this path takes this method");
        Err(Refusal { allow: Some(allowed.join(", ")), ..refusal })
    }
}
