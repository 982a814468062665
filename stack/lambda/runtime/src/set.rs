//! What a runtime is given to run.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use offpath_lambda_abi::Lambda;
use offpath_sched::UnitPolicy;

/// Each running lambda's [`Member::version`], by name.
pub type Versions = HashMap<String, [u8; 32]>;

pub struct Set {
    pub policy: UnitPolicy,
    /// By tenant. One that is not here has weight 1.
    pub weights: BTreeMap<String, u32>,
    pub members: Vec<Member>,
}

impl Default for Set {
    fn default() -> Self {
        Self { policy: UnitPolicy::Dwrr, weights: BTreeMap::new(), members: Vec::new() }
    }
}

/// A lambda and its rules in the match stage.
pub struct Member {
    pub name: String,
    pub tenant: String,
    /// Matches the calls that carry it.
    pub id: u32,
    /// Each matches every datagram to it, which then is a request with no header.
    pub udp_ports: Vec<u16>,
    /// If not, the port treats its ID as unknown, and it gets only what is submitted.
    pub is_on_port: bool,
    pub is_idempotent: bool,
    /// All that it may ask.
    pub services: BTreeMap<String, SocketAddr>,
    /// A digest of whatever `lambda` was made from.
    pub version: [u8; 32],
    /// `None` keeps the running lambda of this name and version, with its globals.
    pub lambda: Option<Box<dyn Lambda>>,
}

impl Member {
    /// One of the tenant `default` that is never run twice.
    pub fn new(name: &str, id: u32, lambda: Box<dyn Lambda>) -> Self {
        Self {
            name: name.into(),
            tenant: "default".into(),
            id,
            udp_ports: Vec::new(),
            is_on_port: true,
            is_idempotent: false,
            services: BTreeMap::new(),
            version: [0; 32],
            lambda: Some(lambda),
        }
    }
}
