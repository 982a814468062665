//! What stands between a route and its clients: tokens first, so that strangers cannot use up the
//! rate limit that comes next.

use std::rc::Rc;
use std::sync::Arc;

use offpath_credentials::{Credentials, Tokens};
use offpath_http::Refusal;
use offpath_http::bearer::{Authorization, Denial};
use offpath_manifest::RoutePlan;
use offpath_metrics::{Metric, Page};
use offpath_os::clock::{Nanos, SECOND};
use offpath_os::shm::Mapping;

use crate::limit::Limit;

#[derive(Default)]
pub(crate) struct Guard {
    tokens: Option<Arc<Tokens>>,
    limit: Option<Limit>,
    /// In the order of [`Denial`].
    denied: [u64; 3],
    limited: u64,
}

impl Guard {
    /// Takes up the rules of `route`, and goes on counting.
    pub fn assign(&mut self, route: &RoutePlan, credentials: &Credentials, shared: &Rc<Mapping>) {
        self.tokens = route.tokens.as_ref().map(|file| credentials.tokens[file].clone());
        self.limit = route.rate_limit.map(|limit| Limit::new(route, limit, shared.clone()));
    }

    pub fn admit(&mut self, authorization: Authorization, now: Nanos) -> Result<(), Refusal> {
        if let Some(tokens) = &self.tokens
            && let Err(denial) = authorization.demand(|token| tokens.accepts(token))
        {
            self.denied[denial as usize] += 1;
            return Err(denial.into());
        }
        if let Some(Err(wait)) = self.limit.as_ref().map(|limit| limit.take(now)) {
            self.limited += 1;
            let refusal = Refusal::new(429, "this route's `rate_limit` has been reached");
            return Err(refusal.with("Retry-After", wait.div_ceil(SECOND).to_string().into()));
        }
        Ok(())
    }

    pub fn measure(&self, labels: &[(&str, &str)], page: &mut Page) {
        let mut add = |reason, count| {
            page.add(Metric::HttpRefusals, &[labels, &[("reason", reason)]].concat(), count);
        };
        if self.tokens.is_some() {
            add("no_token", self.denied[Denial::NoToken as usize]);
            add("malformed_token", self.denied[Denial::Malformed as usize]);
            add("wrong_token", self.denied[Denial::WrongToken as usize]);
        }
        if self.limit.is_some() {
            add("rate_limit", self.limited);
        }
    }
}
