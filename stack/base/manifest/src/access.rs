//! How clients reach the gateway, and which of their requests it lets in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use offpath_wire::FunctionId;
use serde::{Deserialize, Serialize};

use crate::resolve::within;
use crate::{Gateway, Manifest, Plan, Problem, Route, RoutePlan, Span};

/// The `[gateway.tls]` table. Both files are PEM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tls {
    /// The gateway's own, then those that lead to a root.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The `[gateway.fstack]` table, which puts F-Stack in place of the kernel's sockets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FStack {
    /// F-Stack's own `config.ini`.
    pub config: PathBuf,
}

/// How many requests a route takes from all its clients together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RateLimit {
    pub requests: u32,
    #[serde(default = "one_second")]
    pub per: Span,
    /// How many may come at once after a pause. `requests`, unless given.
    pub burst: Option<u32>,
}

fn one_second() -> Span {
    Span(Duration::from_secs(1))
}

impl RateLimit {
    pub fn most_at_once(&self) -> u32 {
        self.burst.unwrap_or(self.requests)
    }
}

fn check_file(keys: &[&str], file: &Path) -> Result<(), Problem> {
    let name = file.to_string_lossy();
    if name.is_empty() || name.contains(char::is_control) {
        return Err(Problem::at(keys, "must be the path of a file, not what it holds"));
    }
    Ok(())
}

impl Gateway {
    pub(crate) fn check_access(&self) -> Result<(), Problem> {
        if let Some(Tls { certificate, key }) = &self.tls {
            check_file(&["gateway", "tls", "certificate"], certificate)?;
            check_file(&["gateway", "tls", "key"], key)?;
        }
        if let Some(FStack { config }) = &self.fstack {
            check_file(&["gateway", "fstack", "config"], config)?;
            if self.workers.most() > 1 {
                let cause = "a gateway on F-Stack has one worker; remove `min` and `max`, \
                             or remove [gateway.fstack] to scale on the kernel's sockets";
                return Err(Problem::at(&["gateway", "workers"], cause));
            }
        }
        Ok(())
    }
}

impl Route {
    pub(crate) fn check_access(&self, index: &str) -> Result<(), Problem> {
        if let Some(tokens) = &self.tokens {
            check_file(&["routes", index, "tokens"], tokens)?;
        }
        let Some(limit) = self.rate_limit else { return Ok(()) };
        let at = |key| ["routes", index, "rate_limit", key];
        within(&at("requests"), limit.requests, 1..=100_000_000)?;
        within(&at("burst"), limit.most_at_once(), 1..=100_000_000)?;
        let periods = Span(Duration::from_millis(1))..=Span(Duration::from_secs(24 * 3600));
        within(&at("per"), limit.per, periods)
    }
}

impl Manifest {
    /// Makes the gateway's files absolute, and writes out each limit's `burst`.
    pub(crate) fn fill_access(&mut self, folder: &Path) {
        let Gateway { tls, fstack, .. } = &mut self.gateway;
        let files = (tls.iter_mut().flat_map(|it| [&mut it.certificate, &mut it.key]))
            .chain(fstack.iter_mut().map(|it| &mut it.config))
            .chain(self.routes.iter_mut().flat_map(|it| &mut it.tokens));
        for file in files.filter(|file| !file.as_os_str().is_empty()) {
            *file = folder.join(&file).components().collect();
        }
        for limit in self.routes.iter_mut().flat_map(|it| &mut it.rate_limit) {
            limit.burst = Some(limit.most_at_once());
        }
    }
}

impl RoutePlan {
    pub fn is_guarded(&self) -> bool {
        self.tokens.is_some() || self.rate_limit.is_some()
    }
}

impl Plan {
    /// Whether a route to `function` has tokens or a rate limit.
    pub fn is_guarded(&self, function: FunctionId) -> bool {
        self.routes.iter().any(|route| route.function == function && route.is_guarded())
    }

    /// The TLS key and the files of tokens, which no function may read.
    pub fn secret_files(&self) -> BTreeSet<&Path> {
        let tokens = self.routes.iter().filter_map(|route| route.tokens.as_deref());
        tokens.chain(self.gateway.tls.as_ref().map(|tls| &*tls.key)).collect()
    }
}
