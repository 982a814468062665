//! Which function a request goes to.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use offpath_credentials::Credentials;
use offpath_http::Refusal;
use offpath_manifest::{Plan, RoutePlan};
use offpath_os::shm::Mapping;

use crate::guard::Guard;
use crate::spelling::{self, Pattern};

struct Route {
    plan: RoutePlan,
    buffer_size: usize,
    guard: Guard,
    pattern: Pattern,
}

impl Route {
    /// `HEAD` reaches here as `GET`.
    fn allows(&self, method: &str) -> bool {
        let is = |allowed: &String| allowed == method || (allowed == "HEAD" && method == "GET");
        self.plan.methods.is_empty() || self.plan.methods.iter().any(is)
    }

    /// The same for a function that reads methods in any case, as many frameworks do.
    fn may_allow(&self, method: &str) -> bool {
        let has_lower_case = method.bytes().any(|it| it.is_ascii_lowercase());
        let upper = has_lower_case.then(|| method.to_ascii_uppercase());
        self.allows(method)
            || upper.is_some_and(|it| self.allows(if it == "HEAD" { "GET" } else { &it }))
    }
}

pub(crate) struct Routes {
    /// Also those that a reload has removed, since a request in flight holds an index into this.
    all: Vec<Route>,
    /// Those in force: exact paths first, then longer prefixes before shorter, then the manifest's
    /// order.
    order: Vec<usize>,
    /// Those among them that have tokens or a rate limit, as places in `order`.
    guarded: Vec<usize>,
    /// Places in `order`: by exact path, and by what comes before a `*`, with those lengths.
    exact: HashMap<String, Vec<usize>>,
    stems: HashMap<String, Vec<usize>>,
    stem_lengths: Vec<usize>,
    folded: RefCell<Vec<u8>>,
    /// Where the workers keep their rate limits.
    shared: Rc<Mapping>,
}

impl Routes {
    pub fn new(shared: Mapping) -> Self {
        let (all, order, guarded, exact, stems, stem_lengths, folded) = Default::default();
        Self { all, order, guarded, exact, stems, stem_lengths, folded, shared: shared.into() }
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
                let (guard, pattern) = (Guard::default(), Pattern::new(&new.path));
                self.all.push(Route { plan: new.clone(), buffer_size, guard, pattern });
                self.all.len() - 1
            });
            self.all[index].plan = new.clone();
            self.all[index].guard.assign(new, credentials, &self.shared);
            self.order.push(index);
        }
        let path = |index: &usize| &self.all[*index].plan.path;
        self.order.sort_by_key(|index| (path(index).ends_with('*'), Reverse(path(index).len())));
        let is_guarded = |place: &usize| self.all[self.order[*place]].plan.is_guarded();
        self.guarded = (0..self.order.len()).filter(is_guarded).collect();
        (self.exact, self.stems, self.stem_lengths) = Default::default();
        for (place, index) in self.order.iter().enumerate() {
            let path = &self.all[*index].plan.path[..];
            let stem = path.strip_suffix('*');
            let table = if stem.is_some() { &mut self.stems } else { &mut self.exact };
            table.entry(stem.unwrap_or(path).into()).or_default().push(place);
            self.stem_lengths.extend(stem.map(str::len));
        }
        self.stem_lengths.dedup();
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

    /// The route for a request that as it is spelt would take the one at `place` in the order: that
    /// one, unless another spelling would take a guarded one first.
    fn most_guarded(&self, place: usize, method: &str, path: &str) -> Result<usize, Refusal> {
        const UNCLEAR: Refusal =
            Refusal::new(400, "the path has `..` in it, or is encoded over and over");
        let (as_spelt, folded) = (self.order[place], &mut *self.folded.borrow_mut());
        if self.guarded.iter().all(|other| *other == place) {
            return Ok(as_spelt);
        }
        spelling::fold(path, folded).map_err(|_| UNCLEAR)?;
        let own = &self.all[as_spelt];
        let takes = |index: &usize| {
            let route = &self.all[*index];
            // A manifest that has both `/key` and `/key/` tells them apart.
            let is_told_apart = route.pattern == own.pattern && route.plan.path != own.plan.path;
            route.pattern.covers(folded) && route.may_allow(method) && !is_told_apart
        };
        let earlier = self.guarded.iter().take_while(|other| **other < place);
        Ok(earlier.map(|other| self.order[*other]).find(takes).unwrap_or(as_spelt))
    }

    /// The index of a request's route, and the size of its buffers.
    pub fn find(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        let stems = self.stem_lengths.iter().filter_map(|len| self.stems.get(path.get(..*len)?));
        let places = self.exact.get(path).into_iter().chain(stems).flatten();
        let covering = places.map(|place| (*place, &self.all[self.order[*place]]));
        if let Some((place, _)) = covering.clone().find(|(_, route)| route.allows(method)) {
            let index = self.most_guarded(place, method, path)?;
            return Ok((index, self.all[index].buffer_size));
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
