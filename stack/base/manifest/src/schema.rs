//! What a manifest may say, and the defaults. `docs/manifest.md` explains each key.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::case_blind::names;
use crate::{
    Bytes, Cpus, FStack, Lambdas, Match, Network, Protocol, RateLimit, Rdma, Scaling, Span, Start,
    Tls, WaitPolicy, Workers,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Manifest {
    pub version: u32,
    #[serde(deserialize_with = "names")]
    pub nodes: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tenants_trust_each_other: bool,
    pub network: Network,
    pub gateway: Gateway,
    #[serde(skip_serializing_if = "Lambdas::is_default")]
    pub lambdas: Lambdas,
    #[serde(deserialize_with = "names")]
    pub tenants: BTreeMap<String, Tenant>,
    #[serde(deserialize_with = "names")]
    pub functions: BTreeMap<String, Function>,
    pub routes: Vec<Route>,
}

impl Manifest {
    pub const VERSION: u32 = 1;
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            version: Self::VERSION,
            nodes: vec!["worker".into()],
            tenants_trust_each_other: false,
            network: Network::default(),
            gateway: Gateway::default(),
            lambdas: Lambdas::default(),
            tenants: BTreeMap::from([("default".into(), Tenant::default())]),
            functions: BTreeMap::new(),
            routes: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Gateway {
    pub listen: String,
    /// A worker node, or `ingress` for a node of its own.
    #[serde(deserialize_with = "names")]
    pub node: String,
    pub max_head: Bytes,
    pub max_body: Bytes,
    /// The share of requests that are traced unasked.
    pub trace: f64,
    #[serde(default, skip_serializing_if = "Cpus::is_empty")]
    pub cpus: Cpus,
    pub client_timeout: Span,
    pub idle_timeout: Span,
    /// Clients that are believed when they say whom they forward for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub proxies: Vec<IpAddr>,
    pub workers: Workers,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fstack: Option<FStack>,
}

impl Gateway {
    pub const OWN_NODE: &str = "ingress";
}

impl Default for Gateway {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8080".into(),
            node: Self::OWN_NODE.into(),
            max_head: Bytes(16 << 10),
            max_body: Bytes(16 << 30),
            trace: 0.0,
            cpus: Cpus::default(),
            client_timeout: Span(Duration::from_secs(10)),
            idle_timeout: Span(Duration::from_secs(60)),
            proxies: Vec::new(),
            workers: Workers::default(),
            tls: None,
            fstack: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Tenant {
    pub weight: u32,
    pub buffers: u64,
    pub buffer_size: Bytes,
    pub hugepages: bool,
    /// The tenants that may call this one.
    #[serde(deserialize_with = "names")]
    pub allow: Vec<String>,
    /// Whether its functions may have queue pairs of their own.
    pub direct_rdma: bool,
}

impl Tenant {
    pub const WEIGHTS: RangeInclusive<u32> = 1..=1_000_000;
}

impl Default for Tenant {
    fn default() -> Self {
        let buffer_size = Bytes(32 << 10);
        Self {
            weight: 1,
            buffers: 1024,
            buffer_size,
            hugepages: true,
            allow: Vec::new(),
            direct_rdma: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Function {
    /// Empty for a lambda.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    #[serde(default, deserialize_with = "names")]
    pub tenant: String,
    #[serde(default, deserialize_with = "names", skip_serializing_if = "String::is_empty")]
    pub node: String,
    /// In place of `node`. Each gets `replicas`.
    #[serde(default, deserialize_with = "names", skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    #[serde(default = "one")]
    pub replicas: u32,
    /// In place of `replicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<Scaling>,
    #[serde(default)]
    pub start: Start,
    /// Directories that it may write where it does not share the user's files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<PathBuf>,
    /// `MODULE.NAME` in Python, in place of `command`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handler: Option<String>,
    /// `MODULE:OBJECT` in Python, in place of `command`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asgi: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wsgi: Option<String>,
    #[serde(default, skip_serializing_if = "Protocol::is_default")]
    pub protocol: Protocol,
    #[serde(default, skip_serializing_if = "Cpus::is_empty")]
    pub cpus: Cpus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma: Option<Rdma>,
    /// The network's, unless given.
    pub wait: Option<WaitPolicy>,
    #[serde(default)]
    pub directory: PathBuf,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Variables of the supervisor's that it gets even where tenants are apart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pass_env: Vec<String>,
    /// The file of a lambda. The keys from here on are for lambdas alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lambda: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
    #[serde(rename = "match", skip_serializing_if = "Option::is_none")]
    pub rules: Option<Match>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotent: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cycles: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, SocketAddr>,
    #[serde(default, deserialize_with = "names", skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Route {
    /// Exact, or a prefix if it ends in `*`.
    pub path: String,
    #[serde(deserialize_with = "names")]
    pub function: String,
    /// Empty means all.
    #[serde(default, deserialize_with = "names")]
    pub methods: Vec<String>,
    #[serde(default = "five_seconds")]
    pub deadline: Span,
    /// A file of bearer tokens, one of which a request must bring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
}

fn one() -> u32 {
    1
}

fn five_seconds() -> Span {
    Span(Duration::from_secs(5))
}
