//! Which function a request goes to.

use std::cmp::Reverse;
use std::rc::Rc;

use offpath_credentials::Credentials;
use offpath_http::Refusal;
use offpath_manifest::{Plan, RoutePlan};
use offpath_os::shm::Mapping;

use crate::guard::Guard;

struct Route {
    plan: RoutePlan,
    buffer_size: usize,
    guard: Guard,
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

pub(crate) struct Routes {
    /// Also those that a reload has removed, since a request in flight holds an index into this.
    all: Vec<Route>,
    /// Those in force: exact paths first, then longer prefixes before shorter, then the manifest's
    /// order.
    order: Vec<usize>,
    /// Where the workers keep their rate limits.
    shared: Rc<Mapping>,
}

impl Routes {
    pub fn new(shared: Mapping) -> Self {
        Self { all: Vec::new(), order: Vec::new(), shared: shared.into() }
    }

    /// Puts the routes of `plan` in force. One that it has had before keeps its index.
    pub fn assign(&mut self, plan: &Plan, credentials: &Credentials) {
        self.order.clear();
        for new in &plan.routes {
            let is_same = |Route { plan: old, .. }: &Route| {
                (&old.path, &old.methods, old.function) == (&new.path, &new.methods, new.function)
            };
            let index = self.all.iter().position(is_same).unwrap_or_else(|| {
                let buffer_size = plan.tenant(new.tenant).layout.buffer_size as usize;
                self.all.push(Route { plan: new.clone(), buffer_size, guard: Guard::default() });
                self.all.len() - 1
            });
            self.all[index].plan = new.clone();
            self.all[index].guard.assign(new, credentials, &self.shared);
            self.order.push(index);
        }
        let path = |index: &usize| &self.all[*index].plan.path;
        self.order.sort_by_key(|index| (path(index).ends_with('*'), Reverse(path(index).len())));
    }

    pub fn get(&self, index: usize) -> &RoutePlan {
        &self.all[index].plan
    }

    pub fn guard(&self, index: usize) -> &Guard {
        &self.all[index].guard
    }

    pub fn guard_mut(&mut self, index: usize) -> &mut Guard {
        &mut self.all[index].guard
    }

    /// The index of a request's route, and the size of its buffers.
    pub fn find(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        let in_force = self.order.iter().map(|index| (*index, &self.all[*index]));
        let covering = in_force.filter(|(_, route)| route.covers(path));
        if let Some((index, route)) = covering.clone().find(|(_, route)| route.allows(method)) {
            return Ok((index, route.buffer_size));
        }
        let mut allowed: Vec<_> =
            covering.flat_map(|(_, it)| &it.plan.methods).map(|it| &it[..]).collect();
        if allowed.is_empty() {
            return Err(Refusal::new(404, "no route has this path"));
        }
        allowed.extend(allowed.contains(&"GET").then_some("HEAD"));
        allowed.sort_unstable();
        allowed.dedup();
        let refusal = Refusal::new(405, "no route for this path takes this method");
        Err(refusal.with("Allow", allowed.join(", ").into()))
    }
}
