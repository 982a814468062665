//! Functions that are a Python `handler(event, context)`, and the queue pairs that they may get.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::case_blind::names;
use crate::resolve::within;
use crate::{Function, Problem, Tenant};

const INIT: [&str; 3] = ["python3", "-m", "offpath.function.init"];
const MAX_PEERS: usize = 16;
const MAX_QUEUE_PAIRS: u32 = 256;

/// The `[functions.NAME.rdma]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rdma {
    /// `IP:PORT`, or `PORT` on this machine.
    #[serde(deserialize_with = "names")]
    pub peers: Vec<String>,
    /// The most that one INIT has.
    pub queue_pairs: u32,
    /// INIT makes more while it has fewer than this free. 2 or `queue_pairs`, unless given.
    pub spare: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
}

impl Default for Rdma {
    fn default() -> Self {
        Self { peers: Vec::new(), queue_pairs: 8, spare: None, device: None }
    }
}

impl Rdma {
    pub(crate) fn spare(&self) -> u32 {
        self.spare.unwrap_or(self.queue_pairs.min(2))
    }

    fn check(&self, name: &str) -> Result<(), Problem> {
        let at = |key| ["functions", name, "rdma", key];
        if !(1..=MAX_PEERS).contains(&self.peers.len()) {
            return Err(Problem::at(&at("peers"), format!("must list 1 to {MAX_PEERS} peers")));
        }
        let port = |peer: &str| peer.parse::<SocketAddr>().map_or(peer.parse(), |it| Ok(it.port()));
        if let Some(peer) = self.peers.iter().find(|peer| port(peer).unwrap_or(0) == 0) {
            let cause = format!("{peer:?} is not IP:PORT or PORT, such as \"10.0.0.2:7471\"");
            return Err(Problem::at(&at("peers"), cause));
        }
        within(&at("queue_pairs"), self.queue_pairs, self.peers.len() as u32..=MAX_QUEUE_PAIRS)?;
        within(&at("spare"), self.spare(), 0..=self.queue_pairs)
    }
}

pub(crate) fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl Function {
    pub(crate) fn handler_command(&self) -> Option<Vec<String>> {
        let handler = self.handler.as_deref()?;
        Some(INIT.into_iter().chain([handler]).map(Into::into).collect())
    }

    pub(crate) fn check_handler(&self, name: &str, tenant: &Tenant) -> Result<(), Problem> {
        let at = |key| ["functions", name, key];
        if let Some(handler) = &self.handler {
            if !(handler.contains('.') && handler.split('.').all(is_identifier)) {
                let cause = format!("{handler:?} is not MODULE.NAME, such as \"main.handler\"");
                return Err(Problem::at(&at("handler"), cause));
            }
            // What `offpath check` prints has both, and is a manifest too.
            if self.handler_command().as_ref() != Some(&self.command) {
                return Err(Problem::at(&at("command"), "give `command` or `handler`, not both"));
            }
        }
        let Some(rdma) = &self.rdma else { return Ok(()) };
        if self.handler.is_none() {
            return Err(Problem::at(
                &at("rdma"),
                "only a function with `handler` gets queue pairs",
            ));
        }
        if !tenant.direct_rdma {
            let cause = format!(
                "direct queue pairs bypass the engine's isolation; to allow them, set \
                 `direct_rdma = true` in [tenants.{}]",
                self.tenant
            );
            return Err(Problem::at(&at("rdma"), cause));
        }
        rdma.check(name)
    }
}
