//! The first messages on a connection to an agent or an engine: the caller shows its credential.
//!
//! On one kernel it just sends that. Between a host and its DPU the credential's proof never
//! crosses, and serves as a key instead:
//!
//! ```text
//! daemon ── a nonce ───────────────────────────────────────▶ caller
//! daemon ◀─ Hello, with a MAC of both nonces for the proof ─ caller
//! daemon ── Accepted, and from then on all is encrypted ───▶ caller
//! ```

use std::io;

use offpath_os::socket::Connection;
use offpath_wire::{NodeId, VERSION};
use serde::{Deserialize, Serialize};

use crate::attach::{Answer, unless_refused};
use crate::{ClusterKey, Proof, Ticket, Token};

pub(crate) type Nonce = [u8; 16];

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: u8,
    pub credential: Credential,
    /// The caller's, if the daemon has sent one.
    pub nonce: Option<Nonce>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Credential {
    /// A function, to its agent.
    Token(Token),
    /// A function, to its engine.
    Ticket(Ticket),
    /// An engine, to its agent. A `fresh` one holds no buffers yet.
    Engine { proof: Proof, fresh: bool },
}

impl Credential {
    fn proof(&mut self) -> &mut Proof {
        match self {
            Self::Token(Token { proof, .. })
            | Self::Ticket(Ticket { proof, .. })
            | Self::Engine { proof, .. } => proof,
        }
    }

    /// The one that `key` gives for the same claims.
    fn reissue(self, key: &ClusterKey, node: NodeId) -> Self {
        match self {
            Self::Token(it) => Self::Token(key.token(node, it.tenant, it.function)),
            Self::Ticket(it) => {
                let token = key.token(node, it.tenant, it.function);
                Self::Ticket(Ticket {
                    replica: it.replica,
                    ..key.ticket(node, &token, it.instance)
                })
            }
            Self::Engine { fresh, .. } => Self::Engine { proof: key.engine_proof(node), fresh },
        }
    }

    fn refusal(&self) -> &'static str {
        match self {
            Self::Token(_) => "the token is not for this node of this deployment",
            Self::Ticket(_) => "that is no ticket for this engine",
            Self::Engine { .. } => {
                "it has another cluster key or node; give a host and its DPU the same of both"
            }
        }
    }
}

/// What both sides derive from a whole credential and their nonces.
struct Secrets {
    shown: Proof,
    from_caller: [u8; 32],
    from_daemon: [u8; 32],
}

impl Secrets {
    fn new(mut credential: Credential, daemons: Nonce, callers: Nonce) -> Self {
        let key = ClusterKey::from(*credential.proof());
        let claims = serde_json::to_vec(&credential).expect("a credential is plain data");
        let transcript = [&daemons[..], &callers, &claims].concat();
        let [shown, from_caller, from_daemon] =
            ["hello", "from the caller", "from the daemon"].map(|it| key.prove(it, &transcript));
        Self { shown, from_caller: from_caller.0, from_daemon: from_daemon.0 }
    }
}

impl Hello {
    /// The daemon's side. `challenge` is the nonce that it sent. An error is the reason to refuse.
    pub(crate) fn check(
        mut self,
        connection: &Connection,
        challenge: Option<Nonce>,
        key: &ClusterKey,
        node: NodeId,
    ) -> Result<Credential, String> {
        if self.version != VERSION {
            return Err(format!(
                "built for wire version {}, not {VERSION}; rebuild it",
                self.version
            ));
        }
        let mut genuine = self.credential.reissue(key, node);
        let secrets = challenge.map(|it| Secrets::new(genuine, it, self.nonce.unwrap_or_default()));
        let expected = secrets.as_ref().map_or(*genuine.proof(), |it| it.shown);
        if *self.credential.proof() != expected {
            return Err(genuine.refusal().into());
        }
        if let Some(secrets) = secrets {
            connection.try_send(&Answer::Accepted, &[]).map_err(|error| error.to_string())?;
            connection.encrypt(secrets.from_daemon, secrets.from_caller);
        }
        Ok(genuine)
    }
}

/// The caller's side, by what it waits for.
pub struct Introduction(Step);

enum Step {
    Connection(Credential),
    Challenge(Credential),
    Acceptance(Secrets),
    Done,
}

impl Introduction {
    pub fn new(connection: &Connection, credential: Credential) -> Self {
        Self(if connection.is_remote() { Step::Challenge } else { Step::Connection }(credential))
    }

    /// Goes as far as it can, waiting only if `may_block`. Returns whether it is done.
    pub fn advance(&mut self, connection: &Connection, may_block: bool) -> io::Result<bool> {
        loop {
            match self.step(connection, may_block) {
                Ok(Step::Done) => {
                    self.0 = Step::Done;
                    return Ok(true);
                }
                Ok(next) => self.0 = next,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !may_block => {
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn step(&self, connection: &Connection, may_block: bool) -> io::Result<Step> {
        // The first message always fits the socket.
        let say = |credential, nonce| {
            connection.try_send(&Hello { version: VERSION, credential, nonce }, &[])
        };
        match self.0 {
            Step::Connection(credential) => say(credential, None).map(|()| Step::Done),
            Step::Challenge(mut credential) => {
                let (challenge, nonce) = (hear(connection, may_block)?, offpath_os::random());
                let secrets = Secrets::new(credential, challenge, nonce);
                *credential.proof() = secrets.shown;
                say(credential, Some(nonce)).map(|()| Step::Acceptance(secrets))
            }
            Step::Acceptance(Secrets { from_caller, from_daemon, .. }) => {
                unless_refused((hear(connection, may_block)?, Vec::new()))?;
                connection.encrypt(from_caller, from_daemon);
                Ok(Step::Done)
            }
            Step::Done => Ok(Step::Done),
        }
    }
}

fn hear<T: serde::de::DeserializeOwned>(connection: &Connection, may_block: bool) -> io::Result<T> {
    let heard = if may_block { Some(connection.recv()?) } else { connection.try_recv()? };
    Ok(heard.ok_or(io::ErrorKind::WouldBlock)?.0)
}
