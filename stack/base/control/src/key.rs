//! The cluster key and the credentials derived from it. Checking one takes no stored state, so
//! they stay good across a restart of the agent or the engine.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use hmac::{Hmac, KeyInit, Mac};
use offpath_wire::{FunctionId, InstanceId, NodeId, TenantId};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use subtle::ConstantTimeEq;

use crate::elastic::{NO_REPLICA, ReplicaId};

/// Holds the key that an RDMA store and its callers prove to each other.
pub const STORE_KEY_VARIABLE: &str = "OFFPATH_STORE_KEY";

const MAX_KEY_FILE: u64 = 4096;

/// The secret that the daemons of one deployment share. Functions never see it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterKey(#[serde(with = "hex")] [u8; 32]);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Proof(#[serde(with = "hex")] pub [u8; 32]);

/// Lets a process attach as one function on one node. Unlike a PID, it means the same in a pod.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Token {
    pub tenant: TenantId,
    pub function: FunctionId,
    pub(crate) proof: Proof,
}

/// The agent's word to the engine that an instance belongs to a function.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub tenant: TenantId,
    pub function: FunctionId,
    pub instance: InstanceId,
    /// The instance's own word. A false one misleads only about its own function.
    #[serde(default)]
    pub replica: ReplicaId,
    pub(crate) proof: Proof,
}

fn claim(node: NodeId, tenant: TenantId, function: FunctionId, instance: InstanceId) -> Vec<u8> {
    [node.into(), tenant.into(), function.into(), instance].map(u32::to_le_bytes).concat()
}

impl ClusterKey {
    pub fn generate() -> Self {
        Self(offpath_os::random())
    }

    /// `-` is standard input. The error names the file, and what is wrong with it.
    pub fn read(file: &Path) -> Result<Self, String> {
        let fault = |what| format!("the cluster key in {} {what}", file.display());
        let text = offpath_os::text::read_file(file, MAX_KEY_FILE);
        let text = text.map_err(|error| fault(format!("cannot be read: {error}")))?;
        text.parse().map_err(|why: &str| fault(why.into()))
    }

    fn mac(&self, purpose: &str, claim: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes any key length");
        mac.chain_update(purpose).chain_update([0]).chain_update(claim)
    }

    /// `purpose` keeps a proof made for one use from passing in another.
    pub fn prove(&self, purpose: &str, claim: &[u8]) -> Proof {
        Proof(self.mac(purpose, claim).finalize().into_bytes().into())
    }

    /// Compares in constant time.
    pub fn verify(&self, purpose: &str, claim: &[u8], proof: &Proof) -> bool {
        self.mac(purpose, claim).verify_slice(&proof.0).is_ok()
    }

    pub fn token(&self, node: NodeId, tenant: TenantId, function: FunctionId) -> Token {
        Token { tenant, function, proof: self.prove("token", &claim(node, tenant, function, 0)) }
    }

    pub fn ticket(&self, node: NodeId, token: &Token, instance: InstanceId) -> Ticket {
        let Token { tenant, function, .. } = *token;
        let proof = self.prove("ticket", &claim(node, tenant, function, instance));
        Ticket { tenant, function, instance, replica: NO_REPLICA, proof }
    }

    /// The same on every machine of an app.
    pub fn store_key(&self, tenant: TenantId) -> Self {
        self.prove("store", &tenant.to_le_bytes()).into()
    }

    pub fn engine_proof(&self, node: NodeId) -> Proof {
        self.prove("engine", &node.to_le_bytes())
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.tenant, self.function, hex::encode(self.proof.0))
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let mut parts = text.splitn(3, '.');
            let (tenant, function) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            let proof = Proof(hex::FromHex::from_hex(parts.next()?).ok()?);
            Some(Self { tenant, function, proof })
        };
        parse().ok_or("not an Offpath token")
    }
}

impl fmt::Display for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for ClusterKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let why = "is not 64 hexadecimal digits; `openssl rand -hex 32` makes one";
        hex::FromHex::from_hex(text.trim()).map(Self).map_err(|_| why)
    }
}

/// A key for those who know the proof, and need not know the key that made it.
impl From<Proof> for ClusterKey {
    fn from(proof: Proof) -> Self {
        Self(proof.0)
    }
}

/// In constant time.
impl PartialEq for Proof {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}
