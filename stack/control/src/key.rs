//! The cluster key and the credentials derived from it. Checking one takes no stored state, so
//! they stay good across a restart of the agent or the engine.

use std::fmt;
use std::str::FromStr;

use hmac::{Hmac, KeyInit, Mac};
use offpath_wire::{FunctionId, InstanceId, NodeId, TenantId};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::elastic::{NO_REPLICA, ReplicaId};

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
    proof: Proof,
}

/// The agent's word to the engine that an instance belongs to a function.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ticket {
    pub tenant: TenantId,
    pub function: FunctionId,
    pub instance: InstanceId,
    /// The instance's own word. A false one misleads only about its own function.
    #[serde(default)]
    pub replica: ReplicaId,
    proof: Proof,
}

fn claim(node: NodeId, tenant: TenantId, function: FunctionId, instance: InstanceId) -> Vec<u8> {
    [node.into(), tenant.into(), function.into(), instance].map(u32::to_le_bytes).concat()
}

impl ClusterKey {
    pub fn generate() -> Self {
        Self(offpath_os::random())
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

    pub fn accepts_token(&self, node: NodeId, token: &Token) -> bool {
        self.verify("token", &claim(node, token.tenant, token.function, 0), &token.proof)
    }

    pub fn ticket(&self, node: NodeId, token: &Token, instance: InstanceId) -> Ticket {
        let Token { tenant, function, .. } = *token;
        let proof = self.prove("ticket", &claim(node, tenant, function, instance));
        Ticket { tenant, function, instance, replica: NO_REPLICA, proof }
    }

    pub fn accepts_ticket(&self, node: NodeId, ticket: &Ticket) -> bool {
        let claim = claim(node, ticket.tenant, ticket.function, ticket.instance);
        self.verify("ticket", &claim, &ticket.proof)
    }

    pub fn engine_proof(&self, node: NodeId) -> Proof {
        self.prove("engine", &node.to_le_bytes())
    }

    pub fn accepts_engine(&self, node: NodeId, proof: &Proof) -> bool {
        self.verify("engine", &node.to_le_bytes(), proof)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_holds_only_for_what_it_names() {
        let key = ClusterKey::generate();
        let token: Token = key.token(1, 2, 3).to_string().parse().unwrap();
        assert!(key.accepts_token(1, &token));
        assert!(!key.accepts_token(0, &token));
        assert!(!key.accepts_token(1, &Token { tenant: 0, ..token }));
        assert!(!key.accepts_token(1, &Token { function: 0, ..token }));
        assert!(!ClusterKey::generate().accepts_token(1, &token));
        assert!(!key.accepts_engine(1, &token.proof));

        let ticket = key.ticket(1, &token, 0);
        assert!(key.accepts_ticket(1, &ticket));
        assert!(!key.accepts_ticket(1, &Ticket { instance: 1, ..ticket }));
        assert!(!key.accepts_ticket(1, &Ticket { proof: token.proof, ..ticket }));
    }
}
